"""WFDB records, of one segment or several."""

from pathlib import Path
from typing import Any

import numpy as np

from fedmm_audit.data.extras import import_optional

_NO_FILE = "~"
"""Names a gap between segments, and the data file of a layout header's signals."""


def get_header_path(path: Path) -> Path:
    """A record may be named by its header, by its data file, or without a suffix."""
    if path.suffix in (".hea", ".dat", ".mat"):
        return path.with_suffix(".hea")
    return Path(f"{path}.hea")


def list_record_files(header_path: Path) -> list[Path]:
    """The header, the headers of its segments, and every data file that they name."""
    header = _read_header(header_path)
    segment_paths = [
        header_path.with_name(f"{segment.name}.hea")
        for segment in getattr(header, "segments", ())
        if segment.name != _NO_FILE
    ]
    data_paths = [
        header_path.parent / signal.file_name
        for parsed_header in (header, *map(_read_header, segment_paths))
        for signal in getattr(parsed_header, "signals", ())
        if signal.file_name not in (None, _NO_FILE)
    ]
    return list(dict.fromkeys([header_path, *segment_paths, *data_paths]))


def read_wfdb_record(header_path: Path, max_steps: int) -> np.ndarray:
    """Physical values as (steps, channels), with segments joined."""
    step_count = _read_header(header_path).n_frames
    stop = min(step_count, max_steps) if step_count else None
    record = _import_wfdb().read_record(header_path.absolute(), layout="uniform", stop=stop)
    return record.signals.values


def _read_header(header_path: Path) -> Any:
    return _import_wfdb().read_header(header_path.absolute())


def _import_wfdb() -> Any:
    return import_optional("wfdb", "ecg", "Reading WFDB records")
