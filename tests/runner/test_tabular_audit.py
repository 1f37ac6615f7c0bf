"""One audit of a table, from a CSV without clients to the report and the gate."""

import json

import numpy as np
import pandas as pd
import pytest

from fedmm_audit import audit
from fedmm_audit.api import redraw

COLUMNS = ["age", "=dose", "<i>city</i>", "weight"]


@pytest.fixture(scope="module")
def result(tmp_path_factory):
    directory, rng, count = tmp_path_factory.mktemp("table"), np.random.default_rng(0), 400
    cells = rng.normal(size=(4, count)).tolist()
    cells[2] = rng.choice(["<script>a", "<script>b", "<script>c"], count)
    table = pd.DataFrame(dict(zip(COLUMNS, cells, strict=True)))
    table.assign(label=table["age"] > 0).to_csv(directory / "table.csv", index=False)
    overrides = {
        "data": str(directory / "table.csv"),
        "data.tabular": "auto",
        "data.partition": {"name": "iid", "clients": 245},
        "train": {"rounds": 1, "evaluations": 1},
        "variants": {"noised": {"defense": {"name": "gaussian", "deviation": 10}}},
        "attacks": [{"name": "adaptive", "steps": 5, "prior_steps": 0}],
        "victims": {"rounds": [1], "bands": {"1": 8, "2-4": 0, "5-16": 0, "17+": 0}},
        "seeds": [0],
        "report.examples": True,
        "workers": 1,
        "cache": directory / "cache",
        "out": directory / "run",
    }
    return audit("ci_regression", overrides)


def test_rows_leak_without_a_defense_and_a_weak_attack_clears_none(result):
    rows = result.table.query("metric in ('cell_accuracy', 'row_match')").groupby("variant")
    undefended, noised = rows.get_group("none"), rows.get_group("noised")
    assert undefended[["value", "verdict"]].to_numpy().tolist() == [[1, "leak"]] * 2
    assert (noised["status"] == "inconclusive").all()
    assert noised["limitations"].str.contains("no_tabular_prior").all()


@pytest.mark.parametrize(("variant", "exit_status"), [("none", 1), ("noised", 3)])
def test_the_gate_bounds_cell_accuracy(result, tmp_path, variant, exit_status):
    (policy := tmp_path / "policy.yaml").write_text(
        f"rules: [{{variant: {variant}, metric: cell_accuracy, max_over_baseline: 0.1}}]"
    )
    assert redraw(result.folder, policy).exit_status == exit_status


def test_a_table_alone_trains_the_mlp(result):
    training = json.loads((result.folder / "run.json").read_text())["variants"][0]["trainings"][0]
    assert training["parameters"] == (7 + 1) * 100 + 101 * 100 + 101 * 2


def test_column_scores_are_stored_and_average_to_cell_accuracy(result):
    columns = pd.read_csv(result.folder / "columns.csv")
    assert columns["column"].tolist()[:4] == ["age", "'=dose", *COLUMNS[2:]]
    expected = result.table.query("metric == 'cell_accuracy'")[["value", "baseline"]]
    means = columns.groupby("variant", sort=False)[["value", "baseline"]].mean()
    np.testing.assert_allclose(means, expected)


def test_the_report_shows_cells_and_headers_as_text(result):
    page = result.report.read_text()
    assert "Leakage by column" in page
    assert "<mark>&lt;script&gt;" in page
    assert "&lt;i&gt;city" in page
    assert not any(text in page for text in ("<script>", "<i>city", "frozen features"))
    assert "<script>" not in (result.folder / "run.json").read_text()
