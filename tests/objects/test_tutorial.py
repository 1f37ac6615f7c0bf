from pathlib import Path

import nbformat
from nbclient import NotebookClient

NOTEBOOK = Path(__file__).parents[2] / "examples" / "tutorial.ipynb"


def test_the_tutorial_is_stored_without_outputs():
    assert not any(cell.get("outputs") for cell in nbformat.read(NOTEBOOK, 4).cells)


def test_the_tutorial_ends_in_a_report_and_a_gate(tmp_path):
    notebook = nbformat.read(NOTEBOOK, 4)
    NotebookClient(notebook, timeout=600).execute(cwd=tmp_path)
    assert len(list(tmp_path.glob("reports/*/report.html"))) == 1
    gate_output = [cell for cell in notebook.cells if cell.cell_type == "code"][-1].outputs[0].text
    assert "exit status: 1" in gate_output
    assert "FAIL" in gate_output.upper()
    assert "PASS" in gate_output.upper()
