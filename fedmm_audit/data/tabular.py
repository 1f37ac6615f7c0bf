"""Encoding a table's feature columns, with statistics and categories of auxiliary rows only."""

from collections.abc import Sequence

import numpy as np

from fedmm_audit.data.corpus import FeatureColumn
from fedmm_audit.data.records import TabularColumn
from fedmm_audit.errors import InputError

MAX_CATEGORIES = 100
_MAX_STANDARDIZED = 1e9


def fit_column(column: FeatureColumn, aux_rows: np.ndarray) -> TabularColumn:
    aux_values = column.values[aux_rows]
    filled = aux_values[~np.isnan(aux_values)]
    has_missing = len(filled) < len(aux_values)
    if column.kind == "category":
        codes, counts = np.unique(filled.astype(np.int64), return_counts=True)
        kept = np.sort(codes[np.argsort(-counts, stable=True)[:MAX_CATEGORIES]])
        categories = tuple(column.categories[code] for code in kept)
        return TabularColumn(column.name, column.kind, has_missing, categories)
    if not len(filled):
        raise InputError(
            f"The column {column.name!r} is empty in every aux row, so it cannot be scaled. Raise "
            "data.aux_fraction, or leave the column out with data.ignore."
        )
    # The deviation of equal values is rounding error rather than 0.
    scale = float(filled.std()) if np.ptp(filled) else 1.0
    return TabularColumn(column.name, column.kind, has_missing, (), float(filled.mean()), scale)


def encode_rows(
    sources: Sequence[FeatureColumn], columns: Sequence[TabularColumn], rows: np.ndarray
) -> np.ndarray:
    """As float32 (rows, features)."""
    pairs = zip(sources, columns, strict=True)
    return np.hstack([_encode_cells(*pair, rows) for pair in pairs], dtype=np.float32)


def _encode_cells(source: FeatureColumn, column: TabularColumn, rows: np.ndarray) -> np.ndarray:
    values = source.values[rows]
    is_missing = np.isnan(values)
    if column.kind == "category":
        positions = {name: position for position, name in enumerate(column.categories)}
        other = column.width - 1
        lookup = [positions.get(name, other) for name in source.categories]
        lookup.append(len(positions) if column.has_missing else other)
        indices = np.array(lookup)[np.where(is_missing, -1, values).astype(np.int64)]
        return indices[:, None] == np.arange(column.width)
    standardized = np.where(is_missing, 0, (values - column.mean) / column.scale)
    if (np.abs(standardized) > _MAX_STANDARDIZED).any():
        raise InputError(
            f"The column {column.name!r} has a value over {_MAX_STANDARDIZED:,.0f} standard "
            "deviations from the aux rows' mean. If it stands for a missing value, empty its cell."
        )
    return np.column_stack([standardized, is_missing])[:, : column.width]


def hash_rows(sources: Sequence[FeatureColumn], rows: np.ndarray) -> list[int]:
    """A 64-bit hash of each row's cells."""
    import pandas as pd

    frame = pd.DataFrame({index: source.values[rows] for index, source in enumerate(sources)})
    return pd.util.hash_pandas_object(frame, index=False).tolist()
