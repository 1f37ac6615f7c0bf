"""Deciding whether each feature column of a manifest holds numbers, dates or categories."""

import re
from dataclasses import dataclass
from functools import cached_property
from typing import get_args

import numpy as np
import pandas as pd

from fedmm_audit.config.data import DataSettings, DecimalMark
from fedmm_audit.data.cell_parsing import (
    MISSING_CELL,
    MISSING_NUMBER,
    normalize_cells,
    parse_dates,
    parse_numbers,
)
from fedmm_audit.data.corpus import FeatureColumn
from fedmm_audit.data.roles import find_column_index
from fedmm_audit.data.tables import Table, format_cell
from fedmm_audit.data.tabular import MAX_CATEGORIES
from fedmm_audit.data.validation import raise_if_errors
from fedmm_audit.errors import InputError

_IDENTIFIER_HEADER = re.compile(
    r"(?i:(.*[\W_])?(id|uuid|guid)|id[\W_].*|index|unnamed: 0|column 1)|.*[a-z](Id|ID)"
)
_BOOLEANS = {"true": "true", "yes": "true", "false": "false", "no": "false"}
_ALWAYS_ALLOWED_CATEGORIES = 20
_MAX_NUMBERS_AMONG_CATEGORIES = 10
"""A column such as 0, 1, 2, 3+ holds categories."""
_MAX_MAGNITUDE = 1e100
_MAX_LISTED_ROWS = 5


@dataclass
class _RawColumn:
    """Parses each distinct cell once. `codes` index `texts`, and are -1 for a missing cell."""

    header: str
    codes: np.ndarray
    texts: pd.Series

    @classmethod
    def from_series(cls, header: str, series: pd.Series) -> _RawColumn:
        try:
            codes, distinct = pd.factorize(series)
        except TypeError, NotImplementedError:
            raise InputError(
                f"The column {header!r} holds lists or arrays. Give each number a column of its "
                f'own, or leave it out with "data.ignore=[{header!r}]".'
            ) from None
        if pd.api.types.is_numeric_dtype(distinct) and not pd.api.types.is_bool_dtype(distinct):
            texts = pd.Series(distinct.astype("string[pyarrow]"), dtype=str)
            texts = texts.str.removesuffix(".0")
        elif isinstance(distinct.dtype, pd.StringDtype):
            texts = pd.Series(distinct, dtype=str)
        else:
            texts = pd.Series([format_cell(value) for value in distinct], dtype=str)
        texts = normalize_cells(texts)
        is_filled = ~texts.str.fullmatch(MISSING_CELL).to_numpy(bool)
        new_codes = np.append(np.where(is_filled, is_filled.cumsum() - 1, -1), -1)
        return cls(header, new_codes[codes], texts[is_filled].reset_index(drop=True))

    @cached_property
    def may_be_missing(self) -> np.ndarray:
        return self.texts.str.fullmatch(MISSING_NUMBER).to_numpy(bool)

    @cached_property
    def numbers(self) -> dict[DecimalMark, np.ndarray]:
        """Under each decimal mark that parses the most distinct cells."""
        readings = {mark: parse_numbers(self.texts, mark) for mark in get_args(DecimalMark)}
        counts = {mark: (~np.isnan(values)).sum() for mark, values in readings.items()}
        return {m: values for m, values in readings.items() if counts[m] == max(counts.values())}

    def find_unparsed(self, values: np.ndarray) -> np.ndarray:
        return ~(np.abs(values) < _MAX_MAGNITUDE) & ~self.may_be_missing

    @property
    def is_numeric(self) -> bool:
        values = next(iter(self.numbers.values()))
        return not self.may_be_missing.all() and not self.find_unparsed(values).any()

    def expand_to_rows(self, values: np.ndarray) -> np.ndarray:
        return np.append(values, np.nan)[self.codes]


def holds_numbers(table: Table, index: int) -> bool:
    try:
        return _RawColumn.from_series(table.headers[index], table.columns[index]).is_numeric
    except InputError:
        return False


def parse_feature_columns(
    table: Table, indices: list[int], settings: DataSettings
) -> tuple[dict[int, FeatureColumn], dict[int, str]]:
    """By index, the usable columns, and the reason for leaving out each of the others."""
    forced = {find_column_index(h, table.headers, "data.categorical") for h in settings.categorical}
    raw = {i: _RawColumn.from_series(table.headers[i], table.columns[i]) for i in indices}
    proven_marks = {
        mark
        for column in raw.values()
        if column.header not in table.typed_headers
        and column.is_numeric
        and len(column.numbers) == 1
        for mark in column.numbers
    }
    columns, omitted = {}, {}
    for index, column in raw.items():
        is_forced = index in forced or isinstance(table.columns[index].dtype, pd.CategoricalDtype)
        is_identifier = settings.tabular == "auto" and _IDENTIFIER_HEADER.fullmatch(column.header)
        parsed = (
            None
            if is_forced or is_identifier
            else _parse_quantities(column, table, settings.decimal_mark, proven_marks)
        ) or _parse_categories(column)
        distinct_count = len(pd.unique(parsed.values))
        has_many_values = distinct_count > max(
            _ALWAYS_ALLOWED_CATEGORIES, (column.codes >= 0).sum() / 2
        )
        if distinct_count == 1:
            omitted[index] = "it is constant" if len(column.texts) else "it is empty"
        elif index in forced:
            columns[index] = parsed
        elif is_identifier and (has_many_values or distinct_count > MAX_CATEGORIES):
            omitted[index] = "it holds identifiers"
        elif settings.tabular == "auto" and _is_row_counter(parsed):
            omitted[index] = "it numbers the rows"
        elif parsed.kind != "category" or not has_many_values:
            columns[index] = parsed
        elif settings.tabular == "auto":
            omitted[index] = "it holds identifiers or free text"
        else:
            raise InputError(
                f"data.tabular: the column {column.header!r} has {distinct_count:,} different "
                "values that are neither numbers nor dates, so it holds identifiers or free text. "
                "Leave it out, read it as text with data.columns.text=HEADER, or list it in "
                "data.categorical."
            )
    if not columns:
        reasons = "".join(f" {table.headers[i]!r}: {reason}." for i, reason in omitted.items())
        raise InputError(f"data.tabular finds no usable feature column.{reasons}")
    return columns, omitted


def _is_row_counter(column: FeatureColumn) -> bool:
    """In any order, since rows may have been shuffled."""
    values = np.sort(column.values[~np.isnan(column.values)])
    is_long = len(values) > _ALWAYS_ALLOWED_CATEGORIES
    return column.kind == "number" and is_long and bool((np.diff(values) == 1).all())


def _parse_categories(column: _RawColumn) -> FeatureColumn:
    names = column.texts
    if (folded := names.str.lower()).isin(_BOOLEANS).all():
        names = folded.map(_BOOLEANS)
    codes, categories = pd.factorize(names, sort=True)
    values = column.expand_to_rows(codes)
    return FeatureColumn(column.header, "category", values, tuple(categories.tolist()))


def _parse_quantities(
    column: _RawColumn, table: Table, mark: DecimalMark | None, proven_marks: set[DecimalMark]
) -> FeatureColumn | None:
    """Numbers or dates; None for a column of categories."""
    # Leading zeros mark a code, such as a postcode.
    if column.texts.str.fullmatch(r"0\d+").any():
        return None
    if not column.is_numeric and (readings := parse_dates(column.texts)):
        if not _is_mostly_parsed(column, readings[0], table, "dates"):
            return None
        if not all(np.array_equal(readings[0], days, equal_nan=True) for days in readings):
            raise InputError(
                f"The dates in the column {column.header!r} may have the day or the month first. "
                "Write them as YYYY-MM-DD."
            )
        return FeatureColumn(column.header, "date", column.expand_to_rows(readings[0]))
    if not _is_mostly_parsed(column, next(iter(column.numbers.values())), table, "numbers"):
        return None
    numbers = _choose_numbers(column, table, mark, proven_marks)
    values = column.expand_to_rows(numbers)
    if np.isin(numbers[~np.isnan(numbers)], (0, 1)).all():
        return FeatureColumn(column.header, "category", values, ("0", "1"))
    return FeatureColumn(column.header, "number", values)


def _is_mostly_parsed(column: _RawColumn, values: np.ndarray, table: Table, kind: str) -> bool:
    """Raise an error for a few stray cells, which must not turn a column into categories."""
    is_unparsed = column.find_unparsed(values)
    parsed_count = np.isfinite(values).sum()
    if not is_unparsed.any():
        return bool(parsed_count)
    rows = np.flatnonzero(column.expand_to_rows(is_unparsed) == 1)
    if parsed_count > _MAX_NUMBERS_AMONG_CATEGORIES and parsed_count >= is_unparsed.sum():
        raise_if_errors(
            f"The column {column.header!r} holds {kind}, but {len(rows):,} of its cells are text, "
            "infinite or in another format. Correct or empty them, or list the column in "
            "data.categorical. The first are in",
            [table.locations[row] for row in rows[:_MAX_LISTED_ROWS]],
        )
    return False


def _choose_numbers(
    column: _RawColumn, table: Table, mark: DecimalMark | None, proven_marks: set[DecimalMark]
) -> np.ndarray:
    """`1,234` and `1.234` parse under both marks, so the rest of the table must decide."""
    first, *others = column.numbers.values()
    if all(np.array_equal(first, other, equal_nan=True) for other in others):
        return first
    has_comma = column.texts.str.contains(",", regex=False).any()
    if column.header in table.typed_headers and not has_comma:
        return column.numbers["point"]
    if mark or len(proven_marks) == 1:
        return column.numbers[mark or next(iter(proven_marks))]
    if not (has_comma or proven_marks or table.delimiter == ";"):
        return column.numbers["point"]
    raise InputError(
        f"The column {column.header!r} has numbers such as 1{',' if has_comma else '.'}234, where "
        "the mark may separate decimals or thousands. Set data.decimal_mark=point or "
        "data.decimal_mark=comma."
    )
