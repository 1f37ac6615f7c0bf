"""Unpacking archives into the cache."""

import shutil
import tarfile
import zipfile
from collections.abc import Iterator
from pathlib import Path
from typing import IO

from fedmm_audit.cache import Cache, compute_digest, file_digest
from fedmm_audit.data.loaders.tables import wrap_read_errors
from fedmm_audit.size_limits import MAX_COMPRESSION_RATIO, get_size_limit

_SUFFIXES = (".zip", ".tar", ".tar.gz", ".tgz", ".tar.xz", ".tar.bz2")


def is_archive(name: str) -> bool:
    return name.lower().endswith(_SUFFIXES)


def unpack_archive(archive: Path, cache: Cache) -> Path:
    """The cache directory that holds the archive's regular files. Links are never made."""

    def extract_members(directory: Path) -> None:
        members = _iter_zip_members if archive.suffix.lower() == ".zip" else _iter_tar_members
        remaining_bytes = get_size_limit(archive)
        for name, size, content in members(archive):
            if (remaining_bytes := remaining_bytes - size) < 0:
                raise ValueError(
                    f"it would grow over {MAX_COMPRESSION_RATIO} times in size; unpack it yourself"
                )
            target = resolve_inside(directory, name)
            target.parent.mkdir(parents=True, exist_ok=True)
            with content, target.open("wb") as file:
                shutil.copyfileobj(content, file)

    with wrap_read_errors(archive):
        return cache.get_or_build("archives", _compute_content_key(archive, cache), extract_members)


def resolve_inside(directory: Path, name: str) -> Path:
    """Resolve `name` within `directory`, rejecting absolute paths and path traversal."""
    relative = Path(name)
    if relative.anchor or ".." in relative.parts:
        raise ValueError(f"the path {name!r} leads out of its folder")
    return directory / relative


def _compute_content_key(archive: Path, cache: Cache) -> str:
    # Archives reach 10 GB, so each is hashed again only after it has changed.
    def write_key(directory: Path) -> None:
        (directory / "key").write_text(file_digest(archive))

    status = archive.stat()
    stat_key = compute_digest(
        str(archive.resolve()), status.st_size, status.st_mtime_ns, status.st_ctime_ns
    )
    return (cache.get_or_build("archive-keys", stat_key, write_key) / "key").read_text()


def _iter_zip_members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    with zipfile.ZipFile(archive) as members:
        for member in members.infolist():
            if not member.is_dir():
                try:
                    content = members.open(member)
                except RuntimeError as error:  # A password, or an unsupported compression.
                    raise ValueError(f"{error}; unpack it yourself") from error
                yield member.filename, member.file_size, content


def _iter_tar_members(archive: Path) -> Iterator[tuple[str, int, IO[bytes]]]:
    with tarfile.open(archive) as members:
        for member in members:
            if member.isfile() and (content := members.extractfile(member)):
                yield member.name, member.size, content
