"""Confidence intervals for gate checks, computed from `samples.csv` at any level."""

import numpy as np
import pandas as pd

from fedmm_audit.reporting.run import Run
from fedmm_audit.reporting.samples import select_samples
from fedmm_audit.reporting.slices import Row, is_leak
from fedmm_audit.scoring.costs import HIGHER_IS_BETTER, cost_interval
from fedmm_audit.scoring.intervals import Interval, over_seeds, over_victims
from fedmm_audit.scoring.ranking import MEMBERSHIP_METRICS, Ranking, measure_ranking
from fedmm_audit.scoring.verdicts import SCALES, Leak, measure_leak

_UNKNOWN = Interval(np.nan, -np.inf, np.inf)


class IncomparableRunsError(Exception):
    """Two runs differ in data, variants or versions, so their results cannot be compared."""


def estimate_interval(run: Run, row: Row, over_baseline: bool, level: float) -> Interval:
    if is_leak(row):
        leak = _measure_samples(select_samples(run, row), row.metric, level)
        return _UNKNOWN if leak is None else leak.gain if over_baseline else leak.score
    if isinstance(row.attack, str):
        # Audit rows have a fixed confidence level. A lower bound is compared directly.
        high = row.value if row.metric == "epsilon_lower" else row.ci_high
        return Interval(row.value, row.ci_low, high)
    samples = select_samples(run, row)
    if samples.empty or samples["value"].isna().any():
        return _UNKNOWN
    return cost_interval(samples.to_dict("records"), level)


def estimate_regression(run: Run, baseline_run: Run, row: Row, level: float) -> Interval:
    """The degradation of `row` relative to `baseline_run`, paired by seed and victim."""
    _require_comparable(run, baseline_run, row)
    if row.worst_case is True:
        return estimate_interval(run, row, True, level).shift_by(
            -_find_largest_gain(baseline_run, row)
        )
    current, previous = select_samples(run, row), select_samples(baseline_run, row)
    if is_leak(row) and row.metric in MEMBERSHIP_METRICS:
        current, previous = (_score_by_seed(group, row.metric) for group in (current, previous))
    keys = ["seed", "victim"] if current["victim"].notna().all() else ["seed"]
    pairs = current.merge(previous, on=keys, suffixes=("", "_before"))
    if pairs.empty:
        raise IncomparableRunsError(
            "the earlier run has no such figure for these seeds and victims"
        )
    same = pairs["value"] == pairs["value_before"]  # also true for equal infinities
    change = (pairs["value"] - pairs["value_before"]).mask(same, 0).to_numpy()
    if not is_leak(row) and row.metric in HIGHER_IS_BETTER:
        change = -change
    if np.isnan(change).any():
        return _UNKNOWN
    if not np.isnan(row.delta):
        return Interval(*[float(change.max())] * 3)
    if "victim" in keys:
        return over_victims(change, pairs["seed"].to_numpy(), pairs["victim"].nunique(), level)
    return over_seeds(change, level=level)


def _find_largest_gain(baseline_run: Run, row: Row) -> float:
    """The attack's maximum gain on this metric. Worst cases cannot be paired across runs."""
    keys = ["configuration", "attack", "modality", "metric"]
    matches = (baseline_run.results[keys] == [getattr(row, key) for key in keys]).all(axis=1)
    if np.isnan(gain := baseline_run.results["gain"][matches].max()):
        raise IncomparableRunsError("the earlier run has no such figure")
    return float(gain)


def has_excessive_copy(run: Run, row: Row, over_baseline: bool, limit: float) -> bool:
    """Whether a near-copy violates `limit` regardless of the interval: the slice's mean also
    exceeds `limit`, or that victim exceeds it by the near-copy margin."""
    samples = select_samples(run, row)
    values = samples["value"] - samples["baseline"] * over_baseline
    copies = values[samples["near_copy"].eq(True)]
    is_far_beyond = (copies > limit + SCALES[row.metric].near_copy).any()
    return bool(is_far_beyond or (len(copies) and values.mean() > limit))


def _measure_samples(samples: pd.DataFrame, metric: str, level: float) -> Leak | None:
    if metric not in MEMBERSHIP_METRICS:
        columns = (samples[name].to_numpy() for name in ("value", "baseline", "seed"))
        values, baselines, seeds = columns
        victims, worst_case = samples["victim"].nunique(), bool(samples["worst_case"].any())
        return measure_leak(
            metric, values, baselines, seeds, victims, level=level, worst_case=worst_case
        )
    baseline_scores = samples["baseline"].to_numpy() if samples["baseline"].notna().all() else None
    return measure_ranking(
        metric, Ranking.from_samples(samples), baseline_scores=baseline_scores, level=level
    )


def _score_by_seed(samples: pd.DataFrame, metric: str) -> pd.DataFrame:
    leaks = {seed: _measure_samples(group, metric, 0.95) for seed, group in samples.groupby("seed")}
    rows = [(seed, np.nan, leak.score.value if leak else np.nan) for seed, leak in leaks.items()]
    return pd.DataFrame(rows, columns=["seed", "victim", "value"])


def _require_comparable(run: Run, baseline_run: Run, row: Row) -> None:
    current, previous = (
        {variant["configuration"]: variant for variant in source.metadata["variants"]}.get(
            row.configuration, {}
        )
        for source in (run, baseline_run)
    )
    if not previous:
        raise IncomparableRunsError(f"the earlier run has no variant {row.configuration}")
    if current["data"] != previous["data"]:
        hashes = f"their hash is {current['data']}, and was {previous['data']}"
        raise IncomparableRunsError(f"the data differ: {hashes}")
    if any(training["diverged_at"] for training in previous["trainings"]):
        raise IncomparableRunsError("its training diverged in the earlier run. Save a new baseline")
    if not isinstance(row.attack, str):
        return
    for kind, name in {"attack": row.attack, "metric": row.metric}.items():
        current, previous = (
            source.metadata[f"{kind}_versions"].get(name) for source in (run, baseline_run)
        )
        if current != previous:
            raise IncomparableRunsError(
                f"the {kind} {name} has other code or settings: its version is {current}, and "
                f"was {previous or 'absent'}. Save a new baseline"
            )
