"""A content-addressed cache on disk. It holds private data, so only its owner may read it."""

import hashlib
import json
import os
import shutil
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from errno import ENOSPC
from functools import cache
from pathlib import Path

from platformdirs import user_cache_path

from fedmm_audit.errors import InputError, RunError
from fedmm_audit.staging import open_staging_directory, remove_stale_directories

# Entries are in a subdirectory, so `clear` never deletes other files in a user's directory.
_ENTRIES = "fedmm-audit-entries"
_CHECKSUM_FILE = ".seal"
_FULL_BELOW_BYTES = 2**16
_PACKAGE = Path(__file__).parent


def compute_digest(*parts: object) -> str:
    """A hash of JSON-like values."""
    return hashlib.sha256(json.dumps(parts, sort_keys=True).encode()).hexdigest()[:32]


def file_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()[:32]


@cache
def source_digest(*parts: str) -> str:
    """A hash of the package's source, or of the named subpackages."""
    directories = [_PACKAGE / part for part in parts] or [_PACKAGE]
    return compute_digest(
        [file_digest(path) for f in directories for path in sorted(f.rglob("*.py"))]
    )


@cache
def source_digest_without(*parts: str) -> str:
    """A hash of the package's source, less the named subpackages."""
    files = sorted(_PACKAGE.rglob("*.py"))
    return compute_digest(
        [file_digest(f) for f in files if f.relative_to(_PACKAGE).parts[0] not in parts]
    )


@dataclass(frozen=True)
class Cache:
    root: Path
    _verified: set[Path] = field(default_factory=set, compare=False, repr=False)
    """Entries that need no further hashing in this run."""

    @classmethod
    def from_root(cls, root: Path | None) -> Cache:
        return cls((root or user_cache_path("fedmm-audit")).expanduser().resolve())

    def get_path(self, kind: str, key: str) -> Path:
        """Return the entry's directory, which exists only once the entry is complete."""
        return self.root / _ENTRIES / kind / key

    def has_entry(self, kind: str, key: str) -> bool:
        """Whether the entry exists and its checksum matches."""
        entry = self.get_path(kind, key)
        with suppress(OSError):
            if (checksum := (entry / _CHECKSUM_FILE).read_bytes()) and entry in self._verified:
                return True
            if checksum == _compute_checksum(entry, key):
                self._verified.add(entry)
                return True
        return False

    def get_or_build(self, kind: str, key: str, build: Callable[[Path], None]) -> Path:
        """Return the entry's directory, calling `build` if it is missing or corrupt."""
        entry = self.get_path(kind, key)
        if self.has_entry(kind, key):
            return entry
        with self.open_scratch_directory() as scratch:
            entry.parent.mkdir(mode=0o700, exist_ok=True)
            (built := scratch / "built").mkdir(mode=0o700)
            build(built)
            (built / _CHECKSUM_FILE).write_bytes(_compute_checksum(built, key))
            for file in built.rglob("*"):
                file.chmod(0o700 if file.is_dir() else 0o600)
            if entry.exists() and not self.has_entry(kind, key):
                with suppress(FileNotFoundError):
                    entry.rename(scratch / "damaged")
            try:
                built.rename(entry)
            except OSError:
                # Another run may have finished the same entry first.
                if not self.has_entry(kind, key):
                    raise
        self.mark_verified(kind, key)
        return entry

    def mark_verified(self, kind: str, key: str) -> None:
        """Record that this run has built or verified the entry."""
        self._verified.add(self.get_path(kind, key))

    @contextmanager
    def open_scratch_directory(self) -> Iterator[Path]:
        """Yield a temporary directory, which is removed after the block or after a crash."""
        try:
            (self.root / _ENTRIES).mkdir(mode=0o700, parents=True, exist_ok=True)
        except FileExistsError, NotADirectoryError, PermissionError:
            raise InputError(f"cache={self.root} is not a folder that can be written to.") from None
        with open_staging_directory(self.root / _ENTRIES) as directory:
            try:
                yield directory
            except InputError, RunError:
                raise
            except Exception as error:
                # Libraries wrap ENOSPC in other exception types, and NumPy's omits the cause.
                mentions_enospc = os.strerror(ENOSPC) in str(error)
                if mentions_enospc or shutil.disk_usage(self.root).free < _FULL_BELOW_BYTES:
                    raise RunError(
                        f"The disk that holds the cache in {self.root} is full. Finished work is "
                        "kept, so free some space and run the same command again."
                    ) from error
                raise

    def remove_stale_files(self) -> None:
        """Remove the staging directories of killed processes."""
        remove_stale_directories(self.root / _ENTRIES)

    def clear(self) -> None:
        if (self.root / _ENTRIES).exists():
            shutil.rmtree(self.root / _ENTRIES)


def _compute_checksum(directory: Path, key: str) -> bytes:
    files = {
        file.relative_to(directory).as_posix(): file_digest(file)
        for file in directory.rglob("*")
        if file.is_file() and file.name != _CHECKSUM_FILE
    }
    return compute_digest(key, files).encode()
