"""Recording a forward pass as a `ModelGraph`.

A `TorchFunctionMode` sees functional calls, which module hooks miss, and follows data-dependent
branches, on which `torch.fx` fails.
"""

from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode
from torch.utils._pytree import tree_leaves, tree_map_only
from torch.utils.weak import WeakIdKeyDictionary

from fedmm_audit.tracing.graph import ModelGraph, Operation, ParameterName

DROPOUT_FUNCTIONS = ("dropout", "dropout1d", "dropout2d", "dropout3d", "feature_dropout")
_METADATA_FROM_SECOND_ARGUMENT = ("to", "type_as", "expand_as", "view_as", "reshape_as")
_LEAVING_THE_GRAPH = ("item", "tolist", "numpy", "__bool__", "__float__", "register_hook")


def trace_model(
    module: nn.Module,
    example_batch: dict[str, Tensor],
    call_module: Callable[[dict[str, Tensor]], Any] | None = None,
) -> ModelGraph:
    """Runs `module(example_batch)`, or `call_module` if given, in the module's current mode.

    Dropout is recorded but not applied. The global generator keeps its state.
    """
    batch = {name: tensor.clone() for name, tensor in example_batch.items()}
    tracer = _Tracer(module, batch)
    with ExitStack() as stack:
        for path, submodule in module.named_modules():
            if not isinstance(submodule, torch.jit.ScriptModule):
                tracer.track_scope(path, submodule, stack)
        with torch.no_grad(), torch.random.fork_rng(devices=[]), tracer:
            output = (call_module or module)(batch)
    sources = tracer.get_sources(tree_leaves(output))
    return ModelGraph(
        tracer.inputs, (*tracer.operations, Operation("output", sources, label="the output"))
    )


class _Tracer(TorchFunctionMode):
    def __init__(self, module: nn.Module, batch: dict[str, Tensor]) -> None:
        super().__init__()
        self.inputs = {
            name: Operation("input", label=f"the input `{name}`", shape=tuple(tensor.shape))
            for name, tensor in batch.items()
        }
        self.operations: list[Operation] = []
        self._names = {id(p): name for name, p in module.named_parameters() if p.requires_grad}
        self._scopes: list[tuple[str, nn.Module]] = [("", module)]
        # Weak keys let the activations of a large frozen backbone be freed.
        self._producers = WeakIdKeyDictionary()
        for name, tensor in batch.items():
            self._producers[tensor] = self.inputs[name]

    def track_scope(self, path: str, submodule: nn.Module, stack: ExitStack) -> None:
        def enter_scope(*_: Any) -> None:
            self._scopes.append((path, submodule))

        def exit_scope(*_: Any) -> None:
            self._scopes.pop()

        stack.enter_context(submodule.register_forward_pre_hook(enter_scope))
        stack.enter_context(submodule.register_forward_hook(exit_scope))

    def get_sources(self, values: list[Any]) -> tuple[Operation, ...]:
        tensors = (value for value in values if isinstance(value, Tensor))
        return tuple(dict.fromkeys(self._producers[t] for t in tensors if t in self._producers))

    def __torch_function__(
        self, func: Callable, types: Any, args: tuple = (), kwargs: dict | None = None
    ) -> Any:
        name, kwargs = get_function_name(func), kwargs or {}
        leaves = tree_leaves((args, kwargs))
        result = leaves[0].clone() if name in DROPOUT_FUNCTIONS else func(*args, **kwargs)
        outputs = [args[0]] if name == "__setitem__" else tree_leaves(result)
        outputs = [output for output in outputs if isinstance(output, Tensor)]
        # These constructors read only the shape, type and device of their argument.
        if name.startswith("new_") or name.endswith("_like"):
            return result
        if not outputs and name not in _LEAVING_THE_GRAPH:
            return result
        if name in _METADATA_FROM_SECOND_ARGUMENT:
            leaves = leaves[:1]
        parameters = tuple(self._names[id(leaf)] for leaf in leaves if id(leaf) in self._names)

        def record_tensor(tensor: Tensor) -> ParameterName | Tensor | None:
            if id(tensor) in self._names:
                return ParameterName(self._names[id(tensor)])
            return tensor.clone() if parameters else None

        args, kwargs = tree_map_only(Tensor, record_tensor, (args, kwargs))
        sources, shape = self.get_sources(leaves), tuple(outputs[0].shape) if outputs else ()
        label = self._format_label(name)
        operation = Operation(name, sources, args, kwargs, parameters, label, shape)
        self.operations.append(operation)
        for output in outputs:
            self._producers[output] = operation
        return result

    def _format_label(self, function_name: str) -> str:
        path, module = self._scopes[-1]
        if path and type(module).__module__.startswith("torch.nn."):
            return f"{type(module).__name__} at `{path}`"
        return f"{function_name} in `{path or type(module).__name__}`"


def get_function_name(func: Callable) -> str:
    """A property such as `Tensor.mT` arrives as the `__get__` of its descriptor."""
    name = getattr(func, "__name__", "")
    return getattr(getattr(func, "__self__", None), "__name__", name) if name == "__get__" else name
