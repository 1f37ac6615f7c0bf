"""Finding a dataset's files below `data.root`, packed or not."""

import os
import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from fedmm_audit.cache import Cache
from fedmm_audit.data.loaders.archives import is_archive, unpack_archive
from fedmm_audit.errors import InputError

_MAX_DEPTH = 4
_MAX_LISTED = 5


@dataclass(frozen=True)
class Download:
    """The source and expected layout of a published dataset."""

    title: str
    url: str
    layout: str
    archives: str
    """Matches the names of its archives, inner ones included."""
    excluded_names: str | None = None
    """Matches directories and archives that have the same layout but other contents."""

    def make_error(self, problem: str) -> InputError:
        return InputError(
            f"{problem} Get {self.title} from {self.url} and set data.root to its folder or "
            f"its archive. Expected layout: {self.layout}"
        )

    def require_paths(self, paths: Iterable[Path]) -> None:
        """Raise one error that lists the missing `paths`, if any."""
        if missing := [str(path) for path in paths if not path.exists()]:
            raise self.make_error(f"Missing: {_format_names(missing)}.")


class Files:
    """The files below a root. Archives are unpacked only when a search needs them."""

    def __init__(self, download: Download, root: Path | None, cache: Cache) -> None:
        if root is None:
            raise download.make_error("data.root is not set.")
        self.download = download
        self.root = root.expanduser().absolute()
        if not self.root.exists():
            raise download.make_error(f"data.root {self.root} does not exist.")
        self._cache = cache
        self._unpacked: set[Path] = set()
        if self.root.is_dir():
            self._trees = [self.root]
        elif is_archive(self.root.name):
            self._trees = [unpack_archive(self.root, cache)]
        else:
            self._trees = [self.root.parent]

    def find_directory(self, *patterns: str) -> Path:
        """The shallowest directory in which every glob pattern matches."""
        if directory := self.search_directory(*patterns):
            return directory
        if unmatched := [pattern for pattern in patterns if not self.search_unpacked(pattern)]:
            raise self.download.make_error(f"Found no {_format_names(unmatched)} in {self.root}.")
        raise self.download.make_error(
            f"No one folder in {self.root} holds {_format_names(patterns)}."
        )

    def find_file(self, name: str) -> Path:
        return self.find_directory(name) / name

    def search_directory(self, *patterns: str) -> Path | None:
        """As `find_directory`, but return None if nothing matches."""
        while not (directory := self.search_unpacked(*patterns)) and (
            archive := self._find_next_archive()
        ):
            self._unpacked.add(archive)
            self._trees.append(unpack_archive(archive, self._cache))
        return directory

    def search_unpacked(self, *patterns: str) -> Path | None:
        """As `search_directory`, but without unpacking anything more."""
        for directory, _ in self._walk_breadth_first(self._trees):
            if all(any(directory.glob(pattern)) for pattern in patterns):
                return directory
        return None

    def _find_next_archive(self) -> Path | None:
        for tree in self._trees:
            candidates = [
                f / name
                for f, names in self._walk_breadth_first([tree])
                for name in names
                if is_archive(name)
            ]
            matching = [
                a for a in candidates if re.search(self.download.archives, a.name, re.IGNORECASE)
            ]
            # A single archive may have been renamed. Among several, skip unrecognized names.
            for archive in candidates if len(candidates) == 1 else matching:
                if archive not in self._unpacked:
                    return archive
        return None

    def _walk_breadth_first(self, trees: list[Path]) -> Iterator[tuple[Path, list[str]]]:
        """Each directory with its files' names, shallowest first."""
        level = trees
        for _ in range(_MAX_DEPTH + 1):
            next_level = []
            for directory in level:
                # os.walk yields nothing for a directory that may not be read.
                for _, subdirectories, names in os.walk(directory):
                    yield directory, self._filter_names(names)
                    next_level += [directory / name for name in self._filter_names(subdirectories)]
                    break
            level = next_level

    def _filter_names(self, names: list[str]) -> list[str]:
        excluded_names = self.download.excluded_names
        return sorted(
            name
            for name in names
            if not name.startswith((".", "__MACOSX"))
            and not (excluded_names and re.search(excluded_names, name, re.IGNORECASE))
        )


def list_files(directory: Path, pattern: str) -> list[Path]:
    """Matching files in a fixed order, without the `._` metadata files that macOS adds."""
    return sorted(path for path in directory.glob(pattern) if not path.name.startswith("."))


def _format_names(names: Sequence[str]) -> str:
    unlisted_count = len(names) - _MAX_LISTED
    return ", ".join(names[:_MAX_LISTED]) + (
        f" and {unlisted_count} more" if unlisted_count > 0 else ""
    )
