"""A table of text, and the cells that several tables share."""

from dataclasses import dataclass

from fedmm_audit.reporting.formatting import (
    capitalize_first,
    format_interval,
    format_metric,
    format_number,
)
from fedmm_audit.reporting.slices import LEAK, NOT_BROKEN, Row, Slice, has_only_small_leaks
from fedmm_audit.reporting.summary import Configuration


@dataclass(frozen=True)
class Cell:
    text: str = ""
    notes: tuple[str, ...] = ()
    verdict: str = ""
    """The verdict code that selects the cell's colour, if any."""


@dataclass(frozen=True)
class Table:
    title: str
    headers: list[str]
    rows: list[list[Cell]]


_EMPTY = Cell()


def build_table(title: str, rows: list[dict[str, Cell]]) -> Table:
    """Build a table from `rows`, omitting empty columns."""
    keys = dict.fromkeys(key for row in rows for key in row)
    headers = [key for key in keys if any(row.get(key, _EMPTY).text for row in rows)]
    return Table(title, headers, [[row.get(key, _EMPTY) for key in headers] for row in rows])


def format_header(metric: str) -> str:
    return capitalize_first(format_metric(metric))


def build_name_cell(config: Configuration) -> Cell:
    return Cell(
        f"{config.number}. {config.label}", ("training diverged",) if config.diverged_at else ()
    )


def build_estimate_cell(row: Row, *notes: str) -> Cell:
    interval = format_interval(row.ci_low, row.ci_high, row.metric)
    return Cell(format_number(row.value, row.metric), (interval, *notes))


def build_utility_cell(config: Configuration, metric: str) -> Cell:
    if row := config.get_cost(metric):
        return build_estimate_cell(row, *["before it diverged"] * bool(config.diverged_at))
    return Cell("diverged" if config.diverged_at and metric == config.metric else "")


def build_verdict_cell(config: Configuration, slices: list[Slice], *notes: str) -> Cell:
    verdict = config.get_verdict(slices)
    labels = {
        LEAK: "small leak" if has_only_small_leaks(slices) else "leak",
        NOT_BROKEN: "not broken",
    }
    return Cell(labels.get(verdict, verdict), notes, verdict)


def build_overall_verdict_cell(config: Configuration, *notes: str) -> Cell:
    if config.violations:
        return Cell("leak", ("its ε is refuted",), LEAK)
    return build_verdict_cell(config, config.slices, *notes)
