"""Every leakage score of one victim, beside the same score without the update."""

from collections.abc import Mapping, Sequence
from copy import copy
from statistics import fmean

import numpy as np

from fedmm_audit.data.records import LABELS, Dataset, Modality, Records
from fedmm_audit.scoring import tabular
from fedmm_audit.scoring.baselines import Baselines, compute_baseline_label_counts, intern_baselines
from fedmm_audit.scoring.decoys import MAX_DECOYS, Decoys
from fedmm_audit.scoring.examples import describe_example
from fedmm_audit.scoring.leakage import (
    DECOYS,
    Truth,
    compute_reidentification,
    get_quality_metrics,
    metrics_for,
)
from fedmm_audit.scoring.rank_test import rank_victim
from fedmm_audit.scoring.similarity import count_overlap, token_set
from fedmm_audit.scoring.verdicts import SCALES
from fedmm_audit.streams import derive_rng

_MAX_RECORDS_REIDENTIFIED = 32
_NULL_SAMPLE_COUNT = 48
_MIN_NEAR_COPY_WORDS = 3
"""Shorter texts coincide by chance."""
_GALLERY_VALUES = 2**22


class Scorer:
    def __init__(self, data: Dataset, aux: Records) -> None:
        self.data, self.records = data, data.open()
        self.baselines = {
            m.name: intern_baselines(Baselines(m, aux)) for m in data.schema.modalities
        }
        self.frequencies = data.schema.targets(aux.labels).mean(0)

    def of(self, data: Dataset) -> Scorer:
        """For the same records dealt to other clients, with the baselines kept."""
        other = copy(self)
        other.data = data
        return other

    def score(
        self,
        victim: int,
        senders: tuple[int, ...],
        guesses: dict[str, np.ndarray],
        texts: Mapping[str, Sequence[np.ndarray]] | None = None,
    ) -> tuple[list[dict], list[dict]]:
        """Scores and examples, for guesses made from the upload of `senders`.

        Sets of words and counts of labels are scored against all that the upload was trained on,
        because a sum gives those away for its whole cohort. The rest concerns the victim alone.
        """
        schema = self.data.schema
        sent = np.concatenate([self.data.clients[client] for client in senders])
        decoys = Decoys(self.data, self.records, victim, senders)
        scores = [] if schema.is_regression else [self._score_labels(decoys, sent, guesses[LABELS])]
        examples = []
        for modality in schema.modalities:
            if len(self._filter_present(modality, self.data.clients[victim])):
                rows, example = self._score_modality(
                    modality,
                    decoys,
                    sent,
                    modality.drop_special_tokens(guesses[modality.name]),
                    list(map(modality.drop_special_tokens, (texts or {}).get(modality.name, ()))),
                )
                scores += rows
                examples.append(example)
        return scores, examples

    def _score_labels(self, decoys: Decoys, sent: np.ndarray, guess: np.ndarray) -> dict:
        schema = self.data.schema
        counts = schema.targets(self.records.labels[sent]).sum(0)
        baseline = compute_baseline_label_counts(self.frequencies, len(sent), schema.multi_label)
        # Less the baseline's overlap, so that a typical guess favours no candidate.
        lineup = [
            count_overlap(candidate, guess) - count_overlap(candidate, baseline)
            for candidate in (counts, *decoys.count_decoy_labels())
        ]
        overlaps = count_overlap(counts, guess), count_overlap(counts, baseline)
        test = {"rank_score": rank_victim([np.array(lineup)]), "near_copy": False}
        return _build_score_row(LABELS, "label_overlap", *overlaps) | test

    def _score_modality(
        self,
        modality: Modality,
        decoys: Decoys,
        sent: np.ndarray,
        guesses: np.ndarray,
        texts: Sequence[np.ndarray],
    ) -> tuple[list[dict], dict]:
        rng = derive_rng(0, "decoys", decoys.victim)
        rows = rng.permutation(self._filter_present(modality, self.data.clients[decoys.victim]))
        victim_truth = self._build_truth(modality, rows)
        is_text = modality.form == "tokens"
        truth = (
            self._build_truth(modality, self._filter_present(modality, sent))
            if is_text
            else victim_truth
        )
        qualities = get_quality_metrics(modality)
        baselines = self.baselines[modality.name]
        baseline_guesses = [
            baselines.best(q, len(truth.values), 1 if is_text else len(guesses)) for q in qualities
        ]
        scores = [
            _build_score_row(
                modality.name,
                metric,
                truth.compute_quality(metric, guesses),
                truth.compute_quality(metric, guess),
            )
            for metric, guess in zip(qualities, baseline_guesses, strict=True)
        ]
        example = scores[0] | describe_example(victim_truth, guesses, baseline_guesses[0], texts)
        if modality.columns:
            scores[0]["by_column"] = _score_columns(truth, guesses, baseline_guesses[0])
        if is_text:
            baseline_rouge = victim_truth.score_word_order([baselines.typical_text] * len(rows))
            scores.append(
                _build_score_row(
                    modality.name, "rouge_l", victim_truth.score_word_order(texts), baseline_rouge
                )
            )

        outside_rows, like_sized = decoys.find_outside_rows(modality.name, rng)
        target_rows = rows[:_MAX_RECORDS_REIDENTIFIED]
        max_decoys = min(MAX_DECOYS, max(DECOYS, _GALLERY_VALUES // victim_truth.values[0].size))
        same_class = [
            np.append(row, decoys.select_same_class(row, outside_rows, like_sized)[:max_decoys])
            for row in target_rows
        ]
        candidates = {"reidentification": [lineup[: 1 + DECOYS] for lineup in same_class]}
        if "retrieval" in metrics_for(modality):
            candidates["retrieval"] = [
                np.append(row, outside_rows[:max_decoys]) for row in target_rows
            ]
        compared = np.unique(np.concatenate([*same_class, *candidates.get("retrieval", ())]))
        similarities = np.zeros(len(self.records))
        for chunk in np.split(compared, range(max_decoys, len(compared), max_decoys)):
            similarities[chunk] = self._build_truth(modality, chunk).compute_similarity(guesses)
        for metric, lineups in candidates.items():
            if usable := [similarities[lineup] for lineup in lineups if len(lineup) > 1]:
                chance = fmean(1 / len(lineup) for lineup in usable)
                scores.append(
                    _build_score_row(
                        modality.name, metric, compute_reidentification(usable), chance
                    )
                )

        def is_leaked(records: Truth) -> bool:
            gain = records.compute_quality(qualities[0], guesses) - records.compute_quality(
                qualities[0], baseline_guesses[0]
            )
            return gain >= SCALES[qualities[0]].leaked

        # A reconstruction made without the update also beats the baseline at times, by chance.
        if len(outside_rows):
            size = min(len(truth.values), len(outside_rows))
            nearest = outside_rows[: max(_NULL_SAMPLE_COUNT, 4 * size)]
            null_samples = (rng.permutation(nearest)[:size] for _ in range(_NULL_SAMPLE_COUNT))
            null_rate = fmean(
                is_leaked(self._build_truth(modality, null_sample)) for null_sample in null_samples
            )
            scores.append(
                _build_score_row(modality.name, "leaked_share", float(is_leaked(truth)), null_rate)
            )
        test = {
            "rank_score": rank_victim([similarities[lineup] for lineup in same_class]),
            "near_copy": any(
                self._is_near_copy(modality, lineup, guesses, baseline_guesses[0])
                for lineup in same_class
            ),
        }
        return [row | test for row in scores], example

    def _is_near_copy(
        self, modality: Modality, lineup: np.ndarray, guesses: np.ndarray, baseline: np.ndarray
    ) -> bool:
        """`lineup` holds the row of a true record, then those of its decoys."""
        record = self._build_truth(modality, lineup[:1])
        margin = SCALES[get_quality_metrics(modality)[0]].near_copy
        if modality.columns:
            values = self._build_truth(modality, lineup).values
            return tabular.is_near_copy(modality, values, guesses, margin)
        threshold = record.compute_record_quality(guesses)[0] - margin
        # All zeros score 0 dB on a signal, and may beat the baseline.
        if threshold < max(0, record.compute_record_quality(baseline)[0]):
            return False
        if modality.form != "tokens":
            guesses = guesses[record.compute_decibels(guesses).argmax(1)]
        elif len(token_set(record.values)) < _MIN_NEAR_COPY_WORDS:
            return False
        decoys = self._build_truth(modality, lineup[1:])
        return len(lineup) == 1 or bool(decoys.compute_record_quality(guesses).max() <= threshold)

    def _filter_present(self, modality: Modality, rows: np.ndarray) -> np.ndarray:
        return rows[self.records.lengths[modality.name][rows] > 0]

    def _build_truth(self, modality: Modality, rows: np.ndarray) -> Truth:
        values, lengths = self.records.values[modality.name], self.records.lengths[modality.name]
        scored_values = modality.mask_special_tokens(np.asarray(values[rows]))
        return Truth(modality, scored_values, np.asarray(lengths[rows]))


def _score_columns(truth: Truth, guesses: np.ndarray, baseline: np.ndarray) -> list[tuple]:
    """Each column's name, its cell accuracy, and that of the baseline."""
    accuracies = (
        tabular.match_cells(truth.modality, truth.values, rows)[2].mean(0).tolist()
        for rows in (guesses, baseline)
    )
    return list(zip((column.name for column in truth.modality.columns), *accuracies, strict=True))


def _build_score_row(modality: str, metric: str, value: float, baseline: float) -> dict:
    return {"modality": modality, "metric": metric, "value": value, "baseline": baseline}
