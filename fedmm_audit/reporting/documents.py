"""Rendering the templates of `report.html`, `summary.md` and the notebook view."""

from base64 import b64encode
from collections.abc import Callable
from functools import cache
from pathlib import Path
from typing import Any

from jinja2 import Environment, FileSystemLoader, StrictUndefined
from markupsafe import Markup

from fedmm_audit.printable import printable
from fedmm_audit.reporting.decision import build_decision_page
from fedmm_audit.reporting.escaping import escape_markdown, escape_markdown_line
from fedmm_audit.reporting.figures import RenderedFigure
from fedmm_audit.reporting.formatting import format_count, format_list, format_round_band
from fedmm_audit.reporting.gallery import build_galleries
from fedmm_audit.reporting.gate.selection import VariantSelection
from fedmm_audit.reporting.summary import RunSummary, group_by
from fedmm_audit.reporting.tables.table import Table
from fedmm_audit.reporting.threat import describe_threat_model

TemplateContext = dict[str, Any]
_COST_TABLE_KINDS = ("errors", "learning", "robustness", "traffic", "guarantees", "tuned")


def build_template_context(
    summary: RunSummary,
    findings: list[str],
    selection: VariantSelection,
    tables: dict[str, list[Table]],
    figures: list[RenderedFigure],
) -> TemplateContext:
    run_metadata = summary.run.metadata
    return {
        "run_metadata": run_metadata,
        "scope": _describe_scope(summary),
        "decision": build_decision_page(summary, selection),
        "findings": findings,
        "headline": format_round_band(*summary.headline) if summary.headline else "",
        "tables": tables,
        "costs": [table for kind in _COST_TABLE_KINDS for table in tables[kind]],
        "figures": group_by(figures, lambda figure: figure.section),
        "galleries": build_galleries(summary),
        "shows_words": any(example["kind"] in ("words", "row") for example in summary.run.examples),
        "threat_model": describe_threat_model(summary),
        "datasets": list(dict.fromkeys(map(_describe_data, run_metadata["data"].values()))),
    }


def render_template(template: str, context: TemplateContext) -> str:
    return _get_environment(template.endswith(".html")).get_template(template).render(context)


@cache
def _get_environment(is_html: bool) -> Environment:
    escape_text: Callable[[str], str] = printable if is_html else escape_markdown
    environment = Environment(
        loader=FileSystemLoader(Path(__file__).with_name("templates")),
        autoescape=is_html,
        # Markup is what a macro or a filter has escaped already. Jinja then escapes HTML.
        finalize=lambda value: value if isinstance(value, Markup) else escape_text(str(value)),
        undefined=StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
        keep_trailing_newline=True,
    )
    environment.filters["base64"] = lambda data: b64encode(data).decode()
    environment.filters["line"] = lambda text: Markup(escape_markdown_line(text))
    return environment


def _describe_scope(summary: RunSummary) -> str:
    configurations, run_metadata = summary.configurations, summary.run.metadata
    # A manifest's directory may identify a person or project, so show only the file name.
    data = format_list(
        (Path(config.settings["data"]["name"]).name for config in configurations), max_items=3
    )
    rounds = format_list(config.settings["train"]["rounds"] for config in configurations)
    parts = (
        f"Data: {data}",
        format_count(len(configurations), "variant"),
        "captured updates" if configurations[0].settings.get("captured") else f"{rounds} rounds",
        format_count(len(run_metadata["seeds"]), "seed"),
        run_metadata["finished"][:10],
    )
    return " · ".join(parts)


def _describe_data(data: dict) -> str:
    records = format_list(f"{count:,} {split}" for split, count in data["records"].items())
    sizes = data["client_records"]
    return (
        f"{data['credit'].removesuffix('.') or 'Your own data'}. Modalities: "
        f"{format_list(m['name'] for m in data['modalities'])}. Records: {records}. "
        f"{format_count(data['clients'], 'client')}, with {sizes['least']:,} to {sizes['most']:,} "
        "records each."
    )
