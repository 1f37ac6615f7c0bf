"""`stored/format-1.zip` is a run of `dlg_vs_pruning` as version 0.1.0 wrote it, without report
files. Never regenerate it: it represents the run directories and baselines that users keep."""

import json
import shutil
from pathlib import Path

import pytest

from fedmm_audit.api import redraw
from fedmm_audit.config.scenario import load_scenario


@pytest.fixture
def stored_directory(tmp_path):
    shutil.unpack_archive(Path(__file__).with_name("stored") / "format-1.zip", tmp_path / "old")
    return tmp_path / "old"


def write_policy(path, *rules, **options):
    path.write_text(json.dumps({"rules": rules} | options))
    return path


def test_format_1_is_redrawn_and_evaluated_without_modifying_its_files(stored_directory, tmp_path):
    before = {path: path.read_bytes() for path in stored_directory.iterdir()}
    rule = {"variant": "pruning", "metric": "psnr", "max_over_baseline": 2}
    result = redraw(stored_directory, write_policy(tmp_path / "policy.yaml", rule))
    assert len(result.table) == len(before[stored_directory / "results.csv"].splitlines()) - 1
    assert "all 4 defended variants still leak" in result.findings[0]
    assert "PSNR 36.6 dB" in result.report.read_text("utf-8")
    assert result.exit_status == 1
    assert {path: path.read_bytes() for path in before} == before


def test_format_1_flags_become_limitations(stored_directory):
    leaks = redraw(stored_directory).table.dropna(subset="victims")
    assert leaks.query("status == 'inconclusive'").limitations.notna().all()
    assert leaks.query("verdict == 'no_leak_found'").limitations.isna().all()
    assert not leaks.worst_case.any()


def test_format_1_settings_still_describe_a_run(stored_directory):
    scenario = load_scenario(stored_directory / "config.yaml")
    assert [variant.label for variant in scenario.variants] == ["none", *["pruning"] * 4]


@pytest.mark.parametrize(("accuracy", "status"), [(0.9, 0), (0.3, 1)])
def test_format_1_is_a_baseline_for_the_current_format(
    stored_directory, make_run, make_report, accuracy, status
):
    run = make_run()
    run.samples.loc[run.samples["metric"] == "accuracy", "value"] = accuracy
    (digest,) = json.loads((stored_directory / "run.json").read_text())["data"]
    run.metadata["data"][digest] = run.metadata["data"].pop("digest")
    run.metadata["variants"][0]["data"] = digest
    rule = {"variant": "none", "metric": "accuracy", "max_regression": 0.02}
    assert make_report(run, rule, baseline=str(stored_directory)).gate_result.exit_status == status


def test_format_2_is_redrawn_and_judged(tmp_path):
    """`stored/format-2.zip` is the same scenario as version 0.3.0 wrote it."""
    shutil.unpack_archive(Path(__file__).with_name("stored") / "format-2.zip", tmp_path / "run")
    policy_path = tmp_path / "policy.yaml"
    policy_path.write_text("rules: [{variant: pruning, metric: psnr, max_over_baseline: 2}]")
    result = redraw(tmp_path / "run", policy_path)
    assert (result.exit_status, "PSNR 36.7 dB" in result.findings[1]) == (1, True)
    assert "too_many_records" in result.report.read_text("utf-8")
