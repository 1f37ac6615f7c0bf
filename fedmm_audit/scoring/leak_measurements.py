"""The statistics of one slice's samples, and the correction over all slices."""

from collections.abc import Iterator
from dataclasses import dataclass, replace

import numpy as np

from fedmm_audit.limitations import Cause, Limitations, decode_limitations, limit_if
from fedmm_audit.scoring.rank_test import adjust_holm, combine_victims
from fedmm_audit.scoring.ranking import (
    MEMBERSHIP_METRICS,
    Ranking,
    has_enough_nonmembers,
    measure_ranking,
)
from fedmm_audit.scoring.verdicts import Leak, measure_leak, shows_leak


@dataclass(frozen=True)
class LeakMeasurement:
    leak: Leak
    columns: dict
    limitations: Limitations
    p_value: float | None = None
    """Of the rank test, before any correction. Only reconstruction has one."""
    has_near_copy: bool = False


Leaks = dict[tuple, LeakMeasurement]


def apply_rank_tests(families: list[Leaks]) -> list[Leaks]:
    """Holm's correction covers all of them. The metrics of one modality share a test."""
    p_values = {
        (index, key[:-1]): measured.p_value
        for index, leaks in enumerate(families)
        for key, measured in leaks.items()
        if measured.p_value is not None
    }
    adjusted = dict(zip(p_values, adjust_holm(list(p_values.values())), strict=True))

    def apply_test(index: int, key: tuple, measured: LeakMeasurement) -> LeakMeasurement:
        if (p_value := adjusted.get((index, key[:-1]))) is None:
            return measured
        shown = shows_leak(key[-1], measured.leak, p_value, measured.has_near_copy)
        columns = measured.columns | {"p_value": p_value}
        return replace(measured, leak=replace(measured.leak, shown=shown), columns=columns)

    return [
        {key: apply_test(index, key, measured) for key, measured in leaks.items()}
        for index, leaks in enumerate(families)
    ]


def measure_rankings(
    rows: list[dict], attacks: int, has_subjects: bool
) -> Iterator[tuple[str, LeakMeasurement]]:
    """Each ranking metric of one slice's membership or attribute scores."""
    column = {name: np.array([row[name] for row in rows]) for name in rows[0]}
    ranking, baseline_scores = Ranking.from_samples(column), column.get("baseline")
    modality = rows[0]["modality"]
    by_subject = modality == "subject_membership" or (baseline_scores is not None and has_subjects)
    count_columns = _count_victims(rows) | {"unit": "subject" if by_subject else "client"}
    limitations = _collect_limitations(rows)
    for metric in get_ranking_metrics(modality):
        if leak := measure_ranking(metric, ranking, attacks, baseline_scores):
            has_enough = has_enough_nonmembers(ranking, metric)
            leak = replace(leak, shown=leak.shown and has_enough)
            unresolved = limit_if(not has_enough, Cause.TOO_FEW_NONMEMBERS)
            yield metric, LeakMeasurement(leak, count_columns, limitations + unresolved)


def measure_scores(rows: list[dict], attacks: int = 1) -> LeakMeasurement:
    """From one slice's row for each seed and victim."""
    values, baselines, seeds = (
        np.array([row[name] for row in rows]) for name in ("value", "baseline", "seed")
    )
    count_columns, first = _count_victims(rows), rows[0]
    leak = measure_leak(
        first["metric"],
        values,
        baselines,
        seeds,
        count_columns["n"],
        attacks,
        worst_case=first["worst_case"],
    )
    measured = LeakMeasurement(leak, count_columns, _collect_limitations(rows))
    if "rank_score" not in first:
        return measured
    # A client's ranks under several seeds are not independent, so only its first counts.
    ranks = {row["victim"]: row["rank_score"] for row in reversed(rows)}
    has_near_copy = any(row["near_copy"] for row in rows)
    return replace(measured, p_value=combine_victims(ranks.values()), has_near_copy=has_near_copy)


def _count_victims(rows: list[dict]) -> dict:
    probes = sum(row.get("probe", False) for row in rows)
    return {"n": len({row["victim"] for row in rows}), "probes": probes}


def _collect_limitations(rows: list[dict]) -> Limitations:
    cells = dict.fromkeys((row["limitations"], row["limitation_details"]) for row in rows)
    return tuple(limitation for pair in cells for limitation in decode_limitations(*pair))


def get_ranking_metrics(modality: str) -> tuple[str, ...]:
    if modality.startswith("attr_"):
        return ("auc",)
    # Where the unit is a client, none has both members and non-members.
    return MEMBERSHIP_METRICS if modality.endswith("record_membership") else MEMBERSHIP_METRICS[:-1]
