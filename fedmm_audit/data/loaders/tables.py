"""Reading a publisher's files, with errors that name the file."""

import csv
import lzma
import tarfile
import zipfile
import zlib
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path

import numpy as np
import pandas as pd

from fedmm_audit.errors import InputError

WHITESPACE = r"\s+"

_MALFORMED = (
    OSError,
    EOFError,
    ValueError,
    lzma.LZMAError,
    tarfile.TarError,
    zipfile.BadZipFile,
    zlib.error,
)


@contextmanager
def wrap_read_errors(path: Path) -> Iterator[None]:
    """Convert I/O and parsing errors to an `InputError` that names `path`."""
    try:
        yield
    except InputError:
        raise
    except _MALFORMED as error:
        raise InputError(f"Cannot read {path}: {str(error).strip().rstrip('.')}.") from error


def read_numbers(path: Path, width: int, separator: str = WHITESPACE) -> np.ndarray:
    """A table without a header, as float32. A short row ends in NaN."""
    with wrap_read_errors(path):
        numbers = pd.read_csv(path, sep=separator, header=None, dtype=np.float32).to_numpy()
        if numbers.shape[1] != width:
            raise ValueError(f"expected {width} columns, found {numbers.shape[1]}")
    return numbers


def read_integers(path: Path, width: int, separator: str = WHITESPACE) -> np.ndarray:
    numbers = read_numbers(path, width, separator)
    is_integer = (np.isfinite(numbers) & (numbers == np.round(numbers))).all(axis=1)
    with wrap_read_errors(path):
        if not is_integer.all():
            raise ValueError(f"row {is_integer.argmin() + 1} does not hold {width} whole numbers")
    return numbers.astype(np.int64)


def read_table(path: Path, columns: Sequence[str], *, tabs: bool = False) -> pd.DataFrame:
    """The named columns as text, indexed by their row in the file. The header is row 1."""
    with wrap_read_errors(path):
        table = pd.read_csv(
            path,
            sep="\t" if tabs else ",",
            # Tab-separated files hold raw tweets, whose quotation marks need not pair up.
            quoting=csv.QUOTE_NONE if tabs else csv.QUOTE_MINIMAL,
            dtype=str,
            na_filter=False,
        )
        table = select_columns(table, columns)
    return table.set_axis(range(2, len(table) + 2))


def select_columns(table: pd.DataFrame, columns: Sequence[str]) -> pd.DataFrame:
    if missing := [name for name in columns if name not in table]:
        raise ValueError(f"it has no column {', '.join(map(repr, missing))}")
    return table[list(columns)]


def map_keys[Value](
    keys: pd.Series | Sequence, mapping: Mapping[str, Value], key_name: str
) -> list[Value]:
    """Look up each of `keys`, converted to text, in `mapping`."""
    try:
        return [mapping[str(key)] for key in keys]
    except KeyError as error:
        raise ValueError(f"unknown {key_name} {error}") from error


def format_row_locations(path: Path, table: pd.DataFrame) -> list[str]:
    return [f"{path.name}, row {row}" for row in table.index]
