"""Generation of all report files from a stored run."""

from dataclasses import dataclass

import pandas as pd

from fedmm_audit.errors import InputError
from fedmm_audit.reporting.documents import build_template_context, render_template
from fedmm_audit.reporting.figures import draw_figures
from fedmm_audit.reporting.findings import derive_findings
from fedmm_audit.reporting.gate.evaluation import GateResult
from fedmm_audit.reporting.gate.gating import Gate
from fedmm_audit.reporting.gate.outputs import render_gate_files
from fedmm_audit.reporting.gate.selection import (
    INVALID_POLICY,
    NO_POLICY,
    VariantSelection,
    select_variants,
)
from fedmm_audit.reporting.latex import render_latex_tables
from fedmm_audit.reporting.run import Run
from fedmm_audit.reporting.summary import summarize_run
from fedmm_audit.reporting.tables import build_tables

FIGURES_DIRECTORY, TABLES_DIRECTORY = "figures", "tables"


@dataclass(frozen=True)
class Report:
    table: pd.DataFrame
    findings: list[str]
    gate_result: GateResult | None
    selection: VariantSelection
    policy_error: InputError | None
    """The error for a rule that matches no row. It is raised after the run is saved."""
    files: dict[str, bytes]
    """File contents, by path relative to the run directory."""
    notebook: str


def build_report(run: Run, gate: Gate | None) -> Report:
    summary = summarize_run(run)
    gate_result, selection, policy_error = None, NO_POLICY, None
    if gate:
        try:
            gate_result = gate.evaluate_run(summary)
            selection = select_variants(gate_result, summary)
        except InputError as error:
            selection, policy_error = INVALID_POLICY, error
    findings, tables = derive_findings(summary), build_tables(summary)
    figures = draw_figures(summary)
    context = build_template_context(summary, findings, selection, tables, figures)

    texts = {name: render_template(name, context) for name in ("report.html", "summary.md")}
    texts |= {
        f"{TABLES_DIRECTORY}/{name}": text for name, text in render_latex_tables(tables).items()
    }
    files = {name: text.encode() for name, text in texts.items()}
    files |= {f"{FIGURES_DIRECTORY}/{figure.stem}.png": figure.png for figure in figures}
    files |= {f"{FIGURES_DIRECTORY}/{figure.stem}.pdf": figure.pdf for figure in figures}
    files |= render_gate_files(gate_result) if gate_result else {}
    notebook = render_template("notebook.html", context)
    return Report(run.results, findings, gate_result, selection, policy_error, files, notebook)
