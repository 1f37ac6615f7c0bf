"""Writing a run directory through a staging directory. `run.json` is moved last."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fedmm_audit.config.policy import Policy
from fedmm_audit.errors import InputError, RunError
from fedmm_audit.output_directory import RUN_FILES, check_unclaimed
from fedmm_audit.reporting.gate.gating import Gate
from fedmm_audit.reporting.gate.outputs import GATE_FILES
from fedmm_audit.reporting.ownership import is_generated_file
from fedmm_audit.reporting.report import FIGURES_DIRECTORY, TABLES_DIRECTORY, Report, build_report
from fedmm_audit.reporting.run import Run
from fedmm_audit.reporting.storage import (
    MALFORMED_CONTENT_ERRORS,
    METADATA_FILE,
    SETTINGS_FILE,
    build_damaged_run_error,
    read_run,
    write_run,
)
from fedmm_audit.staging import open_staging_directory, remove_stale_directories

_SHARED_DIRECTORIES = (FIGURES_DIRECTORY, TABLES_DIRECTORY)
"""These may also contain users' files."""


def publish_run(run: Run, run_directory: Path, gate: Gate | None = None) -> Report:
    """Write the run and its report."""
    run_directory.parent.mkdir(parents=True, exist_ok=True)
    with _create_staging_directory(run_directory) as staging_directory:
        data_directory, report_directory = staging_directory / "stored", staging_directory / "drawn"
        data_directory.mkdir()
        write_run(run, data_directory)
        try:
            # From the files rather than from memory, so that a redraw gives the same report.
            report = build_report(read_run(data_directory), gate)
            _write_report(report, report_directory)
        except Exception as error:
            _install_run(run, data_directory, None, run_directory, bool(gate))
            raise RunError(
                f"The tables are saved in {run_directory}, but drawing the report failed: {error!r}"
            ) from error
        _install_run(run, data_directory, report_directory, run_directory, bool(gate))
    return _raise_policy_error(report)


def republish_run(run_directory: Path, policy: Policy | None = None) -> Report:
    """Regenerate a finished run's report without modifying its stored files."""
    run = read_run(run_directory)
    if not os.access(run_directory, os.W_OK):
        raise InputError(f"{run_directory} cannot be written to. Redraw a copy of it.")
    variants = [(variant["variant"], variant["swept"]) for variant in run.metadata["variants"]]
    gate = Gate(policy, variants) if policy else None
    try:
        report = build_report(run, gate)
    except MALFORMED_CONTENT_ERRORS as error:
        raise build_damaged_run_error(run_directory, error) from error
    with _create_staging_directory(run_directory) as staging_directory:
        _write_report(report, staging_directory)
        for name in GATE_FILES if gate else ():
            (run_directory / name).unlink(missing_ok=True)
        _replace_rendered_files(staging_directory, run_directory)
    return _raise_policy_error(report)


def _raise_policy_error(report: Report) -> Report:
    if report.policy_error:
        raise report.policy_error
    return report


@contextmanager
def _create_staging_directory(run_directory: Path) -> Iterator[Path]:
    """Stage on the file system of `run_directory`, so that each move is atomic."""
    resolved = run_directory.resolve()
    parent_directory = (
        resolved.parent
        if os.access(resolved.parent, os.W_OK) and not resolved.is_mount()
        else resolved
    )
    remove_stale_directories(parent_directory)
    with open_staging_directory(parent_directory) as staging_directory:
        yield staging_directory


def _write_report(report: Report, staging_directory: Path) -> None:
    for name in _SHARED_DIRECTORIES:
        (staging_directory / name).mkdir(parents=True)
    for name, content in report.files.items():
        (staging_directory / name).write_bytes(content)


def _install_run(
    run: Run,
    data_directory: Path,
    report_directory: Path | None,
    run_directory: Path,
    has_gate: bool,
) -> None:
    check_unclaimed(run_directory, run.settings, has_gate)
    run_directory.mkdir(exist_ok=True)
    for name in (
        METADATA_FILE,
        *sorted(RUN_FILES - {METADATA_FILE, SETTINGS_FILE, *_SHARED_DIRECTORIES}),
    ):
        (run_directory / name).unlink(missing_ok=True)
    # Move the settings first, so that the same command can reuse an interrupted directory.
    for path in sorted(data_directory.iterdir(), key=lambda path: path.name != SETTINGS_FILE):
        if path.name != METADATA_FILE:
            shutil.move(path, run_directory / path.name)
    _replace_rendered_files(report_directory, run_directory)
    shutil.move(data_directory / METADATA_FILE, run_directory / METADATA_FILE)


def _replace_rendered_files(report_directory: Path | None, run_directory: Path) -> None:
    for name in _SHARED_DIRECTORIES:
        for path in filter(is_generated_file, (run_directory / name).glob("*")):
            path.unlink()
    if report_directory is None:
        return
    for name in _SHARED_DIRECTORIES:
        (run_directory / name).mkdir(exist_ok=True)
        for path in (report_directory / name).iterdir():
            # A remaining file of this name is the user's; the HTML embeds the generated figure.
            if not os.path.lexists(target := run_directory / name / path.name):
                shutil.move(path, target)
    for path in filter(Path.is_file, report_directory.iterdir()):
        shutil.move(path, run_directory / path.name)
