"""Reading weights that were saved elsewhere, under the model's names. No pickle is run."""

import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from itertools import product
from pathlib import Path
from pickle import UnpicklingError
from typing import Any
from zipfile import is_zipfile

import numpy as np
import torch
from safetensors.torch import load_file
from torch import Tensor, nn

from fedmm_audit.errors import InputError
from fedmm_audit.size_limits import check_zip_size

type Weights = dict[str, Tensor]

_MAX_LISTED_FAULTS = 3
# Key components that PyTorch's wrappers, Opacus and peft insert at any depth.
_WRAPPER_COMPONENT = re.compile(
    r"(?<![^.])(_?module|_orig_mod|_\w+_wrapped_module|base_layer|modules_to_save|default)\."
    r"|\.default$"
)


def read_weights(
    path: Path, expected: Mapping[str, Tensor], required: Collection[str] | None = None
) -> Weights:
    """`match_weights` on the content of a safetensors, `.npz` or `torch.save` file."""
    try:
        saved = _load_file(path)
    except UnpicklingError:
        raise InputError(
            f"Cannot read the weights in {path}: it is corrupt, or holds Python objects besides "
            "tensors, which are never unpickled. Save model.state_dict() alone."
        ) from None
    except Exception as error:  # Each format has its own exception types.
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"Cannot read the weights in {path}: {reason}") from None
    return match_weights(saved, expected, required, str(path))


def match_weights(
    saved: Mapping | Sequence,
    expected: Mapping[str, Tensor],
    required: Collection[str] | None = None,
    source: str = "The weights",
) -> Weights:
    """Return the tensors in `saved` under their names in `expected`, in their saved dtypes.

    `saved` is a state_dict, a list of arrays, or a checkpoint that nests one of those. `expected`
    is `module.state_dict(keep_vars=True)`. `required` names the tensors that must be present and
    finite, by default every parameter and buffer. `source` names `saved` in errors.
    """
    matcher = _Matcher(expected, expected.keys() if required is None else required)
    groups = dict(_find_tensor_groups(saved))
    if not groups:
        raise InputError(f"{source} holds no state_dict and no list of arrays.")
    matches = {location: matcher.match_group(group) for location, group in groups.items()}
    fitting = [location for location, (_, faults) in matches.items() if not faults]
    if len(fitting) > 1:
        raise InputError(
            f"{source} holds several sets of weights that fit the model: {', '.join(fitting)}. "
            "Save only the one that the client exchanged."
        )
    if fitting:
        return matches[fitting[0]][0]
    faults = matches[max(groups, key=lambda location: len(groups[location]))][1]
    if (omitted_count := len(faults) - _MAX_LISTED_FAULTS) > 0:
        faults[_MAX_LISTED_FAULTS:] = [f"and {omitted_count} more"]
    raise InputError(f"{source} does not fit the model: {'; '.join(faults)}.")


def _load_file(path: Path) -> Any:
    if path.suffix == ".safetensors":
        return load_file(path)
    if is_zipfile(path):
        check_zip_size(path)
    if path.suffix == ".npz":
        with np.load(path) as file:
            return dict(file)
    return torch.load(path, map_location="cpu", weights_only=True)


def _find_tensor_groups(node: Any, location: str = "") -> Iterator[tuple[str, Weights]]:
    """Yield the tensors of each mapping or list in `node`. A list's keys are its indices."""
    if not isinstance(node, Mapping | list | tuple):
        return
    items = list(node.items() if isinstance(node, Mapping) else enumerate(node))
    group = {str(key): tensor for key, value in items if (tensor := _to_tensor(value)) is not None}
    if group:
        yield location or "the top level", group
    for key, value in items:
        yield from _find_tensor_groups(value, f"{location}[{key!r}]")


def _to_tensor(value: Any) -> Tensor | None:
    if isinstance(value, Tensor):
        return value.detach().cpu()
    if not isinstance(value, np.ndarray | np.generic):
        return None
    # NumPy has no bfloat16, so other libraries store it as two opaque bytes.
    if value.dtype.kind == "V" and value.itemsize == 2:
        return torch.from_numpy(np.array(value).view(np.int16)).view(torch.bfloat16)
    if value.dtype.kind not in "biuf":
        return None
    return torch.from_numpy(np.array(value, value.dtype.newbyteorder("=")))


class _Matcher:
    def __init__(self, expected: Mapping[str, Tensor], required: Collection[str]) -> None:
        # A module's extra state need not be a tensor.
        self.expected = {name: value for name, value in expected.items() if torch.is_tensor(value)}
        self.required = [name for name in self.expected if name in required]
        first_names: dict[tuple, str] = {}
        self.canonical_names = {
            name: first_names.setdefault((value.const_data_ptr() or name, value.shape), name)
            for name, value in self.expected.items()
        }
        """Tied tensors share the first of their names."""

    def match_group(self, group: Weights) -> tuple[Weights, list[str]]:
        """Return the renamed tensors and their faults, for the naming with the fewest faults."""
        indices = [key.removeprefix("arr_") for key in group]
        is_list = set(indices) == set(map(str, range(len(group))))
        if is_list and not group.keys() & self.expected.keys():
            by_index = dict(zip(map(int, indices), group.values(), strict=True))
            namings = self._name_by_position([by_index[index] for index in sorted(by_index)])
        else:
            namings = self._name_by_key(group)
        wrong_count = (
            f"it holds {len(group)} arrays, but the state_dict has {len(self.expected)}, "
            f"of which {len(self.required)} are needed"
        )
        matches = ((self._add_tied_names(naming), self._list_faults(naming)) for naming in namings)
        return min(matches, key=lambda match: len(match[1]), default=({}, [wrong_count]))

    def _name_by_position(self, tensors: list[Tensor]) -> Iterator[Weights]:
        """Clients send the state_dict, its floats, `parameters()`, or the trainable tensors."""
        expected = self.expected
        selections = (
            list(expected),
            [name for name in expected if expected[name].is_floating_point()],
            [name for name in expected if isinstance(expected[name], nn.Parameter)],
            self.required,
        )
        for selection in selections:
            untied = dict.fromkeys(self.canonical_names[name] for name in selection)
            for names in (selection, untied):
                if len(names) == len(tensors):
                    yield dict(zip(names, tensors, strict=True))

    def _name_by_key(self, group: Weights) -> Iterator[Weights]:
        """Wrappers aside, either the saved keys or the model's may have a common prefix."""
        yield group
        names = {_WRAPPER_COMPONENT.sub("", name): name for name in self.expected}
        keys = {key: _WRAPPER_COMPONENT.sub("", key) for key in group}
        prefixes = {("", "")}
        if self.required:
            anchors = [
                bare
                for bare, name in names.items()
                if self.canonical_names[name] == self.canonical_names[self.required[0]]
            ]
            for key, anchor in product(keys.values(), anchors):
                if key.endswith(f".{anchor}"):
                    prefixes.add((key.removesuffix(anchor), ""))
                elif anchor.endswith(f".{key}"):
                    prefixes.add(("", anchor.removesuffix(key)))
        for saved_prefix, model_prefix in sorted(prefixes):
            naming = {
                names.get(model_prefix + keys[key].removeprefix(saved_prefix), key): tensor
                for key, tensor in group.items()
            }
            if len(naming) == len(group):
                yield naming

    def _add_tied_names(self, weights: Weights) -> Weights:
        """safetensors stores only one name of a tied tensor."""
        canonical = self.canonical_names
        shared = {canonical[name]: tensor for name, tensor in weights.items() if name in canonical}
        return {name: shared[first] for name, first in canonical.items() if first in shared}

    def _list_faults(self, weights: Weights) -> list[str]:
        completed = self._add_tied_names(weights)
        faults = [f"{name} is missing" for name in self.required if name not in completed]
        for name, tensor in weights.items():
            if (expected := self.expected.get(name)) is None:
                faults.append(f"{name} is not in the model")
            elif tensor.shape != expected.shape:
                shapes = f"{tuple(tensor.shape)}, not {tuple(expected.shape)}"
                faults.append(f"{name} has shape {shapes}")
            elif expected.is_floating_point() and not tensor.is_floating_point():
                faults.append(f"{name} has dtype {tensor.dtype}, so it must be dequantized first")
            elif self._is_corrupt(name, tensor):
                faults.append(f"{name} is not finite")
            elif tensor is not completed[name] and not tensor.equal(completed[name]):
                faults.append(f"{name} differs from a tensor that the model ties it to")
        return faults

    def _is_corrupt(self, name: str, tensor: Tensor) -> bool:
        """Buffers such as attention masks and observers' extremes hold infinities by design."""
        expected = self.expected[name]
        is_trained = expected.requires_grad
        is_invalid = ~tensor.isfinite() if is_trained else tensor.isnan() & ~expected.isnan().cpu()
        return bool(is_invalid.any())


def load_checkpoint(path: Path, module: nn.Module) -> None:
    module.load_state_dict(read_weights(path, module.state_dict(keep_vars=True)))
