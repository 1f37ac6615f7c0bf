"""From victims' scores to what may be said of a leak."""

from dataclasses import dataclass
from functools import partial
from math import inf

import numpy as np

from fedmm_audit.limitations import Cause, Limitations, limit_if
from fedmm_audit.scoring.intervals import LEVEL, Interval, clopper_pearson, over_victims
from fedmm_audit.scoring.similarity import MAX_DECIBELS


@dataclass(frozen=True)
class Scale:
    minimum: float
    maximum: float
    margin: float
    """No leak is found only if the gain on the baseline is surely below this."""
    leaked: float
    """A victim counts as leaked from this gain on."""
    is_share: bool = False
    near_copy: float = inf
    """A record is a near-copy if it scores this much above the baseline and every decoy. For a
    table row, in decibels of distance."""
    version: int = 1
    """Raised whenever the metric or its baseline changes, which outdates stored baselines."""


SCALES = {
    "psnr": Scale(0, MAX_DECIBELS, margin=2, leaked=3, near_copy=10),
    "snr": Scale(-MAX_DECIBELS, MAX_DECIBELS, margin=2, leaked=3, near_copy=10),
    "ssim": Scale(-1, 1, margin=0.1, leaked=0.2),
    "token_f1": Scale(0, 1, margin=0.1, leaked=0.25, near_copy=0.5),
    "rouge_l": Scale(0, 1, margin=0.1, leaked=0.25),
    "cell_accuracy": Scale(0, 1, margin=0.1, leaked=0.2, near_copy=10),
    "row_match": Scale(0, 1, margin=0.2, leaked=0.5, is_share=True),
    "retrieval": Scale(0, 1, margin=0.2, leaked=0.5, is_share=True),
    "label_overlap": Scale(0, 1, margin=0.2, leaked=0.5, is_share=True),
    "reidentification": Scale(0, 1, margin=0.2, leaked=0.5, is_share=True),
    "auc": Scale(0, 1, margin=0.05, leaked=1),
    "worst_client_auc": Scale(0, 1, margin=0.2, leaked=1),
    "tpr_at_1pct_fpr": Scale(0, 1, margin=0.03, leaked=1),
    "tpr_at_0.1pct_fpr": Scale(0, 1, margin=0.01, leaked=1),
    "leaked_share": Scale(0, 1, margin=0.2, leaked=1, is_share=True),
}


@dataclass(frozen=True)
class Leak:
    score: Interval
    baseline: float
    gain: Interval
    margin: float
    shown: bool
    """By the gain's interval, unless `shows_leak` replaces that with a rank test."""


def shows_leak(metric: str, leak: Leak, p_value: float, has_near_copy: bool) -> bool:
    """For reconstruction. `p_value` is that of the modality's rank test, corrected."""
    if has_near_copy and SCALES[metric].near_copy < inf:
        return True
    # A baseline that suits the auxiliary records can lose to all zeros, which leak nothing.
    has_gain = leak.gain.value > 0 and (metric != "snr" or leak.score.value > 0)
    return has_gain and (has_near_copy or p_value <= 1 - LEVEL)


def check_control(control: Leak | None) -> Limitations:
    """An attack that stays within the margin without any defense would pass every defense."""
    is_broken = control and control.shown and control.gain.value >= control.margin
    return limit_if(not is_broken, Cause.CONTROL_NOT_BROKEN)


def decide_verdict(leak: Leak | None, limitations: Limitations) -> tuple[str, str]:
    """The status and the verdict. A leak always counts, and a failure only without limitations."""
    if leak is None:
        return "inconclusive", "untested"
    if leak.shown:
        return "ok", "leak"
    if limitations:
        return "inconclusive", "undecided"
    return "ok", "no_leak_found" if leak.gain.high < leak.margin else "undecided"


def measure_leak(
    metric: str,
    values: np.ndarray,
    baselines: np.ndarray,
    seeds: np.ndarray,
    victims: int,
    attacks: int = 1,
    level: float = LEVEL,
    worst_case: bool = False,
) -> Leak:
    """Each victim's score is compared with that victim's own baseline.

    Each of several `attacks` gets a chance to show the leak, so they share the level (Bonferroni).
    The victims of a `worst_case` slice are no sample, so its interval ends at their largest score.
    """
    scale, baseline = SCALES[metric], float(baselines.mean())
    # Equal scores give a t interval no width, yet say little of the victims not attacked.
    is_discrete = metric in ("token_f1", "rouge_l", "cell_accuracy")
    as_share = scale.is_share or (is_discrete and np.ptp(values) == 0)

    def compute_gain_interval(offsets: np.ndarray, level: float) -> Interval:
        # A binomial interval alone would leave out the variation between seeds.
        interval = over_victims(values - offsets, seeds, victims, level)
        mean = float(offsets.mean())
        if as_share:
            binomial = clopper_pearson(float(values.mean()), victims, level)
            interval = interval.union_with(binomial.shift_by(-mean))
        upper_limit = float((values - offsets).max()) if worst_case else scale.maximum - mean
        return interval.clip_to(scale.minimum - mean, upper_limit)

    score_at = partial(compute_gain_interval, np.zeros(1))
    gain_at = partial(compute_gain_interval, baselines)

    corrected_level = 1 - (1 - level) / attacks
    shown = gain_at(corrected_level).low > 0
    return Leak(score_at(level), baseline, gain_at(level), scale.margin, shown)
