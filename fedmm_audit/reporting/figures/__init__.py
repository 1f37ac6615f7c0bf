"""The report's figures, as PNG and PDF files that do not depend on the caller's settings."""

import gc
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from io import BytesIO

import matplotlib.style
from matplotlib.backends.backend_agg import FigureCanvasAgg
from matplotlib.backends.backend_pdf import FigureCanvasPdf
from matplotlib.figure import Figure

from fedmm_audit.reporting.figures.canvas import STYLE
from fedmm_audit.reporting.figures.label_mix import plot_label_distributions
from fedmm_audit.reporting.figures.leaks import plot_leaks_by_client_size, plot_roc_curves
from fedmm_audit.reporting.figures.tradeoff import plot_tradeoffs
from fedmm_audit.reporting.figures.utility import (
    plot_degradation_curves,
    plot_learning_curves,
    plot_ranked_scores,
)
from fedmm_audit.reporting.ownership import build_signature
from fedmm_audit.reporting.summary import RunSummary

_SECTIONS = {
    "tradeoff": plot_tradeoffs,
    "degradation": plot_degradation_curves,
    "sizes": plot_leaks_by_client_size,
    "roc": plot_roc_curves,
    "scores": plot_ranked_scores,
    "learning": plot_learning_curves,
    "label-mix": plot_label_distributions,
}


@dataclass(frozen=True)
class RenderedFigure:
    section: str
    stem: str
    description: str
    png: bytes
    pdf: bytes


def draw_figures(summary: RunSummary) -> list[RenderedFigure]:
    with matplotlib.style.context(["default", STYLE]), _disable_gc():
        return [
            _render_figure(section, f"{section}-{number}", *described_figure)
            for section, draw in _SECTIONS.items()
            for number, described_figure in enumerate(draw(summary), 1)
        ]


@contextmanager
def _disable_gc() -> Iterator[None]:
    """Plotting allocates many objects, and each collection also traverses all of torch's."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _render_figure(section: str, stem: str, figure: Figure, description: str) -> RenderedFigure:
    png, pdf = BytesIO(), BytesIO()
    FigureCanvasAgg(figure).print_png(png, metadata={"Software": build_signature(f"{stem}.png")})
    # Omit the date to keep the output deterministic.
    metadata = {"Creator": build_signature(f"{stem}.pdf"), "CreationDate": None}
    FigureCanvasPdf(figure).print_pdf(pdf, metadata=metadata)
    return RenderedFigure(section, stem, description, png.getvalue(), pdf.getvalue())
