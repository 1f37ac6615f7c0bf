"""Binary targets for attribute inference, derived from attribute columns."""

from collections import Counter

import numpy as np

from fedmm_audit.data.records import Dataset

LABEL_MIX = "label_distribution"
"""The pseudo-modality name of label distributions, as `attr_NAME` is of an attribute."""
_MAX_CATEGORIES = 4


def binarize_attributes(data: Dataset) -> dict[str, np.ndarray]:
    """Map each target name to 1, 0 or NaN (unknown) per row.

    Categories and thresholds depend on auxiliary rows only.
    """
    targets: dict[str, np.ndarray] = {}
    for name, values in data.attributes.items():
        aux_values = [value for value in values[data.aux].tolist() if value]
        categories = [value for value, _ in Counter(aux_values).most_common()]
        if len(categories) > _MAX_CATEGORIES and (numbers := _parse_numbers(values)) is not None:
            median = np.nanmedian(numbers[data.aux])
            conditions = {f"{name}>{median:g}": numbers > median}
        elif len(categories) > 2:
            conditions = {
                f"{name}={value}": values == value for value in categories[:_MAX_CATEGORIES]
            }
        else:
            conditions = {name: values == min(categories, default="")}
        targets |= {
            f"attr_{key}": np.where(values == "", np.nan, condition)
            for key, condition in conditions.items()
        }
    return targets


def compute_majority_value(targets: np.ndarray, rows: np.ndarray) -> float:
    """Return the majority value of `targets` over `rows`, or NaN on a tie."""
    positive_count, negative_count = ((targets[rows] == value).sum() for value in (1, 0))
    return np.nan if positive_count == negative_count else float(positive_count > negative_count)


def _parse_numbers(values: np.ndarray) -> np.ndarray | None:
    try:
        return np.where(values == "", "nan", values).astype(float)
    except ValueError:
        return None
