"""Tables of each variant's utility and resource use, and of all results."""

from collections.abc import Callable, Iterator
from math import isnan

from fedmm_audit.reporting.formatting import (
    format_bytes,
    format_count,
    format_duration,
    format_epsilon,
    format_epsilon_scope,
    format_metric,
    format_number,
    format_scalar,
)
from fedmm_audit.reporting.summary import Configuration, RunSummary, group_by
from fedmm_audit.reporting.tables.table import (
    Cell,
    Table,
    build_estimate_cell,
    build_name_cell,
    build_table,
    build_utility_cell,
    format_header,
)
from fedmm_audit.scoring.costs import REALISED_RATES, TESTED_METRICS
from fedmm_audit.tasks.error_rates import CHANGES, ERROR_RATES
from fedmm_audit.tasks.utility import REGRESSION_METRICS, UTILITY_METRICS

_RESOURCE_COLUMNS: dict[str, tuple[str, Callable[[float], str]]] = {
    "upload_bytes": ("Upload", format_bytes),
    "download_bytes": ("Download", format_bytes),
    "client_seconds": ("Client time", format_duration),
    "server_seconds": ("Server time", format_duration),
}
_ROBUSTNESS = {*TESTED_METRICS, *REALISED_RATES} - {
    *UTILITY_METRICS,
    *REGRESSION_METRICS,
    *ERROR_RATES,
    *CHANGES,
}
_TOTALS = ("saturated_values", "aborted_rounds")
_RESULT_HEADERS = (
    *("attack", "observer", "round", "victims", "modality", "metric", "value", "ci_low"),
    *("ci_high", "baseline", "n", "unit", "delta", "assumes", "status", "verdict", "limitations"),
)


def build_learning_tables(summary: RunSummary) -> Iterator[Table]:
    rows = [
        {"Variant": build_name_cell(config)}
        | {
            format_header(metric): build_utility_cell(config, metric)
            for metric in (config.metric, *UTILITY_METRICS, *REGRESSION_METRICS)
        }
        | {"Rounds to target": _build_rounds_cell(config)}
        for config in summary.configurations
    ]
    yield build_table("Learning", rows)


def build_robustness_tables(summary: RunSummary) -> Iterator[Table]:
    rows = [
        {
            "Variant": build_name_cell(config),
            format_header(config.metric): build_utility_cell(config, config.metric),
        }
        | {
            f"Without {row.modality}"
            if isinstance(row.modality, str)
            else format_header(row.metric): build_estimate_cell(row)
            for row in config.costs
            if row.metric in _ROBUSTNESS and not isnan(row.value)
        }
        for config in summary.configurations
    ]
    yield build_table("Robustness", [row for row in rows if len(row) > 2])


def build_traffic_tables(summary: RunSummary) -> Iterator[Table]:
    rows = [
        {"Variant": build_name_cell(config)}
        | build_resource_cells(config, *_RESOURCE_COLUMNS)
        | {
            format_header(metric): Cell(format_scalar(row.value))
            for metric in _TOTALS
            if (row := config.get_cost(metric)) and row.value
        }
        for config in summary.configurations
    ]
    yield build_table("Traffic and compute, each round", [row for row in rows if len(row) > 1])


def build_resource_cells(config: Configuration, *metrics: str) -> dict[str, Cell]:
    return {
        title: Cell(format_value(row.value))
        for metric, (title, format_value) in _RESOURCE_COLUMNS.items()
        if metric in metrics and (row := config.get_cost(metric))
    }


def build_guarantee_tables(summary: RunSummary) -> Iterator[Table]:
    rows = [
        {
            "Variant": build_name_cell(config),
            "ε over all rounds": Cell(format_epsilon(row.value)),
            "Holds": Cell(format_epsilon_scope(row.unit, row.delta, row.observer)),
        }
        for config in summary.configurations
        for row in config.epsilons
    ]
    yield build_table("Guarantees", rows)


def build_tuning_tables(summary: RunSummary) -> Iterator[Table]:
    rows = [
        {"Variant": build_name_cell(config)}
        | {key: Cell(f"{value:g}") for key, value in config.tuned.items()}
        for config in summary.configurations
        if config.tuned
    ]
    yield build_table("Values tuned on auxiliary data", rows)


def build_result_tables(summary: RunSummary) -> Iterator[Table]:
    """Every row of `results.csv`, by configuration."""
    results = summary.run.results
    rounds = results["round"].astype(object).mask(results["worst_case"].eq(True), "worst case")
    table = (
        results.assign(round=rounds)[["configuration", *_RESULT_HEADERS]].to_numpy(object).tolist()
    )
    for name, rows in group_by(table, lambda row: row[0]).items():
        cells = [
            {
                key: Cell(value if isinstance(value, str) else format_scalar(value))
                for key, value in zip(_RESULT_HEADERS, row[1:], strict=True)
            }
            for row in rows
        ]
        yield build_table(build_name_cell(summary.get_configuration(name)).text, cells)


def _build_rounds_cell(config: Configuration) -> Cell:
    row = next((row for row in config.costs if row.metric == "rounds_to_target"), None)
    if row is None or isnan(row.target):
        return Cell()
    target = f"{format_metric(config.metric)} {format_number(row.target, config.metric)}"
    if isnan(row.value):
        return Cell(
            "not reached", (target + (f"; {format_count(row.n, 'seed')} did" if row.n else ""),)
        )
    train = config.settings["train"]
    spacing = max(1, train["rounds"] / train["evaluations"])
    return Cell(format_scalar(row.value), (f"{target}; checked every {format_scalar(spacing)}",))
