"""Signals in delimited files, with a row for each step."""

import re
import unicodedata
from math import nan
from pathlib import Path
from typing import NamedTuple

import numpy as np

from fedmm_audit.config.data import DecimalMark
from fedmm_audit.data.tables import DELIMITERS, MAX_TITLE_ROWS, fold_case, split_rows
from fedmm_audit.data.text_files import open_text
from fedmm_audit.data.time_columns import is_time_column

_SAMPLE_ROWS = 20
"""How many rows of values decide whether a column is a time column."""
_COMMA_DECIMAL = r"[+-]?\d+(,\d+([eE][+-]?\d+)?)?"
_MISSING_VALUE = re.compile(r"#?n/?a|null|#[a-z/0]+[!?]")


class _Layout(NamedTuple):
    delimiter: str
    preamble: list[list[str]]
    """The rows above the first number: titles, headers and units."""
    headers: list[list[str]]
    """Those of them that have a cell for each column."""
    rows: list[tuple[int, list[str]]]
    """The line number and the cells of each step."""
    channels: list[int]


def read_signal_table(path: Path, max_steps: int, decimal_mark: DecimalMark | None) -> np.ndarray:
    """As (steps, channels), less any header and the time columns that it names."""
    layout = _read_layout(path, max_steps, decimal_mark)
    if not layout.rows:
        raise ValueError("holds no numbers")
    if not layout.channels:
        raise ValueError("has only time or index columns; rename any that holds a channel")
    if decimal_mark is None:
        decimal_mark = _infer_decimal_mark(layout)
    _require_matching_header(layout)
    width = len(layout.rows[0][1])
    values = []
    for number, cells in layout.rows[:max_steps]:
        if len(cells) != width:
            raise ValueError(f"has {len(cells)} cells on line {number}, but {width} above")
        values.append([_parse_cell(cells[i], decimal_mark, number, i) for i in layout.channels])
    return np.array(values)


def read_channel_headers(path: Path, decimal_mark: DecimalMark | None) -> tuple[str, ...]:
    """Empty without a header."""
    layout = _read_layout(path, 0, decimal_mark)
    return tuple(fold_case(layout.headers[0][i]) for i in layout.channels) if layout.headers else ()


def _read_layout(path: Path, max_steps: int, decimal_mark: DecimalMark | None) -> _Layout:
    lines = _read_lines(path, MAX_TITLE_ROWS + max(max_steps, _SAMPLE_ROWS))
    candidates = DELIMITERS.replace(",", "") if decimal_mark == "comma" else DELIMITERS
    delimiter = next(
        (candidate for candidate in candidates if lines and candidate in lines[-1]), " "
    )
    rows = [(number, cells) for number, cells in split_rows("\n".join(lines), delimiter) if cells]
    start = next((i for i, (_, cells) in enumerate(rows) if _is_data_row(cells)), len(rows))
    start += _has_default_header([cells for _, cells in rows[start : start + _SAMPLE_ROWS]])
    preamble, rows = [cells for _, cells in rows[:start]], rows[start:]
    if not rows:
        return _Layout(delimiter, preamble, [], [], [])
    width = len(rows[0][1])
    # Lines may end with a delimiter, whether or not the header does.
    aligned = [cells for cells in preamble if len(cells) == width] + [cells for _, cells in rows]
    while not any(cells[width - 1] for cells in aligned if len(cells) >= width):
        width -= 1
    headers = [cells[:width] for cells in preamble if _is_header(cells, width)]
    sample = [cells for _, cells in rows[:_SAMPLE_ROWS] if len(cells) >= width]
    channels = [index for index in range(width) if not _is_index_column(index, headers, sample)]
    return _Layout(delimiter, preamble, headers, rows, channels)


def _read_lines(path: Path, count: int) -> list[str]:
    """Up to `count` lines that are not blank, with the blank ones between them."""
    lines: list[str] = []
    with open_text(path) as file:
        for line in file:
            lines.append(unicodedata.normalize("NFKC", line).strip(" \n").replace("−", "-"))
            if not (count := count - bool(lines[-1])):
                break
    while lines and not lines[-1].strip(DELIMITERS):
        lines.pop()
    return lines


def _is_data_row(cells: list[str]) -> bool:
    """A first step whose values are missing must not be skipped as a header."""
    return any(map(_is_number, cells)) or all(_MISSING_VALUE.fullmatch(fold_case(c)) for c in cells)


def _is_header(cells: list[str], width: int) -> bool:
    """A title has one cell, even where a spreadsheet pads it with empty ones."""
    return len(cells) >= width and not any(cells[width:]) and any(cells[min(1, width - 1) :])


def _has_default_header(rows: list[list[str]]) -> bool:
    """Whether the first row is the `0,1,2` that pandas writes above unnamed columns."""
    if len(rows) < 2:
        return False
    has_index = not rows[0][0]
    names = rows[0][has_index:]
    return names == [str(index) for index in range(len(names))] and (
        has_index or (len(names) > 1 and all("." in cell for row in rows[1:] for cell in row))
    )


def _is_index_column(index: int, headers: list[list[str]], sample: list[list[str]]) -> bool:
    """Whether a column holds times, or the nameless index that pandas writes first."""
    names = {header[index] for header in headers}
    if index == 0 and names == {""}:
        return True
    cells = (row[index].replace(",", ".") for row in sample)
    values = [float(cell) if _is_number(cell) else nan for cell in cells]
    return any(is_time_column(name, values) for name in names)


def _infer_decimal_mark(layout: _Layout) -> DecimalMark:
    cells = [cell for _, row in layout.rows for i, cell in enumerate(row) if i in layout.channels]
    if layout.delimiter == ";":  # Spreadsheets use it where the comma is the decimal mark.
        return "comma" if any("," in cell for cell in cells) else "point"
    lines = (",".join(row) for _, row in layout.rows)
    if (
        layout.delimiter == ","
        and not layout.headers
        and all(re.fullmatch(_COMMA_DECIMAL, line) for line in lines)
    ):
        raise ValueError(
            "has lines such as 1,50, which may be one value or two channels. Set "
            "data.decimal_mark=comma for one value, or data.decimal_mark=point for two channels"
        )
    return "point"


def _require_matching_header(layout: _Layout) -> None:
    """Skipping a misaligned header as a title would turn timestamps or decimals into channels."""
    if layout.headers or not layout.preamble:
        return
    header, (number, cells) = list(filter(None, layout.preamble[-1])), layout.rows[0]
    has_split_decimals = (
        layout.delimiter == ","
        and len(header) > 1
        and all(
            re.fullmatch(",".join([_COMMA_DECIMAL] * len(header)), ",".join(row))
            for _, row in layout.rows
        )
    )
    has_time = len(header) > 1 and any(is_time_column(name, [0.0]) for name in header)
    if has_split_decimals or has_time:
        raise ValueError(
            f"has {len(header)} cells in its header, but {len(cells)} on line {number}. Name "
            "each column, and separate values that have a decimal comma by semicolons"
        )


def _parse_cell(cell: str, decimal_mark: DecimalMark, line_number: int, index: int) -> float:
    location = f"on line {line_number}, column {index + 1}"
    if cell and not _is_number(cell):
        raise ValueError(f"has a cell that is not a number {location}")
    if decimal_mark == "point" and "," in cell:
        raise ValueError(
            f"has a comma in a number {location}. Set data.decimal_mark=comma if it is the "
            "decimal mark, or else remove it"
        )
    if decimal_mark == "comma" and "." in cell:
        raise ValueError(
            f"has a point in a number {location}, where the decimal mark is the comma. Use one "
            "decimal mark and no thousands separator"
        )
    return float(cell.replace(",", ".") or "nan")


def _is_number(cell: str) -> bool:
    """With either decimal mark."""
    try:
        float(cell.replace(",", "."))
    except ValueError:
        return False
    return True
