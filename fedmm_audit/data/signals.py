"""Sensor and ECG recordings, as standardized (steps, channels)."""

from pathlib import Path

import numpy as np

from fedmm_audit.config.data import DecimalMark
from fedmm_audit.data.signal_tables import read_channel_headers, read_signal_table
from fedmm_audit.data.wfdb_records import get_header_path, list_record_files, read_wfdb_record

MAX_CHANNELS = 1024
_MAX_MAGNITUDE = 1e100
"""The squares of larger ones could overflow."""
_TABLE_SUFFIXES = (".csv", ".tsv", ".txt")


def standardize_channels(values: np.ndarray) -> np.ndarray:
    """Z-score each channel over its own steps; a constant channel becomes zeros."""
    values = values.astype(np.float64)
    return ((values - values.mean(axis=0)) / (values.std(axis=0) + 1e-5)).astype(np.float32)


def read_signal(
    item: Path | np.ndarray, max_steps: int, decimal_mark: DecimalMark | None = None
) -> np.ndarray:
    values = item if isinstance(item, np.ndarray) else _read_file(item, max_steps, decimal_mark)
    if values.dtype.kind not in "biuf" or values.ndim not in (1, 2) or not values.size:
        raise ValueError(f"holds {values.dtype} {values.shape}, not numbers as (steps, channels)")
    values = values.reshape(len(values), -1)[:max_steps]
    if values.shape[1] > MAX_CHANNELS:
        raise ValueError(f"has {values.shape[1]:,} channels; steps must run down the rows")
    if len(values) == 1:
        raise ValueError(
            "has one time step, which is standardized to zeros; steps must run down the rows"
        )
    usable = (np.abs(values, dtype=np.float64) < _MAX_MAGNITUDE).all(axis=1)
    if not usable.all():
        raise ValueError(f"has a NaN, empty or infinite value at step {usable.argmin() + 1}")
    return standardize_channels(values)


def read_channel_names(item: object, decimal_mark: DecimalMark | None) -> tuple[str, ...]:
    """As a delimited file's header has them; empty for any other signal."""
    if isinstance(item, Path) and item.suffix.lower() in _TABLE_SUFFIXES:
        return read_channel_headers(item, decimal_mark)
    return ()


def list_signal_files(path: Path) -> list[Path]:
    """Every file whose content determines the signal."""
    if path.suffix.lower() in (".npy", *_TABLE_SUFFIXES):
        return [path]
    return list_record_files(get_header_path(path))


def _read_file(path: Path, max_steps: int, decimal_mark: DecimalMark | None) -> np.ndarray:
    if path.suffix.lower() == ".npy":
        # Mapping reads only the steps that are kept, and never unpickles.
        return np.lib.format.open_memmap(path, mode="r")
    if path.suffix.lower() in _TABLE_SUFFIXES:
        return read_signal_table(path, max_steps, decimal_mark)
    if not (header_path := get_header_path(path)).is_file():
        raise ValueError("is not NPY or CSV, and no WFDB header of that name exists")
    return read_wfdb_record(header_path, max_steps)
