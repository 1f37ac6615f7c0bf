"""CSV input and output that escapes formulas and preserves string cells on a round trip."""

import csv
from collections.abc import Collection, Sequence
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

_INTEGER_COLUMNS = {"round", "n", "probes", "seed", "victim", "test_units"}
_BOOLEAN_COLUMNS = {"defense_aware", "probe", "finite", "member", "worst_case", "near_copy"}
_FLOAT_COLUMNS = {
    *("value", "ci_low", "ci_high", "delta", "baseline", "target", "test_variance"),
    *("gain", "gain_low", "gain_high", "p_value"),
}
_ESCAPE_PREFIX = "'"
# Some locales accept full-width signs too. The prefix is itself escaped, to be reversible.
_FORMULA_PREFIXES = (
    "=",
    "+",
    "-",
    "@",
    *"\uff1d\uff0b\uff0d\uff20",
    "\t",
    "\r",
    "\n",
    _ESCAPE_PREFIX,
)


def write_table(table: pd.DataFrame, path: Path) -> None:
    columns = [
        [
            _escape_text(name),
            *(_format_cell(value, name in _INTEGER_COLUMNS) for value in table[name].tolist()),
        ]
        for name in table
    ]
    lines = (",".join(cells) + "\n" for cells in zip(*columns, strict=True))
    path.write_bytes("".join(lines).encode())


def read_table(path: Path, required: Sequence[str], numeric: Collection[str]) -> pd.DataFrame:
    """`numeric` names the swept keys that hold numbers. Raises ValueError for a damaged file."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        header, *rows = list(csv.reader(file, strict=True)) or [[]]
    names = [name.removeprefix(_ESCAPE_PREFIX) for name in header]
    if missing := [name for name in required if name not in names]:
        raise ValueError(f"{path.name} has no column {missing[0]}")
    if any(len(row) != len(names) for row in rows):
        raise ValueError(f"{path.name} has a row of the wrong length")
    columns = zip(*rows, strict=True) if rows else [()] * len(names)
    cells = dict(zip(names, columns, strict=True))
    return pd.DataFrame({name: _parse_column(name, cells[name], name in numeric) for name in names})


def _format_cell(value: Any, is_integer: bool) -> str:
    if isinstance(value, str):
        return _escape_text(value)
    if pd.isna(value):
        return ""
    return str(int(value)) if is_integer else str(value)


@lru_cache(maxsize=4096)
def _escape_text(text: str) -> str:
    if text.startswith(_FORMULA_PREFIXES) or text.lstrip().startswith(_FORMULA_PREFIXES):
        text = _ESCAPE_PREFIX + text
    # Some spreadsheets also split at semicolons and tabs.
    needs_quotes = any(character in text for character in ',;"\t\r\n')
    return '"' + text.replace('"', '""') + '"' if needs_quotes else text


def _parse_column(name: str, cells: Sequence[str], numeric: bool) -> pd.Series:
    if name in _BOOLEAN_COLUMNS:
        return pd.Series(
            [{"True": True, "False": False, "": np.nan}[c] for c in cells], dtype=object
        )
    if name in _INTEGER_COLUMNS and all(cells):
        return pd.Series([int(cell) for cell in cells], dtype="int64")
    if numeric or name in _INTEGER_COLUMNS | _FLOAT_COLUMNS:
        return pd.Series([float(cell or "nan") for cell in cells], dtype=float)
    texts = [cell.removeprefix(_ESCAPE_PREFIX) if cell else np.nan for cell in cells]
    return pd.Series(texts, dtype=None if any(cells) else object)
