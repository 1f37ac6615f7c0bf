"""The report's first page. It contains no record and fits on one printed page."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import accumulate
from math import ceil

from fedmm_audit.data.records import LABELS
from fedmm_audit.reporting.comparisons import is_significantly_better
from fedmm_audit.reporting.findings.caveats import (
    describe_coverage_limits,
    describe_divergence,
    describe_omissions,
)
from fedmm_audit.reporting.findings.leaks import summarize_verdicts
from fedmm_audit.reporting.findings.phrases import describe_leaks, format_leak_subject
from fedmm_audit.reporting.formatting import (
    METRIC_DESCRIPTIONS,
    format_count,
    format_epsilon,
    format_list,
    format_metric,
    format_modality,
    format_number,
    format_round_band,
    format_score,
    truncate_middle,
)
from fedmm_audit.reporting.gate.evaluation import INCONCLUSIVE
from fedmm_audit.reporting.gate.selection import FAILS, MEETS, VariantSelection
from fedmm_audit.reporting.slices import LEAK, NOT_BROKEN, UNDECIDED, UNTESTED
from fedmm_audit.reporting.summary import Configuration, RunSummary, format_names
from fedmm_audit.reporting.tables.costs import build_resource_cells
from fedmm_audit.reporting.tables.table import (
    Cell,
    Table,
    build_name_cell,
    build_overall_verdict_cell,
    build_table,
    build_utility_cell,
    format_header,
)
from fedmm_audit.reporting.threat import summarize_threat_model

_PAGE_LINES = 52
"""Lines of small text per page, excluding headings."""
_LINE_LENGTH, _TITLE_LINE_LENGTH, _WARNING_LINES = 115, 18, 3
_COLUMN_LENGTHS = {"Variant": 18, "What leaks": 26}
"""Minimum column widths in characters. No other column wraps."""
_MAX_NAME_LENGTH, _MAX_TITLE_LENGTH = 72, 90
_COLOURS = {MEETS: NOT_BROKEN, FAILS: LEAK, INCONCLUSIVE: UNDECIDED}


@dataclass(frozen=True)
class DecisionPage:
    title: str
    threat: str
    leaked: str
    costs: Table
    omitted_note: str
    """Describes the rows omitted from `costs`."""
    selection: list[str]
    untested: str
    metric_descriptions: str
    shows_private_records: bool
    """Whether later pages show private records."""


def build_decision_page(summary: RunSummary, selection: VariantSelection) -> DecisionPage:
    truncated = replace(
        summary,
        configurations=[
            replace(config, label=truncate_middle(config.label, _MAX_NAME_LENGTH))
            for config in summary.configurations
        ],
    )
    metrics = {leak.metric for config in truncated.configurations for leak in config.slices}
    texts = {
        "threat": summarize_threat_model(truncated),
        "leaked": " ".join(_describe_leakage(truncated)),
        "untested": " ".join(
            (*describe_coverage_limits(truncated), *describe_omissions(truncated))
        ),
        "metric_descriptions": " ".join(
            text for metric, text in METRIC_DESCRIPTIONS.items() if metric in metrics
        ),
    }
    text_line_count = sum(
        ceil(len(text) / _LINE_LENGTH) for text in (*texts.values(), *selection.sentences)
    )
    title = truncate_middle(summary.run.metadata["title"], _MAX_TITLE_LENGTH)
    shows_private_records = bool(summary.run.examples) and not all(
        c.data["public"] for c in truncated.configurations
    )
    text_line_count += (
        ceil(len(title) / _TITLE_LINE_LENGTH) + _WARNING_LINES * shows_private_records
    )
    rows = {
        config: _build_row(truncated, config, selection)
        for config in _sort_by_priority(truncated, selection)
    }
    heights = accumulate(map(_count_lines, rows.values()))
    shown = [
        config
        for config, height in zip(rows, heights, strict=True)
        if text_line_count + height < _PAGE_LINES
    ]
    # Always keep the first row.
    shown = sorted(shown or list(rows)[:1], key=lambda config: config.number)
    return DecisionPage(
        title=title,
        costs=build_table("", [rows[config] for config in shown]),
        omitted_note=_describe_omitted_rows([config for config in rows if config not in shown]),
        selection=selection.sentences,
        shows_private_records=shows_private_records,
        **texts,
    )


def _describe_leakage(summary: RunSummary) -> Iterator[str]:
    configurations = summary.configurations
    if refuted := [config for config in configurations if config.violations]:
        yield f"The claimed ε is not true for {format_names(refuted, max_items=1)}."
    if not summary.attacked:
        yield "Unknown, since no attack was run on the data."
    else:
        yield from summarize_verdicts(summary)
        undefended = [config for config in configurations if not config.defended and config.slices]
        if leaking := next((config for config in undefended if config.verdict == LEAK), None):
            location = f" ({format_round_band(*summary.headline)})" if summary.headline else ""
            leaks = describe_leaks(summary, leaking, max_items=4)
            yield f"Without a defense{location}, the attacks recover {leaks}."
        elif any(config.verdict != UNTESTED for config in undefended):
            yield "No leak showed even without a defense, so a failed attack proves nothing here."
    audited = [
        config for config in configurations if config.epsilons and any(r.n for r in config.audits)
    ]
    if unrefuted := [config for config in audited if not config.violations]:
        yield f"Canaries did not refute the ε of {format_names(unrefuted, max_items=1)}."
    yield from describe_divergence(summary, max_items=1)


def _sort_by_priority(summary: RunSummary, selection: VariantSelection) -> list[Configuration]:
    cheapest = {config.name for config in selection.cheapest}
    controls = {config.control for config in summary.configurations if config.defended}
    return sorted(
        summary.configurations,
        key=lambda config: (
            config.name not in cheapest,
            config.number > 1,
            config.name in controls,
        ),
    )


def _build_row(
    summary: RunSummary, config: Configuration, selection: VariantSelection
) -> dict[str, Cell]:
    status = selection.statuses.get(config.name, "")
    cheapest = ("recommended",) * any(config.name == other.name for other in selection.cheapest)
    backdoor = config.get_cost("backdoor_success")
    return {
        "Variant": build_name_cell(config),
        "Verdict": build_overall_verdict_cell(config)
        if summary.attacked or config.violations
        else Cell(),
        "What leaks": _build_leak_cell(summary, config),
        format_header(config.metric): replace(
            cell := build_utility_cell(config, config.metric), notes=cell.notes[:1]
        ),
        "Change": _build_change_cell(config, summary.get_configuration(config.control)),
        "Backdoor": Cell(f"{backdoor.value:.1%}" if backdoor else ""),
        **build_resource_cells(config, "upload_bytes", "client_seconds"),
        "ε": _build_epsilon_cell(config),
        "Policy": Cell(status, cheapest, _COLOURS.get(status, UNTESTED) if status else ""),
    }


def _build_leak_cell(summary: RunSummary, config: Configuration) -> Cell:
    leaks = [
        truncate_middle(format_leak_subject(config, leak), 32)
        + f" ({format_metric(leak.metric)} {format_score(leak.strongest.value, leak.metric)})"
        * (leak.modality != LABELS)
        for leak in summary.select_main_leaks(config)
    ]
    unknown = [
        truncate_middle(format_modality(modality), 32)
        for modality, slices in config.group_by_modality().items()
        if config.get_verdict(slices) not in (LEAK, NOT_BROKEN)
    ]
    notes = (f"not settled: {format_list(unknown, max_items=3)}",) * bool(unknown)
    empty_text = "none shown" if any(leak.rows for leak in config.slices) else ""
    return Cell(format_list(leaks, max_items=3) or empty_text, notes)


def _build_change_cell(config: Configuration, control: Configuration) -> Cell:
    config_row, control_row = config.utility, control.utility
    if (
        not (config.defended and config_row and control_row)
        or config.diverged_at
        or control.diverged_at
    ):
        return Cell()
    note = (
        "useless"
        if config.is_useless
        else "clear loss" * is_significantly_better(control_row, config_row)
    )
    return Cell(
        format_number(config_row.value - control_row.value, config.metric, "+"),
        (note,) * bool(note),
    )


def _build_epsilon_cell(config: Configuration) -> Cell:
    """The ε against the run's observer, or else the largest ε."""
    rows = [row for row in config.epsilons if row.observer == config.settings["observer"]]
    row = max(rows or config.epsilons, key=lambda row: row.value, default=None)
    if row is None:
        return Cell()
    return Cell(
        f"{format_epsilon(row.value)} per {row.unit}", (f"δ {row.delta:g}, {row.observer}",)
    )


def _count_lines(row: dict[str, Cell]) -> int:
    lines = (
        sum(ceil(len(text) / length) for text in (row[key].text, *row[key].notes))
        for key, length in _COLUMN_LENGTHS.items()
    )
    return max(2, *lines)


def _describe_omitted_rows(configurations: list[Configuration]) -> str:
    if not configurations:
        return ""
    leaking = sum(config.verdict == LEAK for config in configurations)
    text = f"The tables below have {format_count(len(configurations), 'more variant')}"
    return text + f", with a leak in {leaking}" * bool(leaking) + "."
