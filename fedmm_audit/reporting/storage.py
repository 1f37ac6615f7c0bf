"""Writing a run's stored files, and reading them back."""

import csv
import json
from math import isfinite
from pathlib import Path
from typing import Any

from fedmm_audit.config.presets import read_yaml, to_yaml
from fedmm_audit.errors import InputError
from fedmm_audit.reporting.csv_tables import read_table, write_table
from fedmm_audit.reporting.migration import FORMAT_2_COLUMNS, migrate_format_1
from fedmm_audit.reporting.run import (
    CURVE_COLUMNS,
    FORMAT,
    PER_COLUMN_COLUMNS,
    RESULT_COLUMNS,
    SAMPLE_COLUMNS,
    Run,
)

SETTINGS_FILE, METADATA_FILE, EXAMPLES_FILE = "config.yaml", "run.json", "examples.json"
MALFORMED_CONTENT_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    RecursionError,
    csv.Error,
)
"""The exceptions that malformed file content raises."""

_TABLES = {"results": RESULT_COLUMNS, "samples": SAMPLE_COLUMNS, "curves": CURVE_COLUMNS}
_OPTIONAL_TABLES = {"columns": PER_COLUMN_COLUMNS}
_REQUIRED_METADATA = ("title", "finished", "versions", "seeds", "data", "variants")


def write_run(run: Run, run_directory: Path) -> None:
    (run_directory / SETTINGS_FILE).write_bytes(to_yaml(run.settings).encode())
    names = [*_TABLES, *(name for name in _OPTIONAL_TABLES if len(getattr(run, name)))]
    for name in names:
        write_table(getattr(run, name), run_directory / f"{name}.csv")
    if run.examples:
        _write_json(run.examples, run_directory / EXAMPLES_FILE, indent=None)
    # Row counts detect a table that was truncated at a line boundary.
    rows = {name: len(getattr(run, name)) for name in names}
    _write_json(run.metadata | {"rows": rows}, run_directory / METADATA_FILE, indent=1)


def read_run(run_directory: Path) -> Run:
    if not (run_directory / METADATA_FILE).is_file():
        raise InputError(f"{run_directory} is not a finished run: it holds no {METADATA_FILE}.")
    try:
        return _parse_run(run_directory)
    except InputError:
        raise
    except (OSError, *MALFORMED_CONTENT_ERRORS) as error:
        raise build_damaged_run_error(run_directory, error) from error


def build_damaged_run_error(run_directory: Path, error: Exception) -> InputError:
    cause = f"{error} is missing or not known" if isinstance(error, KeyError) else str(error)
    return InputError(f"The run in {run_directory} is damaged: {cause}. Run its scenario again.")


def _parse_run(run_directory: Path) -> Run:
    run_metadata = _read_json(run_directory / METADATA_FILE)
    if run_metadata["format"] > FORMAT:
        raise InputError(
            f"The run in {run_directory} has format {run_metadata['format']}, and this version "
            f"reads up to {FORMAT}. Install a newer fedmm-audit."
        )
    if missing := [key for key in _REQUIRED_METADATA if not run_metadata.get(key)]:
        raise ValueError(f"{METADATA_FILE} has no {missing[0]}")
    swept = [item for variant in run_metadata["variants"] for item in variant["swept"].items()]
    textual = {key for key, value in swept if type(value) not in (int, float)}
    numeric = {key for key, _ in swept} - textual
    added = FORMAT_2_COLUMNS if run_metadata["format"] == 1 else set()
    tables = {
        name: read_table(
            run_directory / f"{name}.csv",
            ["variant", *(c for c in columns if c not in added)],
            numeric,
        )
        for name, columns in (_TABLES | _OPTIONAL_TABLES).items()
        if name in _TABLES or name in run_metadata.get("rows", {})
    }
    for name, count in run_metadata.get("rows", {}).items():
        if len(tables[name]) != count:
            raise ValueError(f"{name}.csv has {len(tables[name])} rows instead of {count}")
    examples = (
        _read_json(run_directory / EXAMPLES_FILE)
        if (run_directory / EXAMPLES_FILE).exists()
        else []
    )
    run = Run(read_yaml(run_directory / SETTINGS_FILE), run_metadata, examples=examples, **tables)
    return migrate_format_1(run) if run_metadata["format"] == 1 else run


def _read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise ValueError(f"{path.name} is not JSON ({error})") from None


def _write_json(content: Any, path: Path, indent: int | None) -> None:
    path.write_bytes(
        json.dumps(_encode_non_finite(content), indent=indent, allow_nan=False).encode() + b"\n"
    )


def _encode_non_finite(value: Any) -> Any:
    """JSON has no infinity or NaN, so encode them as strings that `float` parses."""
    if isinstance(value, dict):
        return {key: _encode_non_finite(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_encode_non_finite(item) for item in value]
    return str(value) if isinstance(value, float) and not isfinite(value) else value
