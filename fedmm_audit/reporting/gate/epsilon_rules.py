"""Checks for vacuous guarantees: a missing ε, or a δ that allows publishing whole units."""

from collections.abc import Iterator

from fedmm_audit.config.policy import Rule
from fedmm_audit.reporting.gate.matching import rule_applies_to, select_matching_rows
from fedmm_audit.reporting.run import Run
from fedmm_audit.reporting.summary import Configuration, RunSummary

_MAX_DELTA = 1e-3


def get_max_delta(unit_count: float) -> float:
    """Publishing one unit at random satisfies ε = 0 at δ = 1 / `unit_count`."""
    return min(_MAX_DELTA, 1 / max(1, unit_count))


def find_unbounded_variants(
    rule: Rule, summary: RunSummary, baseline_run: Run | None
) -> Iterator[Configuration]:
    """The defended variants that `rule` applies to, but that report no matching ε."""
    if not rule.bounds_epsilon:
        return

    def list_bounded(run: Run) -> set[str]:
        return set(select_matching_rows(rule, run.results, allow_empty=True)["configuration"])

    bounded = list_bounded(summary.run)
    # An infinite ε is no regression if it was infinite before.
    bounded_before = list_bounded(baseline_run) if baseline_run else set()
    for config in summary.defended:
        # A bound against the server also holds against weaker observers, if it meets the rule.
        is_stronger = rule.filters.get("observer") in ("model", "aggregate") and any(
            row.observer == "server"
            and row.unit == rule.filters.get("unit", row.unit)
            and (rule.max is None or row.value <= rule.max)
            and row.delta < get_max_delta(row.n)
            for row in config.epsilons
        )
        is_missing = (
            rule_applies_to(rule, config) and config.name not in bounded and not is_stronger
        )
        if is_missing and (rule.max is not None or config.name in bounded_before):
            yield config
