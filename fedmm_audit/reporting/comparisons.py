"""Comparing configurations: with their controls, and with each other at equal accuracy."""

from collections.abc import Iterable, Iterator
from math import ceil, floor
from typing import NamedTuple

import pandas as pd

from fedmm_audit.data.records import LABELS
from fedmm_audit.reporting.samples import select_samples
from fedmm_audit.reporting.slices import LEAK, Row, Slice
from fedmm_audit.reporting.summary import Configuration, RunSummary, group_by
from fedmm_audit.scoring.costs import get_metric_sign
from fedmm_audit.scoring.intervals import Interval, over_victims

_FRACTIONS_OF_BEST = (0.95, 0.85, 0.7)


class TradeoffPoint(NamedTuple):
    """A configuration's utility, and its leak of one modality at the headline round and band."""

    configuration: Configuration
    utility: Row
    leak: Slice

    @property
    def gain(self) -> float:
        return self.leak.strongest.gain

    @property
    def is_comparable(self) -> bool:
        """False if training diverged or no attack was defense-aware, since both understate a
        leak."""
        aware = any(row.defense_aware is True for row in self.leak.rows)
        return aware and not self.configuration.diverged_at


def group_points_by_modality(
    summary: RunSummary, task: list[Configuration]
) -> dict[str, list[TradeoffPoint]]:
    points = (
        TradeoffPoint(config, config.utility, leak)
        for config in task
        for modality, leak in config.get_headline_slices(summary.headline).items()
        if config.utility and modality != LABELS
    )
    return group_by(points, lambda point: point.leak.modality)


def compute_pareto_front(points: Iterable[TradeoffPoint]) -> list[TradeoffPoint]:
    """The points that are not dominated in utility and leakage, by descending utility."""
    front: list[TradeoffPoint] = []
    for point in sorted(points, key=lambda point: (-get_signed_score(point.utility), point.gain)):
        if point.is_comparable and (not front or point.gain < front[-1].gain):
            front.append(point)
    return front


def compare_at_matched_accuracy(
    points: list[TradeoffPoint],
) -> Iterator[tuple[float, dict[str, TradeoffPoint | None]]]:
    """For each utility level, each family's point of minimum leakage that reaches it, or None."""
    points = [point for point in points if point.is_comparable]
    if not points:
        return
    best = max((point.utility for point in points), key=get_signed_score)
    families = group_by(points, lambda point: point.configuration.family)
    sign = get_metric_sign(best.metric)
    levels = (
        floor(100 * fraction * best.value) if sign > 0 else ceil(100 * best.value / fraction)
        for fraction in _FRACTIONS_OF_BEST
    )
    for level in dict.fromkeys(hundredths / 100 for hundredths in levels):
        # Skip levels that the task's baseline already reaches.
        if sign * level > sign * best.baseline:
            yield (
                level,
                {
                    name: _find_min_leakage_point(members, sign * level)
                    for name, members in families.items()
                },
            )


def _find_min_leakage_point(
    points: list[TradeoffPoint], min_signed_score: float
) -> TradeoffPoint | None:
    eligible = (point for point in points if get_signed_score(point.utility) >= min_signed_score)
    return min(
        eligible, key=lambda point: (point.gain, -get_signed_score(point.utility)), default=None
    )


def find_unreduced_leaks(
    summary: RunSummary, config: Configuration
) -> dict[str, tuple[str, Interval]]:
    """The modalities that leak within the margin of their control at the headline round and band,
    each with its metric and the difference, paired by seed and victim."""
    control = summary.get_configuration(config.control)
    control_slices, unreduced = control.get_headline_slices(summary.headline), {}
    for modality, leak in config.get_headline_slices(summary.headline).items():
        incomparable = modality == LABELS or config.is_scored_on_cohort(leak)
        if (
            incomparable
            or modality not in control_slices
            or LEAK not in (leak.verdict, control_slices[modality].verdict)
        ):
            continue
        differences = (
            _get_victim_scores(summary, leak)
            - _get_victim_scores(summary, control_slices[modality])
        ).dropna()
        if len(differences):
            seeds, victims = (differences.index.get_level_values(level) for level in (0, 1))
            difference = over_victims(differences.to_numpy(), seeds.to_numpy(), victims.nunique())
            if difference.value > -leak.margin and leak.exceeds_margin:
                unreduced[modality] = leak.metric, difference
    return unreduced


def _get_victim_scores(summary: RunSummary, leak: Slice) -> pd.Series:
    """The strongest attack's scores, indexed by seed and victim."""
    return select_samples(summary.run, leak.strongest).groupby(["seed", "victim"])["value"].mean()


def get_signed_score(row: Row) -> float:
    """The task metric's value, signed so that higher is better."""
    return get_metric_sign(row.metric) * row.value


def is_significantly_better(first: Row, second: Row) -> bool:
    """Whether the confidence intervals are disjoint and `first` is the better score."""
    if get_metric_sign(first.metric) < 0:
        first, second = second, first
    return first.ci_low > second.ci_high
