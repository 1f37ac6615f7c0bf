"""The tables of membership, attributes and the audit of epsilon."""

from collections.abc import Iterator

from fedmm_audit.reporting.findings.epsilon import format_check_name
from fedmm_audit.reporting.formatting import (
    capitalize_first,
    format_interval,
    format_modality,
    format_number,
    format_scalar,
)
from fedmm_audit.reporting.slices import LEAK, UNTESTED, VIOLATED, Row, Slice
from fedmm_audit.reporting.summary import RunSummary
from fedmm_audit.reporting.tables.table import (
    Cell,
    Table,
    build_name_cell,
    build_table,
    format_header,
)
from fedmm_audit.scoring.ranking import FALSE_RATES

_OBSERVATIONS = {"model": "the released model", "aggregate": "aggregates"}


def build_inference_tables(summary: RunSummary) -> Iterator[Table]:
    tables: dict[str, dict[tuple, dict[str, Cell]]] = {}
    for config in summary.configurations:
        for leak in (leak for leak in config.slices if leak.is_inference):
            for row in leak.rows:
                observation = _OBSERVATIONS.get(
                    row.observer, "aggregates" if config.is_aggregated else "each update"
                )
                start = {
                    "Variant": build_name_cell(config),
                    "Attack": Cell(row.attack, (f"sees {observation}",)),
                }
                cells = tables.setdefault(leak.modality, {}).setdefault((config, row.attack), start)
                cells[format_header(leak.metric)] = _build_score_cell(leak, row)
    for modality, rows in tables.items():
        yield build_table(capitalize_first(format_modality(modality)), list(rows.values()))


def _build_score_cell(leak: Slice, row: Row) -> Cell:
    notes = [format_interval(row.ci_low, row.ci_high, leak.metric)]
    if leak.is_attribute or leak.metric == "label_overlap":
        baseline_label = "labels alone" if leak.is_attribute else "baseline"
        notes.append(f"{baseline_label} {format_number(row.baseline, leak.metric)}")
    notes += ["inconclusive"] * (row.status != "ok" and leak.metric in FALSE_RATES)
    return Cell(format_number(row.value, leak.metric), tuple(notes), LEAK * (row.verdict == LEAK))


def build_audit_tables(summary: RunSummary) -> Iterator[Table]:
    rows = [
        {
            "Variant": build_name_cell(config),
            "Check": Cell(format_check_name(row), (f"per {row.unit}, observer {row.observer}",)),
            "Measured": Cell(format_scalar(row.value), (f"n = {row.n:,.0f}",)),
            "The claim allows": Cell(format_scalar(row.baseline)),
            "Verdict": Cell(
                "no claim" if row.verdict == UNTESTED else row.verdict,
                (),
                LEAK * (row.verdict == VIOLATED),
            ),
        }
        for config in summary.configurations
        for row in config.audits
        if row.n
    ]
    yield build_table("Is the claimed ε true?", rows)
