"""Data stored as one directory of files for each class, optionally below split directories."""

from collections import Counter
from collections.abc import Callable, Iterator
from pathlib import Path

import pandas as pd

from fedmm_audit.config.data import MANIFEST_SUFFIXES
from fedmm_audit.data.splits import SPLITS, normalize_split_name
from fedmm_audit.data.tables import Table
from fedmm_audit.errors import InputError

_SUFFIXES_BY_ROLE = {
    "image": ".png .jpg .jpeg .jfif .webp .gif .bmp .tif .tiff .ppm .pgm .pbm",
    "audio": ".wav .flac .ogg .opus .mp3 .m4a .aif .aiff .au",
    "video": ".mp4 .avi .mkv .mov .webm .flv .mpg .mpeg",
    "signal": ".npy .csv .tsv .hea",
    "text_file": ".txt",
}
_ROLES_BY_SUFFIX = {s: role for role, names in _SUFFIXES_BY_ROLE.items() for s in names.split()}
_SYSTEM_NAMES = ("__MACOSX", "__pycache__", "Thumbs.db", "desktop.ini")
_EXPECTED_LAYOUT = (
    "Expected DIRECTORY/CLASS/FILE or DIRECTORY/SPLIT/CLASS/FILE, or a manifest's path "
    f"({', '.join(MANIFEST_SUFFIXES)})."
)


def list_class_directories(root: Path, log: Callable[[str], None]) -> Table:
    """A manifest of the files of the most frequent medium, with paths relative to `root`."""
    try:
        all_files = sorted(_iter_files(root))
    except OSError as error:
        raise InputError(f"Cannot list {error.filename}: {error.strerror}.") from None
    roles = {f: _ROLES_BY_SUFFIX.get(f.suffix.lower()) for f in all_files if len(f.parts) > 1}
    counts = Counter(filter(None, roles.values()))
    if not counts:
        raise InputError(
            f"{root} has no subdirectory with image, audio, video, signal or text files. "
            + _EXPECTED_LAYOUT
        )
    role = max(_SUFFIXES_BY_ROLE, key=counts.__getitem__)
    files = [file for file in roles if roles[file] == role]
    if skipped := Counter(f.suffix.lower() or "no suffix" for f in set(all_files) - set(files)):
        listed = ", ".join(f"{count:,} {suffix}" for suffix, count in sorted(skipped.items())[:8])
        log(f"Files left out for being no {role} in a class's directory: {listed}.")

    parents = [file.parts[:-1] for file in files]
    # An unpacked archive often has one enclosing directory.
    while len({parts[:1] for parts in parents}) == 1 and min(map(len, parents)) > 1:
        parents = [parts[1:] for parts in parents]
    columns = {role: [file.as_posix() for file in files]}
    if _has_split_level(root, parents):
        columns["split"] = [parts[0] for parts in parents]
        parents = [parts[1:] for parts in parents]
    columns["label"] = [parts[0] if parts else "" for parts in parents]
    if not any(columns["label"]):
        raise InputError(f"The splits in {root} have no class directories. {_EXPECTED_LAYOUT}")
    series = [pd.Series(cells, dtype=object) for cells in columns.values()]
    return Table(list(columns), series, [f"file {index + 1}" for index in range(len(files))])


def _has_split_level(root: Path, parents: list[tuple[str, ...]]) -> bool:
    names = {parts[0] for parts in parents}
    other_names = sorted(name for name in names if normalize_split_name(name) not in SPLITS)
    # Without subdirectories, `train` beside `bus` is a class.
    if other_names and any(len(parts) > 1 and parts[0] not in other_names for parts in parents):
        raise InputError(
            f"{root} has split directories beside {other_names[0]!r}, which is none of "
            f"{', '.join(SPLITS)}. Rename it or move it out."
        )
    return not other_names


def _iter_files(root: Path) -> Iterator[Path]:
    def raise_error(error: OSError) -> None:
        raise error

    def is_data(name: str) -> bool:
        return not name.startswith(".") and name not in _SYSTEM_NAMES

    visited = set()
    for directory, subdirectories, names in root.walk(on_error=raise_error, follow_symlinks=True):
        if (resolved := directory.resolve()) in visited:
            raise InputError(f"{directory} is reached twice through a symbolic link. Remove it.")
        visited.add(resolved)
        subdirectories[:] = filter(is_data, subdirectories)
        relative = directory.relative_to(root)
        yield from (relative / name for name in filter(is_data, names))
