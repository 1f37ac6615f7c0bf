"""Parsing delimited files, Parquet files and DataFrames."""

import csv
import re
import unicodedata
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import batched, islice
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np

from fedmm_audit.data.text_files import open_text
from fedmm_audit.data.validation import raise_if_errors
from fedmm_audit.size_limits import check_parquet_size

if TYPE_CHECKING:
    import pandas as pd

DELIMITERS = "\t;,|"
MAX_TITLE_ROWS = 20
_LINE = re.compile(r".*\n|.+")
_MAX_CELL_CHARACTERS = 10_000_000
_ROWS_PER_BATCH = 2048


@dataclass(frozen=True)
class Table:
    headers: list[str]
    columns: list[pd.Series]
    """Trimmed text, or a DataFrame's columns as they are."""
    locations: list[str]
    """Of each row, such as `row 7`."""
    delimiter: str = ""
    """Empty unless the table is from a delimited file."""
    typed_headers: frozenset[str] = frozenset()
    """The columns whose cells were stored as numbers, so that their decimal mark is known."""

    def get_cells(self, index: int) -> list[Any]:
        """A column as trimmed text, or a DataFrame's arrays and lists. Missing cells are empty."""
        column = self.columns[index].astype(object)
        return list(map(_convert_cell, column.where(column.notna(), "").tolist()))


def fold_case(name: str) -> str:
    """A name without regard to case or surrounding space."""
    return unicodedata.normalize("NFKC", name).strip().casefold()


def read_delimited(path: Path, known_header: str) -> Table:
    """The row that holds `known_header` is the header."""
    with open_text(path) as file:
        text = file.read()
    candidates = [
        (number, cells, delimiter)
        for delimiter in DELIMITERS
        for number, cells in islice(split_rows(text, delimiter, strict=False), MAX_TITLE_ROWS)
        if any(cells)
    ]
    if not candidates:
        raise ValueError("it is empty")
    number, headers, delimiter = choose_header(candidates, known_header)
    return collect_table(split_rows(text, delimiter), number, headers, known_header, delimiter)


def read_parquet(path: Path) -> Table:
    import pandas as pd

    check_parquet_size(path)
    # Arrow's types keep integers exact in a column with missing values.
    return convert_frame(pd.read_parquet(path, dtype_backend="pyarrow"))


def convert_frame(frame: pd.DataFrame) -> Table:
    """A DataFrame's columns and named index levels. Rows count from 0, as in `iloc`."""
    from pandas.api.types import is_string_dtype

    levels = [name for name in frame.index.names if name is not None and name not in frame]
    frame = frame.reset_index(levels)
    return Table(
        [str(header).strip() for header in frame.columns],
        [column for _, column in frame.items()],
        [f"row {number}" for number in range(len(frame))],
        typed_headers=frozenset(
            str(header).strip() for header, column in frame.items() if not is_string_dtype(column)
        ),
    )


def _convert_cell(value: Any) -> Any:
    if isinstance(value, str):
        return value.strip()
    if isinstance(value, np.ndarray | list | tuple | bytes | dict):
        return value
    return format_cell(value)


def format_cell(value: Any) -> str:
    # One missing value turns an integer column into floats.
    is_integer = isinstance(value, float | np.floating) and float(value).is_integer()
    return str(int(value) if is_integer else value).strip()


def split_rows(text: str, delimiter: str, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
    """Trimmed cells, with row numbers as a spreadsheet shows them."""
    csv.field_size_limit(max(csv.field_size_limit(), _MAX_CELL_CHARACTERS))
    lines = map(itemgetter(0), _LINE.finditer(text))  # StringIO would copy the whole text.
    reader = csv.reader(lines, delimiter=delimiter, skipinitialspace=True, strict=strict)
    number = 0
    try:
        for number, cells in enumerate(reader, start=1):
            yield number, [cell.strip() for cell in cells]
    except csv.Error as error:
        raise ValueError(
            f"row {number + 1} has a stray quotation mark or an overlong cell ({error}). "
            'Put such a cell in quotes, and double each " inside it.'
        ) from None


def has_header(cells: list[str], header: str) -> bool:
    return fold_case(header) in map(fold_case, cells)


def choose_header[Row: tuple](candidates: list[Row], known_header: str) -> Row:
    """The first row that can be the header. Each candidate starts with its number and cells."""
    headers = [row for row in candidates if has_header(row[1], known_header)]
    # Failing that, the first row of several cells serves to say which columns there are.
    return min(headers or candidates, key=lambda row: (sum(map(bool, row[1])) < 2, row[0]))


def collect_table(
    rows: Iterable[tuple[int, list[str]]],
    header_number: int,
    headers: list[str],
    known_header: str,
    delimiter: str = "",
) -> Table:
    """The numbered `rows` below the header, less blank rows and repeats of the header."""
    import pandas as pd
    import pyarrow as pa

    width = len(headers)
    named_width = max(position for position, header in enumerate(headers, start=1) if header)
    locations, errors = [], []

    def iter_records() -> Iterator[list[str]]:
        for number, cells in rows:
            if number <= header_number or not any(cells) or cells == headers:
                continue
            locations.append(f"row {number}")
            if len(cells) < named_width or any(cells[width:]):
                errors.append(f"row {number} has {len(cells)}")
            yield cells if len(cells) == width else (cells + [""] * width)[:width]

    # Arrow holds a cell in a fraction of the memory of a Python string.
    chunks: list[list[pa.Array]] = [[] for _ in headers]
    for batch in batched(iter_records(), _ROWS_PER_BATCH, strict=False):
        for column_chunks, cells in zip(chunks, zip(*batch, strict=True), strict=True):
            column_chunks.append(pa.array(cells, pa.large_string()))
    # Without the known header, its absence is the error to report.
    if has_header(headers, known_header):
        advice = f", and put quotes around text that holds {delimiter!r} or a line break"
        raise_if_errors(
            f"The manifest's header has {width} cells, unlike these rows. Remove notes"
            + advice * bool(delimiter),
            errors,
        )
    columns = [pd.Series(pa.chunked_array(c, pa.large_string()), dtype="str") for c in chunks]
    return Table(headers, columns, locations, delimiter)
