"""Content hashes, independent of paths and modification times."""

import hashlib
from pathlib import Path

import numpy as np

from fedmm_audit.cache import compute_digest, file_digest
from fedmm_audit.data.corpus import Item, Source
from fedmm_audit.data.records import Medium
from fedmm_audit.data.signals import list_signal_files
from fedmm_audit.data.tabular import hash_rows
from fedmm_audit.data.video import list_frame_files

_MISSING = "missing"
UNREADABLE = "unreadable"
"""`Column` caches nothing under this fingerprint: it reads the item and reports an error."""


def array_digest(array: np.ndarray) -> str:
    hasher = hashlib.sha256(f"{array.dtype.str}{array.shape}".encode())
    hasher.update(array.tobytes())
    return hasher.hexdigest()[:32]


def compute_fingerprints(source: Source) -> list[str]:
    if not source.columns:
        return [compute_fingerprint(item, source.medium) for item in source.items]
    rows = np.array([item for item in source.items if item is not None], np.int64)
    hashes = map(str, hash_rows(source.columns, rows))
    return [_MISSING if item is None else next(hashes) for item in source.items]


def compute_fingerprint(item: Item, medium: Medium) -> str:
    if item is None:
        return _MISSING
    if isinstance(item, np.ndarray):
        return array_digest(item)
    if not isinstance(item, Path):
        return compute_digest(item)
    try:
        return compute_digest([file_digest(file) for file in _list_item_files(item, medium)])
    except Exception:  # Header parsers raise errors of every type on damaged files.
        return UNREADABLE


def _list_item_files(item: Path, medium: Medium) -> list[Path]:
    if medium == "video" and item.is_dir():
        return list_frame_files(item)
    return list_signal_files(item) if medium == "signal" else [item]
