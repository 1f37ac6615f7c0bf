"""Word and character error rates, and the paired difference between two set-ups."""

from collections import Counter
from collections.abc import Callable, Sequence

import numpy as np
from rapidfuzz.distance import Levenshtein

from fedmm_audit.tasks.utility import compute_jackknife_estimate

_UNITS: dict[str, Callable[[str], Sequence[str]]] = {"wer": str.split, "cer": str}
ERROR_RATES = tuple(_UNITS)
CHANGES = {f"{metric}_change": metric for metric in ERROR_RATES}
"""A variant's rate less that of the first variant, by the rate that it compares."""


def error_rates(
    hypotheses: Sequence[str], references: Sequence[str], weights: np.ndarray | None = None
) -> dict[str, np.ndarray]:
    """Each metric under each row of clip `weights`: total edits over total reference length.
    Insertions can take a rate above 1. Spaces count as characters.
    """
    weights = np.ones((1, len(references))) if weights is None else weights
    rates = {}
    for metric, units in _UNITS.items():
        truths = [units(text) for text in references]
        edits = [Levenshtein.distance(units(h), t) for h, t in zip(hypotheses, truths, strict=True)]
        rates[metric] = weights @ edits / (weights @ [len(truth) for truth in truths])
    return rates


def select_baseline_transcript(transcripts: Sequence[str]) -> str:
    """Return the most frequent transcript, or the empty string if that has a lower WER."""
    common = Counter(transcripts).most_common(1)[0][0]
    wer = error_rates([common] * len(transcripts), transcripts)["wer"][0]
    return common if wer < 1 else ""


def add_rate_changes(trainings: dict[int, dict], reference: dict[int, dict]) -> dict[int, dict]:
    """The trainings' results, with further rows for how their rates differ from the reference's.

    Both are paired by seed, and the jackknife leaves the same speakers out of both.
    """
    if not all(training["utility"] for training in (*trainings.values(), *reference.values())):
        return trainings
    changed = {
        seed: training | {"further": list(training["further"])}
        for seed, training in trainings.items()
    }
    for name, metric in CHANGES.items():
        differences = np.array(
            [
                np.subtract(training["jackknife"][metric], reference[seed]["jackknife"][metric])
                for seed, training in trainings.items()
            ]
        )
        _, variance = compute_jackknife_estimate(differences.mean(0))
        for training, (value, *_) in zip(changed.values(), differences.tolist(), strict=True):
            tested = {key: training[key] for key in ("test_units", "test_unit")}
            training["further"].append(
                {"metric": name, "value": value, "test_variance": variance} | tested
            )
    return changed
