"""LaTeX export: each table is a bare `tabular` with booktabs rules."""

from textwrap import wrap

from fedmm_audit.printable import printable
from fedmm_audit.reporting.escaping import escape_latex
from fedmm_audit.reporting.ownership import build_signature
from fedmm_audit.reporting.tables.table import Cell, Table

_HEADER_WIDTH, _CELL_WIDTH = 14, 28
_EXPORTED_KINDS = (
    *("leak", "matched", "inference", "audit"),
    *("learning", "robustness", "traffic", "guarantees", "tuned"),
)


def render_latex_tables(tables: dict[str, list[Table]]) -> dict[str, str]:
    """The LaTeX source of each table, by file name."""
    tables_by_name = {
        f"{kind}-{number}.tex": table
        for kind in _EXPORTED_KINDS
        for number, table in enumerate(tables[kind], 1)
    }
    return {name: _render_table(name, table) for name, table in tables_by_name.items()}


def _render_table(name: str, table: Table) -> str:
    headers = (_stack_lines(_wrap_text(header, _HEADER_WIDTH), "b") for header in table.headers)
    lines = [
        f"% {build_signature(name)} is replaced at each redraw. It needs \\usepackage{{booktabs}}.",
        f"% {printable(table.title)}",
        f"\\begin{{tabular}}{{{'l' * len(table.headers)}}}",
        r"\toprule",
        " & ".join(headers) + r" \\",
        r"\midrule",
        *(" & ".join(map(_render_cell, row)) + r" \\" for row in table.rows),
        r"\bottomrule",
        r"\end{tabular}",
    ]
    return "\n".join(lines) + "\n"


def _render_cell(cell: Cell) -> str:
    notes = (line for note in cell.notes for line in _wrap_text(note, _CELL_WIDTH))
    note_lines = [rf"{{\scriptsize {line}}}" for line in notes]
    return _stack_lines(_wrap_text(cell.text, _CELL_WIDTH) + note_lines, "t")


def _wrap_text(text: str, width: int) -> list[str]:
    return [escape_latex(line) for line in wrap(printable(text), width, break_on_hyphens=False)]


def _stack_lines(lines: list[str], alignment: str) -> str:
    text = r" \\ ".join(lines)
    if len(lines) < 2:
        return text
    return rf"\begin{{tabular}}[{alignment}]{{@{{}}l@{{}}}}{text}\end{{tabular}}"
