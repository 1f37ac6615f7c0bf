"""The numeric labels of a regression."""

from collections.abc import Sequence

import numpy as np

from fedmm_audit.config.data import DecimalMark
from fedmm_audit.data.validation import raise_if_errors

_QUANTILES = (0.25, 0.5, 0.75)


def bin_targets(targets: np.ndarray) -> np.ndarray:
    """Each target's quartile, which stands for its class in partitions and among decoys."""
    return np.searchsorted(np.quantile(targets, _QUANTILES), targets)


def parse_targets(
    labels: Sequence[tuple[str, ...]], locations: Sequence[str], decimal_mark: DecimalMark | None
) -> list[tuple[str, ...]]:
    """A manifest's labels in Python's notation. A missing label stays missing."""
    import pandas as pd

    from fedmm_audit.data.cell_parsing import parse_numbers

    cells = pd.Series([" ; ".join(label) for label in labels], dtype=str)
    numbers = parse_numbers(cells, decimal_mark or "point")
    # Without a declared mark, 1,234 could be either of two numbers.
    is_ambiguous = cells.str.contains(",").to_numpy() & (decimal_mark is None)
    is_valid = (np.abs(numbers) < np.finfo(np.float32).max) & ~is_ambiguous
    raise_if_errors(
        "data.task=regression needs one number as each label, and data.decimal_mark for commas",
        [locations[row] for row in np.flatnonzero(~is_valid).tolist() if labels[row]],
    )
    return [(repr(x),) if label else () for x, label in zip(numbers.tolist(), labels, strict=True)]
