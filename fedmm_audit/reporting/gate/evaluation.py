"""Evaluation of policy rules. An inconclusive outcome never counts as a pass."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from functools import partial
from math import isfinite, isnan

from fedmm_audit.config.policy import Policy, Rule
from fedmm_audit.limitations import Cause, Limitation, Limitations
from fedmm_audit.reporting.assumptions import list_assumptions
from fedmm_audit.reporting.formatting import (
    describe_limitations,
    format_count,
    format_metric,
    format_modality,
    format_round_band,
    format_scalar,
)
from fedmm_audit.reporting.gate.epsilon_rules import find_unbounded_variants, get_max_delta
from fedmm_audit.reporting.gate.estimates import (
    IncomparableRunsError,
    estimate_interval,
    estimate_regression,
    has_excessive_copy,
)
from fedmm_audit.reporting.gate.matching import select_matching_rows
from fedmm_audit.reporting.run import RESULT_COLUMNS, Run
from fedmm_audit.reporting.slices import Row, find_blocking_limitations, get_round_band, is_leak
from fedmm_audit.reporting.summary import RunSummary, group_by
from fedmm_audit.scoring.intervals import LEVEL, Interval

PASS, FAIL, INCONCLUSIVE, UNTESTED = "pass", "fail", "inconclusive", "untested"
MAX_EVALUATIONS = 3
"""Maximum evaluations of a live run. Each doubles the seeds, and all share one error rate."""
_ALPHA = (1 - LEVEL) / MAX_EVALUATIONS
_UPPER_LIMITS = ("max", "max_over_baseline")
_SAMPLE_SIZE_CAUSES = {Cause.CONTROL_NOT_BROKEN, Cause.TOO_FEW_NONMEMBERS}
_LIMIT_SUFFIXES = {
    "max_over_baseline": " over the baseline",
    "max_regression": " worse than before",
}


@dataclass(frozen=True)
class Check:
    outcome: str
    text: str
    configuration: str = ""
    needs_more_seeds: bool = False
    row: Row = None
    """One of the result rows that the check covers."""


@dataclass(frozen=True)
class RuleResult:
    rule: Rule
    checks: list[Check]

    @property
    def outcome(self) -> str:
        outcomes = {check.outcome for check in self.checks}
        return next(
            (outcome for outcome in (FAIL, INCONCLUSIVE, PASS) if outcome in outcomes), INCONCLUSIVE
        )

    @property
    def reasons(self) -> list[str]:
        """The texts of the checks that determined the outcome, and of the untested ones."""
        kinds = (UNTESTED, PASS) if self.outcome == PASS else (self.outcome, UNTESTED)
        return [check.text for kind in kinds for check in self.checks if check.outcome == kind]


@dataclass(frozen=True)
class GateResult:
    rule_results: list[RuleResult]
    seeds: int
    assumptions: list[str]
    """The assumptions behind the leak rules that passed."""

    @property
    def outcome(self) -> str:
        outcomes = {rule_result.outcome for rule_result in self.rule_results}
        return next(outcome for outcome in (FAIL, INCONCLUSIVE, PASS) if outcome in outcomes)

    @property
    def exit_status(self) -> int:
        return {PASS: 0, FAIL: 1, INCONCLUSIVE: 3}[self.outcome]

    @property
    def needs_more_seeds(self) -> bool:
        checks = (check for result in self.rule_results for check in result.checks)
        return self.outcome == INCONCLUSIVE and any(check.needs_more_seeds for check in checks)


def evaluate_policy(policy: Policy, summary: RunSummary, baseline_run: Run | None) -> GateResult:
    rule_results = [
        RuleResult(rule, list(_check_rule(rule, summary, baseline_run))) for rule in policy.rules
    ]
    passed = {
        check.configuration
        for rule_result in rule_results
        for check in rule_result.checks
        if rule_result.outcome == PASS and check.row and is_leak(check.row)
    }
    assumptions = list_assumptions([config for config in summary.defended if config.name in passed])
    return GateResult(rule_results, len(summary.run.metadata["seeds"]), list(assumptions))


def _check_rule(rule: Rule, summary: RunSummary, baseline_run: Run | None) -> Iterator[Check]:
    unbounded = list(find_unbounded_variants(rule, summary, baseline_run))
    for config in unbounded:
        text = f"{config.name}: it states no such ε, which counts as ∞"
        yield Check(FAIL, text, config.name)
    rows = select_matching_rows(rule, summary.run.results, allow_empty=bool(unbounded))
    for group in group_by(rows[RESULT_COLUMNS].itertuples(index=False), _format_location).values():
        for check in _check_row_group(rule, summary, baseline_run, group):
            yield replace(check, configuration=group[0].configuration, row=group[0])


def _check_row_group(
    rule: Rule, summary: RunSummary, baseline_run: Run | None, group: list[Row]
) -> Iterator[Check]:
    config, location = summary.get_configuration(group[0].configuration), _format_location(group[0])
    if config.violations and rule.metric == "epsilon":
        yield Check(FAIL, f"{location}: the audit refutes this ε")
    if rule.bounds_epsilon and group[0].delta >= (max_delta := get_max_delta(group[0].n)):
        units = format_count(group[0].n, group[0].unit)
        yield Check(FAIL, f"{location}: δ must be below {max_delta:.3g} to protect {units}")
    if config.diverged_at:
        yield _build_inconclusive_check(location, (Limitation(Cause.TRAINING_DIVERGED),))
    tested = [row for row in group if row.n or not isinstance(row.attack, str)]
    if not tested:
        yield _check_untested_row(group[0], summary, location)
        return
    for row in tested:
        for kind, limit in rule.limits.items():
            yield from _check_limit(summary.run, baseline_run, row, kind, limit, len(tested))
    bounds_leak = is_leak(tested[0]) and rule.limits.keys() != {"min"}
    if (
        bounds_leak
        and not config.diverged_at
        and (limitations := find_blocking_limitations(tested))
    ):
        yield _build_inconclusive_check(location, limitations)


def _build_inconclusive_check(location: str, limitations: Limitations) -> Check:
    text = f"{location}: {describe_limitations(limitations)}"
    causes = {limitation.cause for limitation in limitations}
    return Check(INCONCLUSIVE, text, needs_more_seeds=causes <= _SAMPLE_SIZE_CAUSES)


def _format_location(row: Row) -> str:
    parts = [row.configuration]
    if is_leak(row):
        parts += [format_modality(row.modality), format_round_band(*get_round_band(row))]
    elif isinstance(row.modality, str):
        parts.append(f"without {row.modality}")
    elif isinstance(row.observer, str):
        parts.append(f"per {row.unit} at δ = {row.delta:g} against the observer {row.observer}")
    return ", ".join(parts)


def _check_untested_row(row: Row, summary: RunSummary, location: str) -> Check:
    """A band without clients is untested; one whose control has uploads is inconclusive."""
    refused = summary.get_configuration(row.configuration).refused_rounds
    if is_leak(row) and not refused and any(other.n for other in _get_control_rows(row, summary)):
        return Check(INCONCLUSIVE, f"{location}: no usable upload, though the control has some")
    return Check(UNTESTED, f"{location}: untested, since there was nothing to measure")


def _check_limit(
    run: Run, baseline_run: Run | None, row: Row, kind: str, limit: float, attack_count: int
) -> Iterator[Check]:
    location = _format_location(row) + (f", {row.attack}" if isinstance(row.attack, str) else "")
    over_baseline = kind == "max_over_baseline"
    estimate_at_level = partial(estimate_interval, run, row, over_baseline)
    if kind == "max_regression":
        assert baseline_run
        estimate_at_level = partial(estimate_regression, run, baseline_run, row)
    try:
        # Any attack can violate the limit, so apply a Bonferroni correction across attacks.
        interval = estimate_at_level(1 - _ALPHA)
        corrected = estimate_at_level(1 - _ALPHA / attack_count)
    except IncomparableRunsError as reason:
        yield Check(INCONCLUSIVE, f"{location}: not compared, because {reason}")
        return
    sign = -1 if kind == "min" else 1
    text = (
        f"{location}: {_format_estimate(interval, row.metric)}{_LIMIT_SUFFIXES.get(kind, '')}, "
        f"{kind} {limit:g}"
    )
    if min(sign * corrected.low, sign * corrected.high) > sign * limit:
        yield Check(FAIL, text)
    elif (
        kind in _UPPER_LIMITS
        and is_leak(row)
        and has_excessive_copy(run, row, over_baseline, limit)
    ):
        yield Check(FAIL, f"{text}; a record was reconstructed as a near-copy")
    elif isnan(interval.value):
        yield Check(INCONCLUSIVE, f"{location}: some seed has no {format_metric(row.metric)}")
    elif max(sign * interval.low, sign * interval.high) <= sign * limit:
        yield Check(PASS, text)
    elif row.status == "ok" or not is_leak(row) or sign * interval.value > sign * limit:
        # An additional seed would have no pair in the baseline run.
        scope = "in both runs " * (kind == "max_regression")
        yield Check(
            INCONCLUSIVE,
            f"{text}; more seeds {scope}would narrow the interval",
            needs_more_seeds=not scope,
        )


def _format_estimate(interval: Interval, metric: str) -> str:
    text = f"{format_metric(metric)} {format_scalar(interval.value)}"
    if interval.low == interval.high or not isfinite(interval.value):
        return text
    return f"{text} ({format_scalar(interval.low)} to {format_scalar(interval.high)})"


def _get_control_rows(row: Row, summary: RunSummary) -> list[Row]:
    control = summary.get_configuration(summary.get_configuration(row.configuration).control)
    return [
        other
        for leak in control.slices
        if (*leak.round_band, leak.modality, leak.metric)
        == (*get_round_band(row), row.modality, row.metric)
        for other in leak.rows
    ]
