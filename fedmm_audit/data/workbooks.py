"""Reading a manifest from an Excel workbook."""

import warnings
from collections.abc import Iterator
from contextlib import closing
from dataclasses import replace
from itertools import islice
from pathlib import Path
from typing import Any

import openpyxl

from fedmm_audit.data.tables import (
    MAX_TITLE_ROWS,
    Table,
    choose_header,
    collect_table,
    format_cell,
    has_header,
)
from fedmm_audit.errors import InputError, suggest
from fedmm_audit.size_limits import check_decoded_size, check_zip_size, get_size_limit

# These are lower than for other formats, since parsed XML takes many times its size.
_ALWAYS_ALLOWED_XML_BYTES = 2**23
_ALWAYS_ALLOWED_BYTES = 2**26
_BYTES_PER_CELL = 8
_BYTES_PER_ROW = 48


def read_workbook(path: Path, known_header: str, sheet_name: str | None) -> Table:
    limit = get_size_limit(path, _ALWAYS_ALLOWED_BYTES)
    check_zip_size(path, _ALWAYS_ALLOWED_XML_BYTES)
    # The warnings concern styles and extensions, which are not read.
    with (
        warnings.catch_warnings(action="ignore", category=UserWarning),
        closing(openpyxl.load_workbook(path, read_only=True, data_only=True)) as workbook,
    ):
        sheets = {sheet.title: sheet for sheet in workbook.worksheets}
        if sheet_name is not None and sheet_name not in sheets:
            hint = suggest(sheet_name, sheets)
            raise InputError(f"data.sheet: the workbook has no sheet {sheet_name!r}. {hint}")
        headers = {
            name: choose_header(top_rows, known_header)
            for name, sheet in sheets.items()
            if (name == sheet_name if sheet_name else sheet.sheet_state == "visible")
            if (top_rows := _read_top_rows(sheet, limit))
        }
        if not headers:
            raise ValueError("it is empty")
        names = [name for name, (_, cells) in headers.items() if has_header(cells, known_header)]
        if len(names) > 1:
            raise InputError(
                f"The sheets {', '.join(map(repr, names))} all have a {known_header!r} column. "
                "Choose one with data.sheet=NAME, or merge them and add a split or client column."
            )
        name = next(iter(names or headers))
        header_number, header_cells = headers[name]
        float_indices: set[int] = set()
        rows = _iter_rows(sheets[name], limit, len(header_cells), float_indices)
        table = collect_table(rows, header_number, header_cells, known_header)
    typed_headers = (h for index, h in enumerate(header_cells) if index in float_indices)
    return replace(table, typed_headers=frozenset(typed_headers))


def _read_top_rows(sheet: Any, limit: int) -> list[tuple[int, list[str]]]:
    rows = islice(_iter_rows(sheet, limit, 0, set()), MAX_TITLE_ROWS)
    return [(number, cells) for number, cells in rows if any(cells)]


def _iter_rows(
    sheet: Any, limit: int, min_width: int, float_indices: set[int]
) -> Iterator[tuple[int, list[str]]]:
    """Rows as text. `float_indices` receives the index of each column that holds a float.

    Shared strings and omitted cells take no space in the file, so they are counted here.
    """
    sheet.reset_dimensions()  # Some writers declare a wrong range, which would truncate the rows.
    byte_count = 0
    for number, values in enumerate(sheet.iter_rows(values_only=True), start=1):
        cells = ["" if value is None else format_cell(value) for value in values]
        float_indices.update(i for i, value in enumerate(values) if type(value) is float)
        if cells:
            cells += [""] * (min_width - len(cells))
        byte_count += _BYTES_PER_ROW + _BYTES_PER_CELL * len(cells) + sum(map(len, cells))
        check_decoded_size(byte_count, limit)
        yield number, cells
