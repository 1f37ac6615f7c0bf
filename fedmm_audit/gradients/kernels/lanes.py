"""A vector register of float32 as one value in compiled loops.

Numba vectorizes a loop over memory, but cannot keep running sums in registers. Positions in arrays
are flat, and are not checked.
"""

from typing import Any

from llvmlite import binding, ir
from numba import config, extending, types
from numba.extending import models, register_model

_FEATURES = vars(config)["CPU_FEATURES"] or binding.get_host_cpu_features().flatten()
LANES = 16 if "+avx512f" in _FEATURES else 8
_VECTOR = ir.VectorType(ir.FloatType(), LANES)


class _Lanes(types.Type):
    def __init__(self) -> None:
        super().__init__("lanes")


@register_model(_Lanes)
class _InRegisters(models.PrimitiveModel):
    def __init__(self, manager: Any, kind: _Lanes) -> None:
        super().__init__(manager, kind, _VECTOR)


_lanes = _Lanes()
intrinsic: Any = extending.intrinsic
"""Its functions are called without their first parameter, which is the typing context."""


@intrinsic
def load_lanes(_: Any, array: Any, position: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.load(_get_address(context, builder, signature, arguments), align=4)

    return _lanes(array, types.intp), emit_code


@intrinsic
def store_lanes(_: Any, array: Any, position: Any, values: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> None:
        builder.store(arguments[2], _get_address(context, builder, signature, arguments), align=4)

    return types.void(array, types.intp, _lanes), emit_code


@intrinsic
def broadcast(_: Any, number: Any) -> Any:
    """The number in every lane."""

    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        first = builder.insert_element(_VECTOR(None), arguments[0], ir.IntType(32)(0))
        return builder.shuffle_vector(first, first, ir.VectorType(ir.IntType(32), LANES)(None))

    return _lanes(types.float32), emit_code


@intrinsic
def add_product(_: Any, total: Any, left: Any, right: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        product = builder.fmul(arguments[1], arguments[2], flags=["contract"])
        return builder.fadd(arguments[0], product, flags=["contract"])

    return _lanes(_lanes, _lanes, _lanes), emit_code


@intrinsic
def select_if_greater(_: Any, left: Any, right: Any, then: Any, otherwise: Any) -> Any:
    def emit_code(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
        return builder.select(builder.fcmp_ordered(">", *arguments[:2]), *arguments[2:])

    return _lanes(_lanes, _lanes, _lanes, _lanes), emit_code


def _get_address(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
    array = context.make_array(signature.args[0])(context, builder, arguments[0])
    return builder.bitcast(builder.gep(array.data, [arguments[1]]), _VECTOR.as_pointer())
