"""Recovering pixels in 0-1, on which PSNR and SSIM are defined, from normalized images."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np

_MAX_LEVEL = 255
_LEVEL_TOLERANCE = 0.05
_MIN_LEVEL_SPAN = 64
"""Fewer equal steps suggest a smaller bit depth, rather than 8-bit images of low contrast."""
_CONTAINER_ATTRIBUTES = ("dataset", "datasets", "transform", "transforms")


@dataclass(frozen=True)
class PixelRange:
    """The images are `scale * pixels + offset`. Both have shape (channels, 1, 1)."""

    scale: np.ndarray
    offset: np.ndarray
    is_exact: bool = True

    def restore_pixels(self, images: np.ndarray) -> np.ndarray:
        pixels = ((images - self.offset) / self.scale).clip(0, 1)
        levels = _MAX_LEVEL * pixels
        # Removes rounding error, so that normalized and raw images give the same array.
        return np.rint(levels) / np.float32(_MAX_LEVEL) if _is_integral(levels) else pixels


def find_pixel_range(images: np.ndarray, datasets: Iterable[Any]) -> PixelRange:
    """For float32 (records, channels, height, width), from a `Normalize` or from the values."""
    shape = (images.shape[1], 1, 1)
    extremes = np.stack([images.min((0, 2, 3)), images.max((0, 2, 3))]).reshape(2, *shape)
    for mean, std in (*_iter_normalizations(datasets), (np.zeros(1), np.ones(1))):
        if {mean.size, std.size} <= {1, shape[0]} and std.all():
            mean, std = (np.resize(values, shape).astype(np.float32) for values in (mean, std))
            if (np.abs(extremes * std + mean - 0.5) < 0.5 + _LEVEL_TOLERANCE / _MAX_LEVEL).all():
                return PixelRange(1 / std, -mean / std)
    low, high = extremes
    if low.min() >= 0 and _MIN_LEVEL_SPAN <= high.max() <= _MAX_LEVEL and _is_integral(images):
        return PixelRange(np.full(shape, _MAX_LEVEL, np.float32), np.zeros(shape, np.float32))
    spans = np.reshape([_measure_level_span(channel) for channel in images.swapaxes(0, 1)], shape)
    scale = np.where(high > low, high - low, 1) * _MAX_LEVEL / np.where(spans, spans, _MAX_LEVEL)
    return PixelRange(scale.astype(np.float32), low, bool((spans == _MAX_LEVEL).all()))


def _iter_normalizations(nodes: Iterable[Any]) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """The `mean` and `std` of transforms, found through `Subset`, `ConcatDataset` and `Compose`."""
    for node in nodes:
        attributes = getattr(node, "__dict__", {})
        if attributes.get("mean") is not None and attributes.get("std") is not None:
            yield np.asarray(node.mean, float), np.asarray(node.std, float)
        for child in map(attributes.get, _CONTAINER_ATTRIBUTES):
            if child is not None:
                yield from _iter_normalizations(child if isinstance(child, list) else [child])


def _measure_level_span(channel: np.ndarray) -> int:
    """The number of 8-bit steps between the extremes, or 0 if the values lie on no such grid."""
    values = np.unique(channel).astype(float)
    positions = (values - values[0]) / (np.ptp(values) or 1)
    spans = range(_MIN_LEVEL_SPAN, _MAX_LEVEL + 1) if len(values) >= _MIN_LEVEL_SPAN else ()
    # A first test on a few values rejects most spans at no cost.
    sample = positions[:: 1 + len(positions) // _MAX_LEVEL]
    return next((n for n in spans if _is_integral(n * sample) and _is_integral(n * positions)), 0)


def _is_integral(values: np.ndarray) -> bool:
    return bool(np.abs(values - np.rint(values)).max() < _LEVEL_TOLERANCE)
