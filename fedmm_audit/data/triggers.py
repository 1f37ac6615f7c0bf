"""A backdoor's trigger: a small fixed pattern in one modality."""

import numpy as np

_SIZE_DIVISOR = 8
"""The trigger spans about `1 / _SIZE_DIVISOR` of each side."""
_AMPLITUDE = 3.0


def apply_trigger(
    form: str, values: np.ndarray, lengths: np.ndarray, rows: np.ndarray, token: int
) -> None:
    """In place, write a corner checkerboard (pixels), a first `token`, or else a square wave."""
    size = (
        1 if form == "tokens" else min(values.shape[-1 if form in ("pixels", "vector") else 1], 4)
    )
    if form == "pixels":
        size = max(size, values.shape[-1] // _SIZE_DIVISOR)
        values[rows, :, :size, :size] = np.indices((size, size)).sum(0) % 2
    elif form == "tokens":
        values[rows, 0] = token
    else:
        size = max(size, values.shape[1] // _SIZE_DIVISOR)
        wave = _AMPLITUDE * (-1.0) ** (np.arange(size) // 2)
        values[rows, :size] = wave if form == "vector" else wave[:, None]
    lengths[rows] = np.maximum(lengths[rows], 1 if form in ("pixels", "vector") else size)


def apply_tabular_trigger(
    columns: list[tuple[slice, bool]], values: np.ndarray, lengths: np.ndarray, rows: np.ndarray
) -> None:
    """In place, write valid but rare cells into the first columns: a large number, or the category
    of all other values. `columns` holds each one's features, and whether it is categorical."""
    count = max(min(4, (len(columns) + 1) // 2), len(columns) // _SIZE_DIVISOR)
    for span, is_categorical in columns[:count]:
        values[rows, span] = 0
        if is_categorical:
            values[rows, span.stop - 1] = 1
        else:
            values[rows, span.start] = _AMPLITUDE
    lengths[rows] = 1
