"""Staging directories for incomplete output. The next run removes those of killed processes."""

import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from uuid import uuid4

from filelock import FileLock

STAGING_PREFIX = ".fedmm-audit-draft-"


@contextmanager
def open_staging_directory(directory: Path) -> Iterator[Path]:
    """Yield a private staging directory, which is removed afterwards unless it was renamed."""
    staging_directory = directory / f"{STAGING_PREFIX}{uuid4().hex}"
    with _lock_directory(staging_directory):
        staging_directory.mkdir(mode=0o700)
        yield staging_directory


def remove_stale_directories(directory: Path) -> None:
    """Remove stale staging directories. The OS releases a killed process's lock."""
    for staging_directory in list(directory.glob(f"{STAGING_PREFIX}*/")):
        # A lock that is held times out, which is an OSError.
        with suppress(OSError), _lock_directory(staging_directory):
            pass


@contextmanager
def _lock_directory(staging_directory: Path) -> Iterator[None]:
    lock_file = staging_directory.with_name(f"{staging_directory.name}.lock")
    lock = FileLock(lock_file, timeout=0, mode=0o600)
    lock.acquire()
    try:
        yield
    finally:
        shutil.rmtree(staging_directory, ignore_errors=True)
        lock.release()
        lock_file.unlink(missing_ok=True)
