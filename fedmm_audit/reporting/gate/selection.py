"""Selection of the lowest-cost variant that meets a policy."""

from dataclasses import dataclass, field

from fedmm_audit.reporting.comparisons import get_signed_score, is_significantly_better
from fedmm_audit.reporting.findings.phrases import describe_cost, list_leak_subjects
from fedmm_audit.reporting.formatting import (
    format_count,
    format_list,
    format_metric,
    format_modality,
    get_baseline_name,
)
from fedmm_audit.reporting.gate.evaluation import FAIL, INCONCLUSIVE, PASS, GateResult, RuleResult
from fedmm_audit.reporting.gate.matching import rule_applies_to
from fedmm_audit.reporting.slices import (
    LEAK,
    NOT_BROKEN,
    UNDECIDED,
    UNTESTED,
    filter_by_verdict,
    get_round_band,
    is_inconclusive,
    is_leak,
    list_undecided_modalities,
)
from fedmm_audit.reporting.summary import Configuration, RunSummary, format_names, group_by

MEETS, FAILS, UNMEASURED, UNCOVERED = "meets", "fails", "not measured", "no leak rule"
_REJECTION_REASONS = {
    FAILS: "a rule fails",
    INCONCLUSIVE: "the evidence is inconclusive",
    UNMEASURED: "a rule finds nothing to measure",
    UNCOVERED: "no rule limits the leakage",
}
_CAVEATS = {
    NOT_BROKEN: "These attacks did not break it, which is no proof of safety.",
    UNTESTED: "No attack tested it.",
}


@dataclass(frozen=True)
class VariantSelection:
    sentences: list[str]
    cheapest: list[Configuration] = field(default_factory=list)
    """At most one for each task."""
    statuses: dict[str, str] = field(default_factory=dict)
    """The policy status, by configuration name."""


NO_POLICY = VariantSelection(
    ["No policy was given, so no variant is recommended. Give one with gate=FILE."]
)
INVALID_POLICY = VariantSelection(
    ["The policy could not be applied, so no variant is recommended."]
)


def select_variants(result: GateResult, summary: RunSummary) -> VariantSelection:
    statuses = {
        config.name: _get_policy_status(result, config) for config in summary.configurations
    }
    cheapest, sentences = [], []
    for task in summary.group_by_task():
        if eligible := [config for config in task if statuses[config.name] == MEETS]:
            best, *others = sorted(eligible, key=_get_cost_sort_key)
            cheapest.append(best)
            sentences.append(_describe_recommendation(summary, best, others))
    if not cheapest:
        by_status = group_by(statuses.values(), lambda status: status)
        counts = (
            f"{_REJECTION_REASONS[kind]} for {format_count(len(by_status[kind]), 'variant')}"
            for kind in _REJECTION_REASONS
            if kind in by_status
        )
        sentences.append(f"No variant is shown to meet the policy: {format_list(counts)}.")
    return VariantSelection(sentences, cheapest, statuses)


def _get_policy_status(result: GateResult, config: Configuration) -> str:
    """The status of `config`, from only the checks that apply to it."""
    rule_results = [
        RuleResult(
            rule_result.rule, [c for c in rule_result.checks if c.configuration == config.name]
        )
        for rule_result in result.rule_results
        if rule_applies_to(rule_result.rule, config)
    ]
    outcomes = {rule_result.outcome for rule_result in rule_results if rule_result.checks}
    if FAIL in outcomes or config.violations:
        return FAILS
    if INCONCLUSIVE in outcomes or config.diverged_at:
        return INCONCLUSIVE
    if not all(rule_result.checks for rule_result in rule_results):
        return UNMEASURED
    if not any(map(_limits_leakage, rule_results)):
        return UNCOVERED
    if any(_bounds_undecided_slice(rule_result, config) for rule_result in rule_results):
        return INCONCLUSIVE
    return INCONCLUSIVE if config.verdict == UNDECIDED and is_inconclusive(config.slices) else MEETS


def _bounds_undecided_slice(rule_result: RuleResult, config: Configuration) -> bool:
    """A loose limit can pass where the verdict, with its narrower margin, is undecided."""
    bounded = {
        (get_round_band(check.row), check.row.modality, check.row.metric)
        for check in rule_result.checks
        if is_leak(check.row)
    }
    return any(
        (s.round_band, s.modality, s.metric) in bounded
        for s in filter_by_verdict(config.slices, UNDECIDED)
    )


def _limits_leakage(rule_result: RuleResult) -> bool:
    """`max_regression` does not: the baseline run may have leaked everything."""
    rule, passed = rule_result.rule, (c.row for c in rule_result.checks if c.outcome == PASS)
    has_upper_limit = rule.max is not None or rule.max_over_baseline is not None
    return has_upper_limit and (rule.metric == "epsilon" or any(map(is_leak, passed)))


def _get_cost_sort_key(config: Configuration) -> tuple[float, float]:
    upload = config.get_cost("upload_bytes")
    return -get_signed_score(config.utility) if config.utility else float(
        "inf"
    ), upload.value if upload else 0


def _describe_recommendation(
    summary: RunSummary, best: Configuration, others: list[Configuration]
) -> str:
    parts = [f"The {'cheapest' if others else 'only'} variant that meets the policy is"]
    parts.append(f"{format_names([best])}.")
    parts += [describe_cost(summary, [best])] * best.defended
    if overlapping := [
        config
        for config in others
        if best.utility
        and config.utility
        and not is_significantly_better(best.utility, config.utility)
    ]:
        score = format_metric(best.metric)
        parts.append(
            f"Its {score} is not clearly better than that of "
            f"{format_names(overlapping, max_items=1)}."
        )
    if best.is_useless:
        parts.append(f"It does no better than the {get_baseline_name(best.metric)}.")
    if best.verdict == LEAK:
        leaks = format_list(list_leak_subjects(summary, best), max_items=4)
        parts.append(f"It still leaks {leaks}, which the policy allows.")
    elif best.verdict == UNDECIDED:
        undecided = format_list(map(format_modality, list_undecided_modalities(best.slices)))
        parts.append(f"It may leak {undecided}, which the policy does not bound.")
    else:
        parts.append(_CAVEATS[best.verdict])
    return " ".join(filter(None, parts))
