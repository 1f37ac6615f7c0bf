import csv
import json
import shutil
from dataclasses import replace
from math import inf

import pandas as pd
import pytest

from fedmm_audit.errors import InputError, RunError
from fedmm_audit.output_directory import RUN_FILES
from fedmm_audit.reporting import publish as publish_module
from fedmm_audit.reporting import report as report_module
from fedmm_audit.reporting.csv_tables import read_table, write_table
from fedmm_audit.reporting.publish import publish_run, republish_run


def read_files(run_directory):
    return {
        path.relative_to(run_directory): path.read_bytes() for path in run_directory.rglob("*.*")
    }


@pytest.fixture(scope="module")
def run(make_run, make_variant, injection_text):
    unbounded = {"metric": "epsilon", "value": inf, "delta": 1e-5, "observer": "server"}
    return make_run(
        make_variant(injection_text, {"psnr": 9}),
        make_variant("NA", swept={"defense.ratio": 0.9}, costs=[unbounded]),
        make_variant("1", swept={"defense.ratio": inf}),
        text=injection_text,
    )


@pytest.fixture(scope="module")
def published_run(run, tmp_path_factory):
    run_directory = tmp_path_factory.mktemp("published") / "run"
    return run_directory, (report := publish_run(run, run_directory)).table, report.findings


@pytest.fixture
def run_directory(published_run, tmp_path):
    return shutil.copytree(published_run[0], tmp_path / "run")


def test_the_run_directory_has_the_run_files_and_no_staging_directory(published_run):
    run_directory = published_run[0]
    assert {path.name for path in run_directory.iterdir()} == RUN_FILES - {
        "gate.md",
        "junit.xml",
        "columns.csv",
    }
    assert list(run_directory.parent.iterdir()) == [run_directory]
    run_metadata = json.loads((run_directory / "run.json").read_text(), parse_constant=pytest.fail)
    assert run_metadata["variants"][-1]["swept"] == {"defense.ratio": "inf"}


def test_the_table_keeps_text_and_numbers_as_they_were(run, published_run, injection_text):
    run_directory, table, _ = published_run
    assert list(table["variant"].unique()) == ["none", injection_text, "NA", "1"]
    assert set(table["victims"].dropna()) == {"1", "17+"}
    pd.testing.assert_series_equal(
        table["value"], run.results["value"].astype(float), check_exact=True
    )
    with (run_directory / "results.csv").open(newline="", encoding="utf-8") as file:
        rows = list(csv.DictReader(file))
    assert {row["round"] for row in rows} == {"", "1", "20"}
    assert {row["n"] for row in rows} == {"0", "3", "48"}
    assert [row["value"] for row in rows if row["metric"] == "epsilon"] == ["inf"]


@pytest.mark.parametrize(
    "text", ["=A1", "+1", "-1", "@x", "\t=1", " =1", "'", "'=1", "a\rb", "007"]
)
def test_formulas_are_escaped_and_restored(text, tmp_path):
    path = tmp_path / "table.csv"
    write_table(pd.DataFrame({"variant": [text], "shift": [-1.5]}), path)
    with path.open(newline="") as file:
        _, (cell, number) = csv.reader(file)
    assert cell.lstrip()[0] not in "=+-@"
    assert number == "-1.5"
    assert read_table(path, [], {"shift"}).iloc[0].tolist() == [text, -1.5]


def test_injected_text_is_escaped(published_run):
    run_directory, _, findings = published_run
    page, summary = (
        (run_directory / name).read_text("utf-8") for name in ("report.html", "summary.md")
    )
    for document in (page, summary):
        assert "&lt;script&gt;" in document
        assert not any(raw in document for raw in ("<script", "<img src=x", "\x1b"))
    assert r"\| \$\\frac{\$ \[a\](b)" in summary
    assert any("<script>" in finding for finding in findings)
    assert all(finding.isprintable() for finding in findings)


def test_a_redraw_is_identical(published_run, run_directory):
    for name in ("report.html", "summary.md"):
        (run_directory / name).unlink()
    shutil.rmtree(run_directory / "figures")
    shutil.rmtree(run_directory / "tables")
    report = republish_run(run_directory)
    assert read_files(run_directory) == read_files(published_run[0])
    assert report.findings == published_run[2]
    pd.testing.assert_frame_equal(report.table, published_run[1])


def test_without_examples_no_record_is_left(run, run_directory):
    assert b"confidential" in (run_directory / "report.html").read_bytes()
    publish_run(replace(run, examples=[]), run_directory)
    assert not (run_directory / "examples.json").exists()
    assert not any(b"confidential" in content for content in read_files(run_directory).values())
    assert 'id="examples"' not in (run_directory / "report.html").read_text("utf-8")


def test_stale_figures_are_deleted_and_user_files_kept(run, make_run, run_directory):
    figures = run_directory / "figures"
    shutil.copy(figures / "tradeoff-1.png", figures / "tradeoff-9.png")
    shutil.copy(figures / "tradeoff-1.pdf", figures / "tradeoff-9.pdf")
    (figures / "learning-1.png").write_text("mine")
    shutil.copy(run_directory / "tables" / "leak-1.tex", run_directory / "tables" / "paper.tex")
    publish_run(replace(make_run(attacks=()), settings=run.settings), run_directory)
    names = {path.name for path in figures.iterdir()}
    stems = ("tradeoff-9", "learning-1", "scores-1", "label-mix-1")
    assert names == {f"{stem}.{kind}" for stem in stems for kind in ("png", "pdf")}
    tables = {path.name for path in (run_directory / "tables").iterdir()}
    assert tables == {"paper.tex", "learning-1.tex", "traffic-1.tex"}
    assert (figures / "learning-1.png").read_text() == "mine"
    page = (run_directory / "report.html").read_text("utf-8")
    assert not any(f'id="{name}"' in page for name in ("tradeoff", "verdicts", "attacker"))


def test_a_directory_created_during_rendering_is_not_modified(run, tmp_path, monkeypatch):
    def occupy_directory(summary):
        (tmp_path / "run").mkdir()
        (tmp_path / "run" / "notes.txt").write_text("mine")
        return []

    monkeypatch.setattr(report_module, "draw_figures", occupy_directory)
    with pytest.raises(InputError, match=r"notes\.txt"):
        publish_run(run, tmp_path / "run")
    assert [path.name for path in tmp_path.rglob("*")] == ["run", "notes.txt"]


def test_tables_survive_a_rendering_failure(run, published_run, run_directory, monkeypatch):
    with monkeypatch.context() as patch, pytest.raises(RunError, match="tables are saved"):
        patch.setattr(report_module, "draw_figures", lambda summary: 1 / 0)
        publish_run(run, run_directory)
    assert not (run_directory / "report.html").exists()
    republish_run(run_directory)
    assert read_files(run_directory) == read_files(published_run[0])


def test_an_interrupted_move_leaves_no_finished_run(run, run_directory, monkeypatch):
    def raise_interrupt(report_directory, run_directory):
        raise KeyboardInterrupt

    monkeypatch.setattr(report_module, "draw_figures", lambda summary: [])
    monkeypatch.setattr(publish_module, "_replace_rendered_files", raise_interrupt)
    with pytest.raises(KeyboardInterrupt):
        publish_run(run, run_directory)
    with pytest.raises(InputError, match="not a finished run"):
        republish_run(run_directory)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("run.json", lambda text: text.replace(b'"format": 2', b'"format": 3'), "format 3"),
        ("run.json", lambda text: text[:100], "damaged"),
        ("run.json", lambda text: b"[]", "damaged"),
        ("run.json", lambda text: text.replace(b'"control"', b'"other"'), "damaged"),
        ("results.csv", lambda text: b"", "no column variant"),
        ("results.csv", lambda text: text[: text.rindex(b"\n", 0, -1) + 1], "rows instead of"),
        ("results.csv", lambda text: text.replace(b",0.6,", b",high,"), "damaged"),
        ("results.csv", lambda text: text.replace(b",leak,", b",fine,"), "verdict"),
        ("samples.csv", lambda text: text[:-40], "damaged"),
        ("examples.json", lambda text: b"[{}]", "damaged"),
        ("config.yaml", lambda text: b"[", "not valid YAML"),
    ],
)
def test_a_damaged_or_newer_run_is_refused_untouched(run_directory, name, change, message):
    (run_directory / name).write_bytes(change((run_directory / name).read_bytes()))
    before = read_files(run_directory)
    with pytest.raises(InputError, match=message):
        republish_run(run_directory)
    assert read_files(run_directory) == before


def test_a_missing_table_or_directory_is_refused(run_directory):
    (run_directory / "curves.csv").unlink()
    with pytest.raises(InputError, match=r"curves\.csv"):
        republish_run(run_directory)
    with pytest.raises(InputError, match="not a finished run"):
        republish_run(run_directory / "elsewhere")


def test_vector_figures_and_latex_tables_are_exported(published_run):
    run_directory = published_run[0]
    figure = (run_directory / "figures" / "tradeoff-1.pdf").read_bytes()
    assert figure.startswith(b"%PDF")
    assert b"/FontFile2" in figure
    assert b"/Type3" not in figure
    assert b"/Subtype /Image" not in figure
    table = (run_directory / "tables" / "leak-1.tex").read_text("utf-8")
    rows = [line for line in table.splitlines() if line.endswith(r" \\")]
    assert [row.count(" & ") for row in rows] == [6] * 5
    assert r"32.0 \\ {\scriptsize 31.9 to 32.1}" in rows[1]
