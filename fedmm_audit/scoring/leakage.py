"""Scoring one set of guesses against a victim's records. Attacks and baselines get the same."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from scipy.optimize import linear_sum_assignment

from fedmm_audit.data.records import Modality
from fedmm_audit.scoring import similarity, tabular

DECOYS = 9


def metrics_for(modality: Modality) -> tuple[str, ...]:
    """The first is the modality's primary metric."""
    extra_metrics = {"tokens": ("rouge_l",), "vector": ("retrieval",), "sequence": ("retrieval",)}
    return (
        *get_quality_metrics(modality),
        *(() if modality.columns else extra_metrics.get(modality.form, ())),
        "reidentification",
        "leaked_share",
    )


def get_quality_metrics(modality: Modality) -> tuple[str, ...]:
    """The metrics of `Truth.compute_quality`."""
    if modality.columns:
        return tabular.METRICS
    return {"pixels": ("psnr", "ssim"), "tokens": ("token_f1",)}.get(modality.form, ("snr",))


@dataclass(frozen=True)
class Truth:
    """The records of one victim that have a modality."""

    modality: Modality
    values: np.ndarray
    lengths: np.ndarray

    def compute_decibels(self, guesses: np.ndarray) -> np.ndarray:
        """As (records, guesses)."""
        if self.modality.form == "pixels":
            return similarity.psnr(self.values, guesses)
        lengths = self.lengths if self.modality.has_steps else None
        return similarity.snr(self.values, guesses, lengths)

    def pair(self, guesses: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """Records and guesses, each used at most once, and the decibels of each pair."""
        decibels = self.compute_decibels(guesses)
        records, chosen = linear_sum_assignment(decibels, maximize=True)
        return records, chosen, decibels[records, chosen]

    def compute_quality(self, metric: str, guesses: np.ndarray) -> float:
        if metric == "token_f1":
            return similarity.token_f1(self.values, guesses)
        if metric in tabular.METRICS:
            return tabular.score_rows(metric, self.modality, self.values, guesses)
        records, chosen, decibels = self.pair(guesses)
        if metric == "ssim":
            return float(similarity.ssim(self.values[records], guesses[chosen]).mean())
        return float(decibels.mean())

    def pair_texts(self, texts: Sequence[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
        """The guessed texts that go with the records, each used once, and each pair's ROUGE-L."""
        scores = similarity.rouge_l([row[row > 0] for row in self.values], texts)
        records, chosen = linear_sum_assignment(scores, maximize=True)
        return chosen, scores[records, chosen]

    def score_word_order(self, texts: Sequence[np.ndarray]) -> float:
        """Mean ROUGE-L. A record left without a guess scores 0."""
        return float(self.pair_texts(texts)[1].sum() / len(self.values))

    def compute_similarity(self, guesses: np.ndarray) -> np.ndarray:
        """How much each record resembles the guesses, whatever their scale and offset."""
        if self.modality.form != "tokens":
            scores = similarity.compute_correlation(self.values, guesses)
            if self.modality.columns:  # Over few columns, a correlation tells no rows apart.
                scores += tabular.compute_cell_shares(self.modality, self.values, guesses)
            return scores.max(1)
        match_counts, word_counts = self._count_words(guesses)
        # The share of a text's words that were found; among equals, the longer text.
        return match_counts / (word_counts + 0.01)

    def compute_record_quality(self, guesses: np.ndarray) -> np.ndarray:
        """The modality's first metric for each record alone, by its best guess."""
        if self.modality.form != "tokens":
            return self.compute_decibels(guesses).max(1)
        match_counts, word_counts = self._count_words(guesses)
        return 2 * match_counts / np.maximum(1, word_counts + len(guesses))

    def _count_words(self, guesses: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each text, its distinct words that are among `guesses`, and all of them."""
        tokens = np.sort(self.values, axis=1)
        is_first = np.diff(tokens, axis=1, prepend=0) > 0
        return (is_first & np.isin(tokens, guesses)).sum(1), is_first.sum(1)


def compute_reidentification(lineups: Sequence[np.ndarray]) -> float:
    """The share of lineups in which the first similarity, the true record's, is the largest. Ties
    are broken uniformly at random.
    """
    winners = (np.isclose(lineup, lineup.max(), rtol=0, atol=1e-9) for lineup in lineups)
    return float(np.mean([is_best[0] / is_best.sum() for is_best in winners]))
