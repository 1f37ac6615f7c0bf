"""What a variant's trainings gained and spent: utility, rounds, bytes, seconds and epsilon."""

from collections.abc import Iterator
from itertools import groupby
from operator import itemgetter

import numpy as np

from fedmm_audit.scoring.intervals import LEVEL, Interval, clopper_pearson, over_seeds
from fedmm_audit.tasks.error_rates import CHANGES, ERROR_RATES
from fedmm_audit.tasks.utility import REGRESSION_METRICS, UTILITY_METRICS, jackknife_degrees

_SCORES = (*UTILITY_METRICS, "worst_tenth_accuracy", "score_without_modality")
TESTED_METRICS = (*_SCORES, "backdoor_success", *REGRESSION_METRICS, *ERROR_RATES, *CHANGES)
"""Those that are measured on test records."""
HIGHER_IS_BETTER = (*_SCORES, "r2", "noise_multiplier")
REALISED_RATES = (
    "missing_modality_rate",
    "missing_label_rate",
    "label_error_rate",
    "malicious_share",
)
COST_METRICS = (
    *TESTED_METRICS,
    *REALISED_RATES,
    *("rounds_to_target", "upload_bytes", "download_bytes", "client_seconds", "server_seconds"),
    *("saturated_values", "aborted_rounds", "epsilon", "noise_multiplier"),
)
_MIN_VARIANCE = 1e-12


def get_metric_sign(metric: str) -> int:
    """1 if a task's metric is better when higher, and otherwise -1."""
    return 1 if metric in HIGHER_IS_BETTER else -1


def cost_rows(
    trainings: dict[int, dict], metric: str, target: float
) -> tuple[list[dict], list[dict]]:
    """Summary rows, and the rows for each seed from which they follow."""
    samples = [
        {"seed": seed} | row
        for seed, training in trainings.items()
        for row in _iter_samples(training, metric, target)
    ]
    order = list(dict.fromkeys(map(_get_row_key, samples)))
    grouped = groupby(sorted(samples, key=lambda row: order.index(_get_row_key(row))), _get_row_key)
    diverged = any(training["diverged_at"] for training in trainings.values())
    return [_summarize_rows(list(rows), diverged) for _, rows in grouped], samples


def _get_row_key(row: dict) -> tuple:
    return row["metric"], row.get("unit"), row.get("observer"), row.get("modality")


def _iter_samples(training: dict, primary_metric: str, target: float) -> Iterator[dict]:
    for metric in training["majority"]:
        value, variance = training["utility"].get(metric, (np.nan, np.nan))
        test_set = {
            "test_variance": variance,
            "test_units": training["test_units"],
            "test_unit": training["test_unit"],
        }
        yield {
            "metric": metric,
            "value": value,
            "baseline": training["majority"][metric],
        } | test_set
    reached = (
        p["round"]
        for p in training["curve"]
        if p["split"] == "test"
        and get_metric_sign(primary_metric) * (p[primary_metric] - target) >= 0
    )
    yield {"metric": "rounds_to_target", "value": next(reached, np.nan), "target": target}
    for metric, value in training["costs"].items():
        yield {"metric": metric, "value": value}
    yield from training["further"]
    for guarantee in training["guarantees"]:
        scope = {key: guarantee[key] for key in ("unit", "observer", "delta", "unit_count")}
        for metric in ("epsilon", "noise_multiplier"):
            yield {"metric": metric, "value": guarantee[metric]} | scope


def _summarize_rows(rows: list[dict], diverged: bool) -> dict:
    first, values = rows[0], np.array(list(map(itemgetter("value"), rows)), float)
    summary = {
        key: first[key]
        for key in ("metric", "baseline", "target", "observer", "delta", "modality")
        if key in first
    }
    # `n` counts what `unit` names: the protected units for a guarantee, and otherwise the seeds.
    summary |= {
        "n": first.get("unit_count", len(rows)),
        "unit": first.get("unit", "seed"),
        "status": "ok",
    }
    if np.isnan(values).any():
        # For example, a target that one seed never reached: the others' mean would be biased.
        return summary | {"n": int((~np.isnan(values)).sum()), "status": "inconclusive"}
    if first["metric"] == "backdoor_success":
        summary["baseline"] = float(np.mean([row["baseline"] for row in rows]))
    if diverged and first["metric"] in TESTED_METRICS:
        summary["status"] = "inconclusive"
    return summary | dict(zip(("value", "ci_low", "ci_high"), cost_interval(rows), strict=True))


def cost_interval(rows: list[dict], level: float = LEVEL) -> Interval:
    """From one figure's row for each seed."""
    first, values = rows[0], np.array([row["value"] for row in rows], float)
    if first["metric"] in ("epsilon", "noise_multiplier"):
        # A guarantee is no estimate. The worst seed's stands for all.
        worst = float(values.max() if first["metric"] == "epsilon" else values.min())
        return Interval(worst, worst, worst)
    if first["metric"] not in TESTED_METRICS:
        return over_seeds(values, level=level).clip_to(0, np.inf)
    variance = float(np.mean([row["test_variance"] for row in rows]))
    units = int(first["test_units"])
    interval = over_seeds(values, variance, max(1, jackknife_degrees(units)), level)
    if first["metric"] in CHANGES:
        return interval
    if first["metric"] in REGRESSION_METRICS:
        return interval.clip_to(*((0, np.inf) if first["metric"] == "rmse" else (-np.inf, 1)))
    maximum = np.inf if first["metric"] in ERROR_RATES else 1
    if interval.value > 1:
        return interval.clip_to(0, maximum)
    # Near 0 and 1 a t interval is too short, so it also covers a binomial one of that variance.
    share = interval.value
    trials = units if share in (0, 1) else share * (1 - share) / max(variance, _MIN_VARIANCE)
    return interval.union_with(clopper_pearson(share, trials, level)).clip_to(0, maximum)
