"""Inferring each input's modality, and encoding its values in that modality's form."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, replace
from math import isqrt
from typing import Any, get_args

import numpy as np
import torch

from fedmm_audit.data.corpus import Source
from fedmm_audit.data.records import Medium, Modality, TabularColumn
from fedmm_audit.errors import InputError, suggest
from fedmm_audit.objects.bindings import InputBinding
from fedmm_audit.objects.items import POSITIONAL, Item, describe_key, stack_arrays
from fedmm_audit.objects.pixel_range import find_pixel_range

_MEDIA = get_args(Medium)
_CHANNEL_COUNTS = (1, 3)


@dataclass(frozen=True)
class EncodedInput:
    source: Source
    bindings: list[InputBinding]
    cautions: tuple[str, ...] = ()


def infer_media(arrays: dict[str, np.ndarray], declared: Mapping[str, str]) -> dict[str, Medium]:
    """From one item's `arrays`. A bare tensor has no key, so any one key declares it."""
    if not isinstance(declared, Mapping):
        raise InputError('modalities must be a dict, such as {"x": "image"}.')
    if POSITIONAL in arrays and len(declared) == 1:
        declared = dict.fromkeys([POSITIONAL], *declared.values())
    for key, medium in declared.items():
        if key not in arrays:
            raise InputError(f"modalities: the items have no input {key!r}. {suggest(key, arrays)}")
        if medium not in _MEDIA:
            raise InputError(f"modalities: {medium!r} is no modality. {suggest(medium, _MEDIA)}")
    return {k: declared.get(k) or _infer_medium(k, x) for k, x in arrays.items()}  # type: ignore[misc]


def _infer_medium(key: str, array: np.ndarray) -> Medium:
    shape = array.shape
    if array.ndim <= 1:
        return "text" if array.dtype.kind == "i" else "tabular"
    if array.ndim == 2 and shape[0] != shape[1]:
        return "signal"
    if array.ndim == 3 and (shape[0] in _CHANNEL_COUNTS or shape[2] in _CHANNEL_COUNTS):
        return "image"
    raise InputError(
        f"The modality of {describe_key(key)}, of shape {shape}, is ambiguous. Pass "
        f'modalities={{"{key or "x"}": "image"}}, or another of {", ".join(_MEDIA)}.'
    )


def encode_values(
    key: str, name: str, medium: Medium, items: list[Item], aux: np.ndarray, datasets: Iterable[Any]
) -> EncodedInput:
    """For all but text. Only the rows `aux` give statistics, since attackers see those."""
    original = stack_arrays([item.inputs[key] for item in items], items, describe_key(key))
    shape, moves_axis = _choose_layout(key, medium, original.shape[1:])
    values = original.astype(np.float32, copy=False).reshape(len(items), *shape)
    values = np.moveaxis(values, -1, 1) if moves_axis else values
    modality = Modality(name, medium, "vector", values.shape[1:])
    cautions: tuple[str, ...] = ()
    if medium == "image":
        pixel_range = find_pixel_range(values, datasets)
        scale, offset = pixel_range.scale, pixel_range.offset
        values = pixel_range.restore_pixels(values)
        modality = replace(modality, form="pixels")
        if not pixel_range.is_exact:
            cautions = (
                f"The normalization of {name} is estimated from its range of values, so its PSNR "
                "and SSIM are approximate. A Normalize in the dataset's transform is exact.",
            )
    else:
        scale, offset = _measure_channels(values[aux])
        values = (values - offset) / scale
        if medium == "tabular":
            pairs = enumerate(zip(offset.tolist(), scale.tolist(), strict=True))
            columns = (TabularColumn(f"{name}[{i}]", "number", False, (), *p) for i, p in pairs)
            modality = replace(modality, columns=tuple(columns))
        else:
            modality = replace(modality, form="sequence" if medium == "video" else "signal")
    binding = InputBinding(key, name, moves_axis=moves_axis)
    if (scale != 1).any() or offset.any():
        binding = replace(binding, scale=torch.tensor(scale), offset=torch.tensor(offset))
    if shape != original.shape[1:]:
        binding = replace(binding, shape=original.shape[1:])
    return EncodedInput(Source(medium, values, encoded_as=modality), [binding], cautions)


def _choose_layout(key: str, medium: Medium, shape: tuple[int, ...]) -> tuple[tuple, bool]:
    """The shape at the rank of the medium's form, and whether its last axis must come first."""
    size = int(np.prod(shape))
    if medium == "tabular":
        return (size,), False
    if medium == "video" and len(shape) >= 2:
        return (shape[0], size // shape[0]), False
    if medium == "image" and len(shape) == 3:
        return shape, shape[0] not in _CHANNEL_COUNTS and shape[2] < shape[0]
    if medium == "image" and len(shape) == 2:
        return (1, *shape), False
    if medium == "image" and len(shape) == 1 and isqrt(size) ** 2 == size:
        return (1, isqrt(size), isqrt(size)), False
    if medium in ("signal", "audio") and 1 <= len(axes := [n for n in shape if n > 1]) <= 2:
        # The longer axis is time.
        return ((size, 1), False) if len(axes) == 1 else (tuple(axes), axes[0] < axes[1])
    raise InputError(f"modalities: {describe_key(key)}, of shape {shape}, cannot be {medium}.")


def _measure_channels(aux_values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """The standard deviation and the mean along the last axis."""
    rows = aux_values.reshape(-1, aux_values.shape[-1])
    if not len(rows):
        return np.ones(rows.shape[1], np.float32), np.zeros(rows.shape[1], np.float32)
    # The deviation of equal values is rounding error rather than 0.
    scale = np.where(np.ptp(rows, 0) > 0, rows.std(0, dtype=float), 1)
    return scale.astype(np.float32), rows.mean(0, dtype=float).astype(np.float32)
