"""Reading the items of a `torch.utils.data.Dataset` as arrays."""

import random
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader, IterableDataset

from fedmm_audit.errors import InputError

POSITIONAL = ""
"""The key of an input that is a bare tensor."""


@dataclass(frozen=True)
class Item:
    inputs: dict[str, np.ndarray]
    label: np.ndarray
    location: str
    """Such as `client_datasets[0][7]`, for messages."""


def describe_key(key: str) -> str:
    return "the input" if key == POSITIONAL else f"the input {key!r}"


def read_items(dataset: Any, name: str) -> list[Item]:
    if isinstance(dataset, DataLoader):
        raise InputError(f"{name} is a DataLoader, which yields batches. Pass its `dataset`.")
    is_indexed = hasattr(dataset, "__len__") and hasattr(dataset, "__getitem__")
    if isinstance(dataset, str | Mapping) or not (
        is_indexed or isinstance(dataset, IterableDataset)
    ):
        raise InputError(f"{name} must be a Dataset with a length, not {type(dataset).__name__}.")
    items: list[Item] = []
    with _seed_global_generators():
        try:
            is_iterable = isinstance(dataset, IterableDataset)
            for raw in dataset if is_iterable else map(dataset.__getitem__, range(len(dataset))):
                items.append(_parse_item(raw, f"{name}[{len(items)}]"))
        except InputError:
            raise
        except Exception as error:
            # The exception's own message may quote the record.
            raise InputError(f"{name}[{len(items)}] raises {type(error).__name__}.") from error
    if not items:
        raise InputError(f"{name} is empty.")
    return items


def stack_arrays(arrays: list[np.ndarray], items: list[Item], description: str) -> np.ndarray:
    for array, item in zip(arrays, items, strict=True):
        if array.shape != arrays[0].shape:
            raise InputError(
                f"{item.location}: {description} has shape {array.shape}, but {arrays[0].shape} in "
                f"{items[0].location}. Only token ids may differ in length."
            )
    return np.stack(arrays)


def _parse_item(raw: Any, location: str) -> Item:
    if isinstance(raw, Mapping) and ("labels" in raw or "label" in raw):
        label = raw["labels" if "labels" in raw else "label"]
        inputs = {key: value for key, value in raw.items() if key not in ("labels", "label")}
    elif isinstance(raw, tuple | list) and len(raw) == 2:
        label = raw[1]
        inputs = dict(raw[0]) if isinstance(raw[0], Mapping) else {POSITIONAL: raw[0]}
    else:
        size = f" of {len(raw)} values" if isinstance(raw, tuple | list | Mapping) else ""
        raise InputError(
            f"{location} must be (inputs, label) or a dict with `labels`, not a "
            f"{type(raw).__name__}{size}. Several inputs go in one dict."
        )
    if not inputs:
        raise InputError(f"{location} has a label but no input.")
    arrays = {k: _to_array(v, f"{location}: {describe_key(k)}") for k, v in inputs.items()}
    return Item(arrays, _to_array(label, f"{location}: the label"), location)


def _to_array(value: Any, description: str) -> np.ndarray:
    """A copy, since a dataset may reuse its buffer for the next item."""
    if isinstance(value, torch.Tensor):
        value = (value.float() if value.is_floating_point() else value).numpy(force=True)
    is_numeric = isinstance(value, np.ndarray | np.generic | list | tuple | int | float)
    array = np.array(value if is_numeric else None)
    if array.dtype.kind not in "biuf":
        raise InputError(
            f"{description} must be a tensor or a number, not {type(value).__name__}. Convert it "
            "in the dataset, or remove it if the module does not take it."
        )
    if not (array.size and np.isfinite(array).all()):
        raise InputError(f"{description} is empty, or holds NaN or infinity.")
    return array


@contextmanager
def _seed_global_generators() -> Iterator[None]:
    """Random transforms then give the same items in each run. The caller's state is restored."""
    python_state = random.getstate()
    numpy_state = np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            random.seed(0)
            np.random.seed(0)  # noqa: NPY002
            yield
    finally:
        random.setstate(python_state)
        np.random.set_state(numpy_state)  # noqa: NPY002
