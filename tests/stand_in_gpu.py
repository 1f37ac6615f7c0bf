"""A second device that computes on the CPU, but refuses what CUDA refuses.

As a pytest plug-in it lets `tests/gpu` run anywhere. It shows tensors on the wrong device, and
nothing of CUDA's own kernels. A process cannot take it back, so it needs one to itself.
"""

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode, return_and_correct_aliasing
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.backend_registration import _setup_privateuseone_for_python_backend

NAME = "elsewhere"
aten = torch.ops.aten
_CROSSING = {aten.copy_, aten._to_copy, aten.to}
_INDEXING = {aten.index, aten.index_put, aten.index_put_, aten._index_put_impl_}
_SUBSCRIPTS = (torch.Tensor.__getitem__, torch.Tensor.__setitem__)
operations = 0


class Elsewhere(torch.Tensor):
    __torch_function__ = torch._C._disabled_torch_function_impl

    def __new__(cls, inner):
        tensor = torch.Tensor._make_wrapper_subclass(
            cls,
            inner.shape,
            inner.stride(),
            inner.storage_offset(),
            dtype=inner.dtype,
            device=f"{NAME}:0",
        )
        tensor.inner = inner
        return tensor

    @classmethod
    def __torch_dispatch__(cls, operation, types, arguments, options=None):
        return _compute(operation, arguments, options or {})

    def tolist(self):
        return self.inner.tolist()

    def __repr__(self):
        return f"Elsewhere({self.inner})"


def _compute(operation, arguments, options):
    global operations
    operations += 1
    given = tree_leaves((arguments, options))
    away = any(isinstance(operand, Elsewhere) for operand in given)
    operands = given
    if operation.overloadpacket in _INDEXING and isinstance(arguments[0], Elsewhere):
        operands = tree_leaves((arguments[0], arguments[2:]))
    here = any(
        type(operand) is not Elsewhere and torch.is_tensor(operand) and operand.dim()
        for operand in operands
    )
    if away and here and operation.overloadpacket not in _CROSSING:
        raise RuntimeError(f"{operation} was given tensors on two devices")
    if options.get("device") is not None:
        away, options = options["device"].type == NAME, options | {"device": torch.device("cpu")}
    if away and options.get("generator") is not None:
        raise RuntimeError(f"{operation} was given the CPU's generator")
    plain = tree_map_only(Elsewhere, lambda operand: operand.inner, (arguments, options))
    result = operation(*plain[0], **plain[1])
    if not away:
        return result
    result = tree_map_only(torch.Tensor, Elsewhere, result)
    return return_and_correct_aliasing(operation, arguments, options, result)


class _Arrivals(TorchDispatchMode):
    def __torch_dispatch__(self, operation, types, arguments, options=None):
        options = options or {}
        if types or getattr(options.get("device"), "type", None) == NAME:
            return _compute(operation, arguments, options)
        return operation(*arguments, **options)


class _Literals(torch.overrides.TorchFunctionMode):
    """Tensors from Python's values are made where no dispatch mode sees it."""

    def __torch_function__(self, function, types, arguments=(), options=None):
        options = dict(options or {})
        if function is torch.Tensor.new_tensor:
            like, function, arguments = arguments[0], torch.tensor, arguments[1:]
            options = {"dtype": like.dtype, "device": like.device} | options
        if function in (torch.tensor, torch.as_tensor) and (device := options.pop("device", None)):
            return function(*arguments, **options).to(device)
        if function in _SUBSCRIPTS and isinstance(arguments[0], Elsewhere):
            tensor, index, *values = arguments
            index = tuple(
                torch.as_tensor(operand) if isinstance(operand, list | np.ndarray) else operand
                for operand in (index if isinstance(index, tuple) else (index,))
            )
            values = [
                v if torch.is_tensor(v) else torch.tensor(v, dtype=tensor.dtype) for v in values
            ]
            arguments = (tensor, index, *values)
        return function(*arguments, **options)


def pytest_configure():
    _setup_privateuseone_for_python_backend(NAME)


@pytest.fixture(autouse=True)
def _second_device():
    with _Arrivals(), _Literals(), torch.autograd.set_multithreading_enabled(False):
        yield
