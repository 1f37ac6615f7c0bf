"""The table of a speech recognizer's error rates."""

from collections.abc import Iterator

from fedmm_audit.reporting.error_changes import NOT_SIGNIFICANT, classify_wer_changes
from fedmm_audit.reporting.summary import RunSummary
from fedmm_audit.reporting.tables.table import (
    Cell,
    Table,
    build_name_cell,
    build_table,
    build_utility_cell,
    format_header,
)
from fedmm_audit.tasks.error_rates import CHANGES, ERROR_RATES


def build_error_rate_tables(summary: RunSummary) -> Iterator[Table]:
    verdicts = classify_wer_changes(summary)
    rows = []
    for config in (config for config in summary.configurations if config.metric in ERROR_RATES):
        rates = {
            format_header(metric): build_utility_cell(config, metric)
            for metric in (*ERROR_RATES, *CHANGES)
        }
        verdict = verdicts.get(config, "")
        label = verdict if verdict in ("", NOT_SIGNIFICANT) else f"really {verdict}"
        rows.append({"Variant": build_name_cell(config)} | rates | {"By WER": Cell(label)})
    yield build_table("Error rates" + ", and paired changes from variant 1" * bool(verdicts), rows)
