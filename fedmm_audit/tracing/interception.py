"""Reading or replacing one layer's call while a module runs."""

from collections.abc import Callable
from operator import attrgetter
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves

from fedmm_audit.tracing.graph import Operation
from fedmm_audit.tracing.tracer import get_function_name

_LAYER_FUNCTIONS = ("linear", "conv1d", "conv2d", "gru")


class _LayerReached(BaseException):
    """Ends the forward pass. A module's own `except Exception` must not catch it."""

    def __init__(self, call: Operation) -> None:
        self.call = call


class _LayerCapture(TorchFunctionMode):
    def __init__(self, module: nn.Module, weight_name: str) -> None:
        super().__init__()
        self._module, self._get_weight = module, attrgetter(weight_name)

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = get_function_name(func), kwargs or {}
        if name in _LAYER_FUNCTIONS:
            # Looked up on each call, because `functional_call` swaps the module's tensors.
            weight = self._get_weight(self._module)
            if any(leaf is weight for leaf in tree_leaves((args, kwargs))):
                raise _LayerReached(Operation(name, (), args, kwargs))
        return func(*args, **kwargs)


def capture_layer_call(
    module: nn.Module, weight_name: str, run_module: Callable[[], object]
) -> Operation:
    """The first call that uses the weight, with its arguments still in autograd's graph. The
    forward pass stops there."""
    try:
        with _LayerCapture(module, weight_name):
            run_module()
    except _LayerReached as reached:
        return reached.call
    raise LookupError(f"the forward pass did not use the parameter {weight_name!r}")


class EmbeddingSubstitution(TorchFunctionMode):
    """Makes lookups in embedding tables return given vectors, which have a gradient."""

    def __init__(self, module: nn.Module) -> None:
        super().__init__()
        self._module = module
        self._rows: dict[str, list[Tensor]] = {}

    def add_vectors(self, table_name: str, vectors: Tensor) -> Tensor:
        """The tokens to give the module. They number the vectors from 1, so the lookup is right
        however the module transposes or truncates them."""
        rows = self._rows.setdefault(table_name, [])
        start = 1 + sum(map(len, rows))
        rows.append(vectors.flatten(0, 1))
        return start + torch.arange(len(rows[-1]), device=vectors.device).view(vectors.shape[:2])

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        if func is nn.functional.embedding:
            indices, table = args[:2]
            for name, rows in self._rows.items():
                if table is attrgetter(name)(self._module):
                    vectors = torch.cat(rows).to(table.device)
                    return torch.cat((table[:1].detach(), vectors))[indices]
            # The numbering may exceed another table that reads the same text.
            args = (indices.clamp(max=len(table) - 1), *args[1:])
        return func(*args, **kwargs or {})
