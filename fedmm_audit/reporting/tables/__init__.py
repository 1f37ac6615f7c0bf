"""The report's tables, independent of the output format (HTML, Markdown or LaTeX)."""

from fedmm_audit.reporting.summary import RunSummary
from fedmm_audit.reporting.tables import columns, costs, inference, leaks, speech
from fedmm_audit.reporting.tables.table import Table

_BUILDERS = {
    "verdicts": leaks.build_verdict_tables,
    "limitations": leaks.build_limitation_tables,
    "leak": leaks.build_attack_tables,
    "columns": columns.build_column_tables,
    "matched": leaks.build_matched_accuracy_tables,
    "inference": inference.build_inference_tables,
    "audit": inference.build_audit_tables,
    "errors": speech.build_error_rate_tables,
    "learning": costs.build_learning_tables,
    "robustness": costs.build_robustness_tables,
    "traffic": costs.build_traffic_tables,
    "guarantees": costs.build_guarantee_tables,
    "tuned": costs.build_tuning_tables,
    "results": costs.build_result_tables,
}


def build_tables(summary: RunSummary) -> dict[str, list[Table]]:
    """The tables by kind, omitting those with only one column."""
    return {
        kind: [table for table in build(summary) if len(table.headers) > 1]
        for kind, build in _BUILDERS.items()
    }
