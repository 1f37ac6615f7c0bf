"""Validation of the output directory before a run starts, so that no user file is overwritten."""

import os
from collections.abc import Iterator
from contextlib import suppress
from datetime import datetime
from itertools import count
from pathlib import Path
from typing import Any

from fedmm_audit.config.presets import parse_yaml, read_yaml, to_yaml
from fedmm_audit.errors import InputError
from fedmm_audit.staging import STAGING_PREFIX

RUN_FILES = frozenset(
    {
        "config.yaml",
        "curves.csv",
        "columns.csv",
        "examples.json",
        "figures",
        "gate.md",
        "junit.xml",
        "report.html",
        "results.csv",
        "run.json",
        "samples.csv",
        "summary.md",
        "tables",
    }
)


def choose_output_directory(
    out: Path | None, name: str, settings: dict[str, Any], gated: bool = False
) -> Path:
    """Return a path that is new, empty, or holds a run of `settings`, without creating it."""
    if out is None:
        stem = Path("reports", f"{name}-{datetime.now():%Y%m%d-%H%M%S}")
        out = next(path for path in _generate_numbered_paths(stem) if not path.exists())
    directory = out.expanduser().absolute()
    nearest = next(path for path in (directory, *directory.parents) if os.path.lexists(path))
    if not nearest.is_dir() or not os.access(nearest, os.W_OK):
        raise InputError(f"out={out}: {nearest} is not a folder that can be written to.")
    check_unclaimed(directory, settings, gated)
    return directory


def create_default_directory(chosen: Path) -> Path:
    """Create `chosen`, with a numeric suffix if a concurrent run has taken its name."""
    for directory in _generate_numbered_paths(chosen):
        with suppress(FileExistsError):
            directory.mkdir(parents=True)
            break
    return directory


def check_unclaimed(directory: Path, settings: dict[str, Any], gated: bool = False) -> None:
    names = {path.name for path in directory.glob("*") if not path.name.startswith(STAGING_PREFIX)}
    if not names:
        return
    if foreign := sorted(names - RUN_FILES if "config.yaml" in names else names):
        raise InputError(
            f"out={directory} holds other files, such as {foreign[0]}. Name a new folder."
        )
    stored = read_yaml(directory / "config.yaml")
    requested = parse_yaml(to_yaml(settings), "The settings")
    if gated and isinstance(stored.get("seeds"), list):
        # A gate adds seeds to decide a rule. An ungated run may only be extended.
        shared = min(len(stored["seeds"]), len(requested["seeds"]))
        requested["seeds"] = requested["seeds"][:shared]
        stored["seeds"] = stored["seeds"][: shared if "junit.xml" in names else None]
    if stored != requested:
        raise InputError(f"out={directory} holds a run of other settings. Name a new folder.")


def _generate_numbered_paths(stem: Path) -> Iterator[Path]:
    return (stem if n == 1 else stem.with_name(f"{stem.name}-{n}") for n in count(1))
