"""User-supplied text is escaped in every output."""

import csv
import io
import re
import sys
from html.parser import HTMLParser
from pathlib import Path
from xml.etree import ElementTree

import matplotlib.style
import pandas as pd
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from markdown_it import MarkdownIt

from fedmm_audit.cli import main
from fedmm_audit.printable import for_terminal, printable
from fedmm_audit.progress import Display
from fedmm_audit.reporting.csv_tables import read_table, write_table
from fedmm_audit.reporting.escaping import escape_latex, escape_markdown, escape_markdown_line
from fedmm_audit.reporting.figures import canvas

SPECIAL_STRINGS = [
    *"=+-@'\"`,;|&<>[]()*_~#$%^{}\\!:. \t\r\n\x00\x1b\x9b\u202e\u2066\u2028漢é1a",
    *("NA", "nan", "null", "True", "007", "1e5", "1.", "--", "www.a.b", "http://a", "&amp;"),
    *("<b>", "</td>", "<!--", "]]>", "[red]", ":smile:", "{{ 7 }}", r"$\frac{$", r"\input x"),
]
ANY_CHARACTER = st.characters(exclude_categories=["Cs"])
texts = st.lists(st.sampled_from(SPECIAL_STRINGS) | ANY_CHARACTER, min_size=1, max_size=8).map(
    "".join
)
seeded = settings(derandomize=True, database=None, deadline=None, max_examples=100)
ALL_SPECIAL_STRINGS = "".join(SPECIAL_STRINGS)


class ParsedPage(HTMLParser):
    def __init__(self, source):
        super().__init__()
        self.tags, self.text = [], ""
        self.feed(source)

    def handle_starttag(self, tag, attributes):
        self.tags.append((tag, [name for name, _ in attributes]))

    def handle_data(self, text):
        self.text += text


@settings(seeded, max_examples=40)
@given(cells=st.lists(texts, min_size=1, max_size=6))
@example(cells=SPECIAL_STRINGS)
@example(cells=["007", "1e5"])
def test_csv_contains_no_formula_and_round_trips_text(cells, tmp_path_factory):
    path = tmp_path_factory.getbasetemp() / "text.csv"
    write_table(pd.DataFrame({"variant": cells, "=key": cells}), path)
    with path.open(encoding="utf-8", newline="") as file:
        written = [cell for row in csv.reader(file) for cell in row]
    assert not any(cell.lstrip().startswith(tuple("=+-@")) for cell in written)
    assert read_table(path, [], set()).to_dict("list") == {"variant": cells, "=key": cells}


@seeded
@given(texts)
@example(ALL_SPECIAL_STRINGS)
@example("1. a")
@example("    - a")
def test_markdown_renders_as_the_text(text):
    def render_markdown(text):
        source = (
            f"- {escape_markdown_line(text)} z\n\n| a |\n|---|\n| z {escape_markdown(text)} z |"
        )
        return ParsedPage(MarkdownIt().enable(["table", "strikethrough"]).render(source))

    page = render_markdown(text)
    assert page.tags == render_markdown("plain").tags
    assert page.text.split() == f"{printable(text)} z a z {printable(text)} z".split()


@seeded
@given(texts)
@example(ALL_SPECIAL_STRINGS)
def test_latex_holds_only_commands_that_print_a_character(text):
    harmless = (
        r"\\[#$%&_{}]|\{[\[\]*]\}|\\kern0pt |\\texttt\{\\char34\}"
        r"|\\text(backslash|ascii(circum|tilde|grave)|less|greater|bar|quotesingle)\{\}"
        r"|\$(-|\\(infty|geq|leq|varepsilon|delta))\$"
    )
    assert not re.search(
        r"""[\\#$%&_{}^~<>|"'`\[*\n\r]|--|,,""", re.sub(harmless, "x", escape_latex(text))
    )


@seeded
@given(texts, st.sampled_from(["utf-8", "cp1252", "ascii"]))
@example(ALL_SPECIAL_STRINGS, "ascii")
def test_the_terminal_gets_no_control_character(text, encoding):
    shown = for_terminal(text, encoding).encode(encoding).decode(encoding)
    assert not re.search("[\x00-\x09\x0b-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069]", shown)


def test_messages_and_errors_reach_any_terminal_as_text(monkeypatch):
    stream = io.TextIOWrapper(io.BytesIO(), "ascii", write_through=True)
    monkeypatch.setattr(sys, "stderr", stream)
    text = "[red]:smile:\x1b[2J\u202e漢"
    Display(True).say(text)
    assert main([f"from={text}"]) == 2
    assert stream.buffer.getvalue().count(rb"[red]:smile:\x1b[2J\u202e\u6f22") == 2


@pytest.mark.filterwarnings("error")
@settings(seeded, max_examples=8)
@given(st.lists(texts, min_size=3, max_size=3))
@example(["_hidden", r"$\frac{$", "W" * 200 + ALL_SPECIAL_STRINGS])
def test_a_figure_draws_every_label_within_its_edges(labels):
    with matplotlib.style.context(["default", canvas.STYLE]):
        axes = canvas.create_axes(labels[-1])
        for label in labels:
            axes.plot([0, 1], label=canvas.format_legend_label(label))
        figure, _ = canvas.finalize_figure(axes, "")
        figure.draw_without_rendering()
        (legend,) = figure.legends
        assert len(legend.get_texts()) == len(labels)
        assert legend.get_window_extent().x1 <= figure.bbox.x1
        assert canvas.fit_text("漢", 1) != canvas.fit_text("字", 1)


@settings(seeded, max_examples=4, suppress_health_check=["function_scoped_fixture"])
@given(text=texts)
@example(text=ALL_SPECIAL_STRINGS)
def test_documents_keep_their_structure(text, make_run, make_variant, make_report):
    def build_text_report(text):
        run = make_run(make_variant(f"v{text}"), attacks=("adaptive",), seeds=(0,), text=text)
        return make_report(run, {"name": text, "metric": "accuracy", "min": 0.1})

    report, plain = build_text_report(text), build_text_report("plain")
    for view in (
        lambda source: source.files["report.html"].decode(),
        lambda source: source.notebook,
    ):
        page = ParsedPage(view(report))
        assert page.tags == ParsedPage(view(plain)).tags
        assert printable(f"v{text}") in page.text
    case = ElementTree.fromstring(report.files["junit.xml"]).find(".//testcase")
    assert case.get("name") == printable(text)


def test_no_record_reaches_a_file_or_the_log_unless_asked_for(tmp_path, monkeypatch, capfd):
    monkeypatch.chdir(tmp_path)
    records = [
        {"label": "ab"[row % 2], "text": f"zebra{row % 7} common", "client": f"zebra-c{row}"}
        | {"subject": f"zebra-s{row}", "note": "zebra-note"}
        for row in range(40)
    ]
    pd.DataFrame(records).to_csv("manifest.csv", index=False)

    def list_leaking_files(run_directory, *overrides):
        quick = ("train.rounds=1", "model.hidden=8", "seeds=[0]", "workers=1", "variants={}")
        attack = "attacks=[{name: adaptive, steps: 1, prior_steps: 1}]"
        assert (
            main(
                [
                    "scenario=smoke",
                    "data=manifest.csv",
                    f"out={run_directory}",
                    attack,
                    *quick,
                    *overrides,
                ]
            )
            == 0
        )
        files = (path for path in Path(run_directory).rglob("*") if path.is_file())
        assert "zebra" not in "".join(capfd.readouterr())
        return {path.name for path in files if b"zebra" in path.read_bytes()}

    assert list_leaking_files("private") == set()
    assert list_leaking_files("shown", "report.examples=true") == {"examples.json", "report.html"}
