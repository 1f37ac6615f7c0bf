"""Findings on each claimed epsilon and its empirical audit."""

from collections.abc import Iterator
from math import isfinite

from fedmm_audit.reporting.formatting import (
    format_count,
    format_epsilon,
    format_epsilon_scope,
    format_list,
    format_metric,
    format_scalar,
)
from fedmm_audit.reporting.slices import Row
from fedmm_audit.reporting.summary import RunSummary, format_names, group_by

_ASSUMPTIONS = {
    "nothing": "assuming nothing",
    "gaussian_tradeoff": "assuming a Gaussian trade-off curve",
    "gaussian_dp": "assuming Gaussian DP",
    "laplace_tradeoff": "assuming a Laplace trade-off curve",
}


def describe_guarantees(summary: RunSummary) -> Iterator[str]:
    bounds = [(config, row) for config in summary.configurations for row in config.epsilons]
    scopes = group_by(
        bounds, lambda b: (b[1].unit, b[1].delta, b[1].observer, isfinite(b[1].value))
    )
    for (unit, delta, observer, finite), group in scopes.items():
        scope = format_epsilon_scope(unit, delta, observer)
        variant_names = format_names([config for config, _ in group])
        values = sorted(row.value for _, row in group)
        extremes = dict.fromkeys(map(format_epsilon, (values[0], values[-1])))
        if not finite:
            yield f"There is no guarantee (ε = ∞) {scope}, for {variant_names}."
        elif len(group) > 4 or len(extremes) == 1:
            yield f"The guarantee {scope}, is ε = {' to '.join(extremes)} for {variant_names}."
        else:
            listed = format_list(
                f"{format_epsilon(row.value)} for {config.label}" for config, row in group
            )
            yield f"The guarantee {scope}, is ε = {listed}."


def format_check_name(row: Row) -> str:
    if row.metric == "epsilon_lower":
        return f"lower bound on ε, {_format_assumption(row)}"
    return format_metric(row.metric).replace("correlation", "correlation across")


def describe_violations(summary: RunSummary) -> Iterator[str]:
    for config in summary.configurations:
        if config.violations:
            evidence = format_list(
                f"the {format_check_name(row)} is {format_scalar(row.value)}, where the claim "
                f"allows {format_scalar(row.baseline)}"
                for row in config.violations
            )
            yield f"The ε that {config.label} claims is not true: {evidence}."


def describe_audits(summary: RunSummary) -> Iterator[str]:
    for config in summary.configurations:
        tested = [row for row in config.audits if row.n]
        bounds = [row for row in tested if row.metric == "epsilon_lower"]
        claims = [row for row in bounds if isfinite(row.baseline)]
        if config.violations or not bounds:
            continue
        measured = format_list(
            f"{row.value:.2f} ({_format_assumption(row)})" for row in claims or bounds
        )
        if claims:
            yield (
                f"An audit did not refute the ε = {format_epsilon(claims[0].baseline)} of "
                f"{config.label}: canaries show that ε is at least {measured}. "
                f"{format_count(len(tested) - len(bounds), 'direct check')} of the mechanism "
                "passed."
            )
        else:
            yield (
                f"No ε is claimed for {format_names([config])}. Canaries show at least {measured}."
            )


def _format_assumption(row: Row) -> str:
    return _ASSUMPTIONS.get(row.assumes, f"assuming {row.assumes}")
