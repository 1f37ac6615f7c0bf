"""Compares each kind of attack output with the ground truth, giving rows of `samples.csv`."""

from collections.abc import Iterator, Mapping, Sequence
from math import isfinite
from statistics import fmean

import numpy as np

from fedmm_audit.data.attributes import compute_majority_value
from fedmm_audit.data.membership_splits import Candidates
from fedmm_audit.limitations import Cause, Limitation, Limitations, encode_limitations, limit_if
from fedmm_audit.protocols import Reconstruction
from fedmm_audit.scoring.baselines import compute_baseline_label_counts
from fedmm_audit.scoring.scorer import Scorer
from fedmm_audit.scoring.similarity import count_overlap

_MAX_WORD_ORDER_LOSS = 1e-3


def score_reconstruction(
    scorer: Scorer,
    victim: int,
    senders: tuple[int, ...],
    reconstruction: Reconstruction,
    unmatched_layers: Mapping[str, str | None],
) -> tuple[list[dict], list[dict]]:
    """Return the samples and the examples."""
    guesses = {name: guess.values for name, guess in reconstruction.items()}
    texts = {name: guess.texts for name, guess in reconstruction.items()}
    samples, examples = scorer.score(victim, senders, guesses, texts)
    for row in samples:
        guess = reconstruction[row["modality"]]
        # The loss is also infinite where an attack could not start, but then it says why.
        diverged = not (isfinite(guess.loss) or guess.limitations)
        limitations = guess.limitations + limit_if(diverged, Cause.ATTACK_DIVERGED)
        if row["metric"] == "rouge_l" and not (guess.texts and guess.loss < _MAX_WORD_ORDER_LOSS):
            layer = unmatched_layers.get(row["modality"]) or ""
            limitations += (Limitation(Cause.WORD_ORDER, layer),)
        row |= encode_limitations(limitations) | {"finite": isfinite(guess.loss)}
    return samples, examples


def score_membership(
    scores: np.ndarray,
    limitations: Limitations,
    candidates: Candidates,
    membership_mask: np.ndarray,
    by_subject: bool,
) -> Iterator[dict]:
    """A sample for each candidate, from a score for each of `candidates.rows`."""
    # The candidates of one client or subject are correlated, so they form a cluster.
    clients = candidates.select_first_by_candidate(candidates.client_indices)
    clusters = np.arange(len(candidates)) if by_subject else clients
    scores = candidates.average_by_candidate(scores)
    is_finite = bool(np.isfinite(scores).all())
    limitations += limit_if(not is_finite, Cause.ATTACK_DIVERGED)
    shared = {"metric": "score", "finite": is_finite} | encode_limitations(limitations)
    columns = clusters.tolist(), np.nan_to_num(scores).tolist(), membership_mask.tolist()
    for cluster, score, is_member in zip(*columns, strict=True):
        yield shared | {"victim": cluster, "value": score, "member": is_member}


def score_attribute(
    scores: np.ndarray,
    baseline_scores: np.ndarray,
    column: np.ndarray,
    victim_rows: Sequence[np.ndarray],
    subject_ids: np.ndarray,
) -> Iterator[dict]:
    """A sample for each victim whose records have a majority value in `column`."""
    truth = np.array([compute_majority_value(column, rows) for rows in victim_rows])
    # Subjects are renumbered by attribute value, so that output files cannot link the two.
    _, indices = np.unique(subject_ids, return_inverse=True)
    victims = np.bincount(indices, np.nan_to_num(truth)).argsort(stable=True).argsort()[indices]
    for index in sorted(np.flatnonzero(~np.isnan(truth)), key=victims.__getitem__):
        yield {"victim": int(victims[index]), "metric": "score"} | {
            "value": float(scores[index]),
            "baseline": float(baseline_scores[index]),
            "member": bool(truth[index]),
        }


def score_label_counts(
    guess: np.ndarray, targets: np.ndarray, aux_frequencies: np.ndarray, multi_label: bool
) -> dict:
    """The sample of one victim, whose records have `targets`."""
    counts, record_count = targets.sum(0), len(targets)
    baseline = compute_baseline_label_counts(aux_frequencies, record_count, multi_label)
    return {
        "metric": "label_overlap",
        "value": count_overlap(counts, guess),
        "baseline": count_overlap(counts, baseline),
    }


def score_transcripts(
    guesses: Sequence[frozenset[str]],
    baseline: frozenset[str],
    truth: Sequence[frozenset[str]],
    clients: np.ndarray,
) -> Iterator[dict]:
    """A sample for each of the uploads' `clients`, since a speaker's clips are not independent."""
    for client in np.unique(clients).tolist():
        indices = np.flatnonzero(clients == client).tolist()
        yield {"victim": client, "metric": "token_f1"} | {
            "value": fmean(_compute_f1(truth[index], guesses[index]) for index in indices),
            "baseline": fmean(_compute_f1(truth[index], baseline) for index in indices),
        }


def _compute_f1(truth: frozenset[str], guess: frozenset[str]) -> float:
    return 2 * len(truth & guess) / (len(truth) + len(guess))
