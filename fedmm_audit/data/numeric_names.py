"""Names that spell one number in several ways, as after an export that made integers floats."""

import re
from collections import defaultdict
from collections.abc import Iterable
from decimal import Decimal

from fedmm_audit.data.tables import fold_case

# A longer exponent would match hexadecimal identifiers such as 0e123456.
_NUMBER = re.compile(r"[+-]?(?P<padding>0*)\d+(\.\d*)?(e[+-]?\d{1,3})?")
_GROUPED_DIGITS = re.compile(r"[+-]?[1-9]\d{0,2}(,\d{3})+(\.\d*)?")


def find_spelling_conflicts(named_rows: Iterable[tuple[str, str]]) -> list[list[str]]:
    """For each number with several spellings among (name, row) pairs, the first row of each."""
    first_rows: dict[str, str] = {}
    for name, row in named_rows:
        first_rows.setdefault(name, row)
    rows_by_number = defaultdict(list)
    for name, row in first_rows.items():
        if number := _parse_number(name):
            rows_by_number[number].append(row)
    return [rows for rows in rows_by_number.values() if len(rows) > 1]


def _parse_number(name: str) -> tuple[int, Decimal] | None:
    """The count of leading zeros, which keeps `007` distinct from `7`, and the value."""
    text = fold_case(name)
    text = text.replace(",", "" if _GROUPED_DIGITS.fullmatch(text) else ".")
    match = _NUMBER.fullmatch(text)
    return (len(match["padding"]), Decimal(text)) if match else None
