"""The state that a module holds outside the gradient: finding writes, and undoing them."""

from collections import deque
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from copy import copy
from itertools import chain
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.parameter import is_lazy

# Hooks and submodules. Callers add and remove hooks between passes, so these are never copied.
_STRUCTURE = vars(nn.Module()).keys() - {"_buffers", "_parameters", "_non_persistent_buffers_set"}


class ModuleState:
    """A module's buffers and other attributes, as of construction or its last `load_state_dict`.

    `restore` installs copies of them, so a write reaches only those copies, whether it happens in
    the forward pass, the loss or the backward pass.
    """

    def __init__(self, module: nn.Module) -> None:
        self._module = module
        self._written: list[str] = []
        self._save()
        module.register_load_state_dict_pre_hook(self.restore)
        module.register_load_state_dict_post_hook(self._save)

    def restore(self, *_: object) -> None:
        copies: dict[int, Tensor] = {}
        for layer, attributes, mutable_names in self._saved:
            vars(layer).clear()
            vars(layer).update(attributes)
            for name in mutable_names:
                vars(layer)[name] = self._copy_value(attributes[name], copies)

    def move_to(self, device: torch.device) -> None:
        self.restore()
        self._module.to(device)
        self._save()

    def find_writes(self, run_step: Callable[[], None]) -> list[str]:
        """The names of the buffers and parameters that `run_step` writes. It leaves no trace."""
        parameters = dict(self._module.named_parameters(remove_duplicate=False))
        values = {name: _copy_tensor(parameter) for name, parameter in parameters.items()}
        with (
            torch.random.fork_rng(devices=[]),
            torch.enable_grad(),
            track_writes(self._module) as written,
        ):
            torch.manual_seed(0)
            run_step()
        self.restore()
        for name in parameters.keys() & written:
            parameters[name].data.copy_(values[name])
        self._written = written
        self._save()
        return written

    def _save(self, *_: object) -> None:
        self._saved = [
            (layer, dict(vars(layer)), _list_mutable_attributes(layer))
            for layer in self._module.modules()
        ]
        # A frozen backbone is too large to copy for each pass, so only written parameters are.
        self._written_parameter_ids = {
            id(parameter)
            for name, parameter in self._module.named_parameters(remove_duplicate=False)
            if name in self._written
        }
        self.restore()

    def _copy_value(self, value: Any, copies: dict[int, Tensor]) -> Any:
        """`copies` keeps a tensor that several layers share as one tensor."""
        if isinstance(value, Tensor):
            is_parameter = isinstance(value, nn.Parameter)
            if is_parameter and id(value) not in self._written_parameter_ids:
                return value
            if id(value) not in copies:
                clone = value.detach().clone()
                copies[id(value)] = (
                    nn.Parameter(clone, value.requires_grad) if is_parameter else clone
                )
            return copies[id(value)]
        if type(value) is dict:
            return {key: self._copy_value(item, copies) for key, item in value.items()}
        if type(value) in (list, tuple):
            return type(value)(self._copy_value(item, copies) for item in value)
        return copy(value) if isinstance(value, dict | list | set | deque) else value


def _list_mutable_attributes(layer: nn.Module) -> list[str]:
    def is_constant(value: object) -> bool:
        if isinstance(value, tuple):
            return all(map(is_constant, value))
        return isinstance(value, int | float | str | None)

    return [k for k, value in vars(layer).items() if not (k in _STRUCTURE or is_constant(value))]


@contextmanager
def track_writes(module: nn.Module) -> Iterator[list[str]]:
    """Yields a list that, on exit, names each buffer and parameter that was written."""
    before = _get_tensors(module)
    # A lazy layer's first pass only allocates its tensors.
    lazy_names = {name for name, tensor in before.items() if is_lazy(tensor)}
    snapshots = {
        name: (_get_revision(tensor), _copy_tensor(tensor))
        for name, tensor in before.items()
        if name not in lazy_names
    }
    written: list[str] = []
    yield written
    after = _get_tensors(module)

    def is_unchanged(name: str) -> bool:
        if before.get(name) is not after.get(name):
            return False
        revision, value = snapshots[name]
        # The revision shows a write of equal values; the values show a write through `.data`.
        return revision == _get_revision(after[name]) and _are_equal(value, after[name])

    written += [n for n in before | after if n not in lazy_names and not is_unchanged(n)]


def run_backward(module: nn.Module, outputs: Tensor) -> None:
    """A backward pass that runs the module's hooks and leaves no `grad` behind."""
    if outputs.requires_grad:
        outputs.sum().backward()
    module.zero_grad()


def _get_tensors(module: nn.Module) -> dict[str, Tensor]:
    """Unlike `state_dict`, this includes non-persistent buffers."""
    buffers = module.named_buffers(remove_duplicate=False)
    return dict(chain(buffers, module.named_parameters(remove_duplicate=False)))


def _get_revision(tensor: Tensor) -> tuple[int, int]:
    """Changes with an in-place operation, and with an assignment to `.data`."""
    return tensor._version, tensor.untyped_storage()._cdata if tensor.layout == torch.strided else 0


def _copy_tensor(tensor: Tensor) -> Tensor:
    """Pretrained weights are copy-on-write, so a copy takes no memory until it is written."""
    is_shared = tensor.layout == torch.strided and torch._C._is_cow_tensor(tensor)
    return torch._lazy_clone(tensor.detach()) if is_shared else tensor.detach().clone()


def _are_equal(first: Tensor, second: Tensor) -> bool:
    first, second = first.to_dense(), second.to_dense()
    return torch.equal(first, second) or (
        first.shape == second.shape and torch.allclose(first, second, 0, 0, equal_nan=True)
    )
