"""Findings for runs that compare configurations only by the task metric."""

from collections.abc import Iterator
from statistics import fmean

from fedmm_audit.config.variants import UNDEFENDED
from fedmm_audit.reporting.comparisons import get_signed_score, is_significantly_better
from fedmm_audit.reporting.findings.robustness import CORRUPTION_KEYS, has_corruption
from fedmm_audit.reporting.formatting import (
    format_count,
    format_interval,
    format_list,
    format_metric,
    format_number,
    get_baseline_name,
)
from fedmm_audit.reporting.slices import Row
from fedmm_audit.reporting.summary import Configuration, RunSummary, format_names, group_by
from fedmm_audit.scoring.costs import get_metric_sign

Scores = dict[Configuration, Row]


def describe_accuracy(summary: RunSummary) -> Iterator[str]:
    for task in summary.group_by_task():
        scores = {
            config: config.utility for config in task if config.utility and not config.diverged_at
        }
        if not scores or task[0].has_one_class:
            continue
        yield from _describe_ranking(scores)
        # Noise and poisoning have separate findings.
        keys = dict.fromkeys(
            key for config in scores if not has_corruption(config) for key in config.swept
        )
        effects = (
            _describe_sweep_effect(key, scores)
            for key in keys
            if not key.startswith(CORRUPTION_KEYS)
        )
        yield from filter(None, effects)


def _describe_ranking(scores: Scores) -> Iterator[str]:
    best, *others = sorted(scores, key=lambda config: -get_signed_score(scores[config]))
    best_row, metric = scores[best], best.metric
    variant_clause = f", with {format_names([best])}" if others or best.label != UNDEFENDED else ""
    yield (
        f"The {'best ' * bool(others)}{format_metric(metric)} is "
        f"{format_number(best_row.value, metric)} (95% interval "
        f"{format_interval(best_row.ci_low, best_row.ci_high, metric)}){variant_clause}. The "
        f"{get_baseline_name(metric)} scores {format_number(best_row.baseline, metric)}."
    )
    if not others:
        return
    overlapping = [
        config for config in others if not is_significantly_better(best_row, scores[config])
    ]
    support = "Its interval overlaps every other's, so the ranking may be chance"
    if len(overlapping) < len(others):
        support = (
            f"The intervals put it ahead of {len(others) - len(overlapping)} of "
            f"{format_count(len(others), 'other')}"
            + (f", but not of {format_names(overlapping, max_items=2)}" if overlapping else "")
        )
    worst = format_number(scores[others[-1]].value, metric)
    yield f"{support}. The worst is {worst}, with {format_names(others[-1:])}."


def _describe_sweep_effect(key: str, scores: Scores) -> str | None:
    """The effect of the swept `key`, among configurations that are otherwise identical."""
    groups = group_by(
        (config for config in scores if key in config.swept),
        lambda config: (config.variant, *(str(v) for k, v in config.swept.items() if k != key)),
    )
    rows = [
        {str(config.swept[key]): scores[config] for config in group} for group in groups.values()
    ]
    values = max(rows, key=len).keys()
    # Drop incomplete groups: excluding only the diverged configurations would bias the mean.
    rows = [row for row in rows if row.keys() == values]
    if len(values) < 2:
        return None
    means = {value: fmean(row[value].value for row in rows) for value in values}
    metric = next(iter(scores)).metric
    best, *others = ranked = sorted(
        means, key=lambda value: -get_metric_sign(metric) * means[value]
    )
    pairs = [(row[best], row[other]) for row in rows for other in others]
    ahead = sum(is_significantly_better(best_row, other_row) for best_row, other_row in pairs)
    behind = sum(is_significantly_better(other_row, best_row) for best_row, other_row in pairs)
    listed = format_list(
        (f"{format_number(means[v], metric)} with {v}" for v in ranked), max_items=7
    )
    support = "By the intervals, that may be chance"
    if ahead or behind:
        support = (
            f"The intervals put {best} ahead in {ahead or 'none'} of "
            f"{format_count(len(pairs), 'like-for-like comparison')}"
            + f", and behind in {behind}"
            * bool(behind)
        )
    return f"By {key}, mean {format_metric(metric)} is {listed}. {support}."
