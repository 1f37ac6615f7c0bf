"""MOCA's pseudo-labels for unlabelled clips. Each depends only on the teacher and that clip."""

from dataclasses import dataclass, replace

import numpy as np
import torch
from scipy.special import softmax
from torch import Tensor

from fedmm_audit.config.speech import MocaSettings
from fedmm_audit.data.records import Records
from fedmm_audit.data.transcripts import WeightedTranscript, is_transcribed, pack, replace_rows
from fedmm_audit.target.audit_target import AuditTarget
from fedmm_audit.tasks.beam_search import Hypothesis
from fedmm_audit.tasks.ctc import CtcTask

_MIN_PROBABILITY = 1e-30


@dataclass(frozen=True)
class PseudoLabels:
    records: Records
    difficulty: np.ndarray | None = None
    """Per record. Clients train in ascending order of it, or in random order if it is None."""


def search_hypotheses(
    model: AuditTarget, weights: Tensor, records: Records, rows: np.ndarray, beam: int, count: int
) -> list[list[Hypothesis]]:
    task = model.task
    assert isinstance(task, CtcTask)
    return model.map_logits(
        weights,
        records,
        rows,
        lambda logits, _, lengths: task.search_hypotheses(logits, lengths, beam, count),
    )


def relabel(
    model: AuditTarget,
    teacher: Tensor,
    records: Records,
    settings: MocaSettings,
    randomness: np.random.Generator | None,
) -> PseudoLabels:
    """If `randomness` is None, each hypothesis has its expected weight, as known to an attacker who
    has the teacher and the clip but not the client's random draws."""
    rows = np.flatnonzero(~is_transcribed(records.labels))
    decoded = search_hypotheses(model, teacher, records, rows, settings.beam, settings.hypotheses)
    # A clip's draws depend only on its row, not on which other clips are unlabelled.
    uniform_draws = (
        None if randomness is None else randomness.random((settings.draws, len(records)))
    )
    total = settings.draws if settings.weight == "draw" else 1
    transcripts: list[list[WeightedTranscript]] = []
    symbols = np.count_nonzero(records.labels[:, 0, 1:], axis=1).astype(float)
    for row, hypotheses in zip(rows, decoded, strict=True):
        # A diverged teacher yields no hypotheses.
        hypotheses = hypotheses or [Hypothesis((), 0.0)]
        probabilities = softmax([hypothesis.score for hypothesis in hypotheses]).clip(
            min=_MIN_PROBABILITY
        )
        shares = probabilities
        if settings.sampling == "uniform":
            shares = np.full(len(probabilities), 1 / len(probabilities))
        if uniform_draws is not None:
            drawn = np.searchsorted(shares.cumsum()[:-1], uniform_draws[:, row], side="right")
            shares = np.bincount(drawn, minlength=len(shares)) / settings.draws
        pairs = zip(shares, hypotheses, strict=True)
        transcripts.append(
            [(total * s, hypothesis.symbols) for s, hypothesis in pairs if s and hypothesis.symbols]
        )
        uncertainty = 1 / probabilities if settings.curriculum == "rate_and_uncertainty" else 1
        symbols[row] = (shares * uncertainty) @ [
            len(hypothesis.symbols) for hypothesis in hypotheses
        ]
    if len(rows):
        records = replace(records, labels=replace_rows(records.labels, rows, pack(transcripts)))
    if settings.curriculum == "none":
        return PseudoLabels(records)
    assert isinstance(model.task, CtcTask)
    lengths = {name: torch.tensor(stored) for name, stored in records.lengths.items()}
    frames = model.task.count_frames(lengths).numpy()
    return PseudoLabels(records, symbols / np.maximum(frames, 1) * (-1 if settings.reverse else 1))
