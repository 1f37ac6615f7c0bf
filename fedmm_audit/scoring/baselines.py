"""Baseline reconstructions, selected on auxiliary data without any update or label."""

import warnings
from functools import cached_property, lru_cache

import numpy as np
from scipy.cluster.vq import kmeans2
from scipy.special import bdtrc

from fedmm_audit.data.centres import decibel_centre
from fedmm_audit.data.records import Modality, Records
from fedmm_audit.scoring.leakage import Truth
from fedmm_audit.scoring.similarity import rouge_l
from fedmm_audit.scoring.tabular import build_baseline_candidates
from fedmm_audit.streams import derive_rng

_TRIALS = 96
_RECORDS_IN_TRIALS = 256
_EXAMPLES = 512
_TEXTS = 128


class Baselines:
    """Baseline reconstructions of one modality, for clients of any size."""

    def __init__(self, modality: Modality, aux: Records) -> None:
        self.modality = modality
        self.values, self.lengths = (x[:_EXAMPLES] for x in aux.present(modality.name))
        self.values = modality.mask_special_tokens(self.values)
        self.best = lru_cache(maxsize=None)(self._select_best)
        self._candidates = lru_cache(maxsize=None)(self._build_candidates)

    def __hash__(self) -> int:
        return hash(self.modality)

    def __eq__(self, other: object) -> bool:
        return (
            isinstance(other, Baselines)
            and self.modality == other.modality
            and np.array_equal(self.values, other.values)
            and np.array_equal(self.lengths, other.lengths)
        )

    def _select_best(self, metric: str, records: int, guesses: int) -> np.ndarray:
        """The candidate that scores best on synthetic clients of `records` records."""
        rng, size = derive_rng(0, "baseline trials"), min(records, len(self.values))
        trials = max(2, min(_TRIALS, _RECORDS_IN_TRIALS // size))
        clients = [rng.choice(len(self.values), size, replace=False) for _ in range(trials)]
        truths = [Truth(self.modality, self.values[rows], self.lengths[rows]) for rows in clients]
        return max(
            self._candidates(guesses),
            key=lambda c: sum(t.compute_quality(metric, c) for t in truths),
        )

    @cached_property
    def typical_text(self) -> np.ndarray:
        """The auxiliary text that is nearest the others in words and order."""
        texts = [row[row > 0] for row in self.values[:_TEXTS]]
        return texts[int(rouge_l(texts, texts).sum(0).argmax())]

    @cached_property
    def _centres(self) -> list[np.ndarray]:
        flat = self.values.reshape(len(self.values), -1)
        return [flat.mean(0), np.median(flat, 0), decibel_centre(flat), np.zeros_like(flat[0])]

    def _build_candidates(self, guesses: int) -> list[np.ndarray]:
        if self.modality.columns:
            return build_baseline_candidates(self.modality, self.values, guesses)
        if self.modality.form == "tokens":
            document_counts = np.bincount(np.concatenate([np.unique(row) for row in self.values]))[
                1:
            ]
            common = (
                1 + np.argsort(-document_counts, stable=True)[: np.count_nonzero(document_counts)]
            )
            return [
                common[:count]
                for count in np.unique(np.geomspace(1, max(1, len(common)), 16, dtype=int))
            ]
        flat = self.values.reshape(len(self.values), -1)
        candidates = [np.tile(centre, (guesses, 1)) for centre in self._centres]
        if 1 < guesses <= len(np.unique(flat[:, :: max(1, flat.shape[1] // 64)], axis=0)):
            with warnings.catch_warnings(action="ignore"):  # an empty cluster does no harm here
                candidates.append(kmeans2(flat, guesses, minit="points", seed=0)[0])
        return [candidate.reshape(guesses, *self.modality.shape) for candidate in candidates]


@lru_cache(maxsize=4)
def intern_baselines(baselines: Baselines) -> Baselines:
    """Return a cached equal instance, so that a process selects each baseline once."""
    return baselines


def compute_baseline_label_counts(
    frequencies: np.ndarray, records: int, multi_label: bool
) -> np.ndarray:
    """The counts with the most expected overlap, if records were drawn independently."""
    # The chance that each class has more than 0, 1, 2, ... records.
    tail_probabilities = bdtrc(np.arange(records), records, frequencies[:, None].astype(np.float64))
    total = max(1, round(records * frequencies.sum())) if multi_label else records
    top_indices = np.argsort(-tail_probabilities, axis=None, stable=True)[:total]
    return np.bincount(top_indices // records, minlength=len(frequencies))
