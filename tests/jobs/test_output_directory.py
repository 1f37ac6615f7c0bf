"""Faults while the output directory is written."""

from errno import ENOSPC
from pathlib import Path

import pytest

from fedmm_audit import InputError
from fedmm_audit.output_directory import choose_output_directory, create_default_directory
from fedmm_audit.reporting import publish as publishing
from fedmm_audit.reporting.storage import read_run
from fedmm_audit.staging import STAGING_PREFIX

EXAMPLE = Path(__file__).parents[2] / "reports" / "example"


@pytest.mark.parametrize("mounted", [False, True])
def test_a_full_disk_leaves_no_run_and_no_staging_directory_not_even_an_earlier_one(
    tmp_path, monkeypatch, mounted
):
    def raise_disk_full(run, directory):
        (directory / "results.csv").write_text("variant,att")
        raise OSError(ENOSPC, "No space left on device")

    run, directory = read_run(EXAMPLE), tmp_path / "run"
    directory.mkdir()
    killed = (directory if mounted else tmp_path) / f"{STAGING_PREFIX}killed"
    killed.mkdir()
    (killed / "results.csv").touch()
    monkeypatch.setattr(Path, "is_mount", lambda _: mounted)
    monkeypatch.setattr(publishing, "write_run", raise_disk_full)
    with pytest.raises(OSError, match="No space"):
        publishing.publish_run(run, choose_output_directory(directory, "", run.settings))
    assert list(tmp_path.rglob("*")) == [directory]
    with pytest.raises(InputError, match="not a finished run"):
        read_run(directory)


def test_runs_that_chose_one_default_directory_get_distinct_ones(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    chosen = choose_output_directory(None, "smoke", {})
    assert [create_default_directory(chosen).name for _ in range(2)] == [
        chosen.name,
        f"{chosen.name}-2",
    ]
