"""Vectorized parsing of table cells as numbers and dates. A cell that does not parse gives NaN."""

import re
import unicodedata

import numpy as np
import pandas as pd

from fedmm_audit.config.data import DecimalMark

MISSING_CELL = r"(?i)|\?|#?n/?a|n\.a\.|nan|nat|null|<na>|\\n|#[a-z/0]+[!?]"
MISSING_NUMBER = r"(?i)none|missing|unknown|[-–—.]+"
"""These are categories in any other column."""
SECONDS_PER_DAY = 86_400

_UNIT_SYMBOL = "[$€£¥₹%]"
_GROUP_SEPARATORS = " '’"
_DATE_START = (
    r"\d{1,4}[-/. ](\d{1,2}|[A-Za-z]{3,9})[-/., ]+\d{2,4}|[A-Za-z]{3,9}\.? \d{1,2},? \d{4}"
)
_NUMERIC_DATES = ("%d/%m/", "%m/%d/", "%d-%m-", "%m-%d-", "%d.%m.")
_NAMED_MONTH_DATES = ("%d-%b-", "%d %b ", "%d %B ", "%b %d, ", "%B %d, ", "%b %d ", "%B %d ")
_DATE_FORMATS = [
    day + year + time
    for day in (*_NUMERIC_DATES, *_NAMED_MONTH_DATES)
    for year in ("%Y", "%y")
    for time in ("", " %H:%M", " %H:%M:%S", " %I:%M %p", " %I:%M:%S %p")
]
_PROBED_CELLS = 20
_PLAIN_CHARACTERS = {
    code: unicodedata.normalize("NFKC", chr(code))
    for code in (0xA0, 0x2009, 0x202F, 0x3000, *range(0xFF01, 0xFF5F))
}


def normalize_cells(cells: pd.Series) -> pd.Series:
    """With composed accents, and plain spaces, digits and letters. NFKC would turn 10² into 102."""
    is_ascii = cells.str.isascii()
    others = cells[~is_ascii].str.normalize("NFC").str.translate(_PLAIN_CHARACTERS)
    return cells.where(is_ascii, others).str.strip()


def parse_numbers(cells: pd.Series, decimal_mark: DecimalMark) -> np.ndarray:
    """With thousands separators, and a currency or percent sign if the column has only one."""
    mark, separator = (".", ",") if decimal_mark == "point" else (",", ".")
    if len(with_symbol := cells[cells.str.contains(_UNIT_SYMBOL)]):
        symbol = re.findall(_UNIT_SYMBOL, with_symbol.iloc[0])[0]
        cells = cells.str.replace(f" ?[{symbol}] ?", "", regex=True)
    cells = cells.str.replace("−", "-")
    separators = f"[{separator}{_GROUP_SEPARATORS}]"
    # The optional pairs of digits are the Indian grouping, as in 12,34,567.
    integer = rf"(\d+|[1-9]\d{{0,2}}(,\d\d)*({separators}\d{{3}})+)"
    if decimal_mark == "comma":
        integer = integer.replace(r"(,\d\d)*", "")
    pattern = rf"[+-]?({integer}([{mark}]\d*)?|[{mark}]\d+)([eE][+-]?\d+)?"
    is_number = cells.str.fullmatch(pattern.replace(r"\d", "[0-9]")).to_numpy(bool)
    digits = cells[is_number].str.replace(separators, "", regex=True).str.replace(mark, ".")
    numbers = np.full(len(cells), np.nan)
    numbers[is_number] = digits.str.removeprefix("+").astype("float64[pyarrow]")
    return numbers


def parse_dates(cells: pd.Series) -> list[np.ndarray]:
    """Days since 1970, under each format that parses the most cells. Empty if none parses any."""
    probed = cells.iloc[:_PROBED_CELLS]
    if not probed.str.match(_DATE_START).any():
        return []
    formats = [f for f in ("ISO8601", *_DATE_FORMATS) if np.isfinite(_parse_days(probed, f)).any()]
    readings = [_parse_days(cells, date_format) for date_format in formats]
    counts = [np.isfinite(days).sum() for days in readings]
    return [days for days, count in zip(readings, counts, strict=True) if count == max(counts)]


def _parse_days(cells: pd.Series, date_format: str) -> np.ndarray:
    times = pd.to_datetime(cells, format=date_format, errors="coerce", utc=True)
    return (times - pd.Timestamp("1970-01-01", tz="UTC")).dt.total_seconds().to_numpy() / (
        SECONDS_PER_DAY
    )
