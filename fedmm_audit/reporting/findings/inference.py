"""Findings on membership and attribute inference."""

from collections.abc import Iterator
from math import isfinite

from fedmm_audit.reporting.findings.phrases import describe_cost, describe_undefended_variant
from fedmm_audit.reporting.formatting import (
    capitalize_first,
    format_interval,
    format_metric,
    format_modality,
    format_number,
)
from fedmm_audit.reporting.slices import (
    DIVERGED,
    LEAK,
    NOT_BROKEN,
    UNDECIDED,
    UNTESTED,
    Slice,
    has_only_small_leaks,
)
from fedmm_audit.reporting.summary import Configuration, RunSummary, format_names, group_by
from fedmm_audit.scoring.ranking import allowed_tpr

_MAX_INDIVIDUAL_FINDINGS = 9
_OUTCOMES = {
    LEAK: "leaks",
    NOT_BROKEN: "was not exposed by these attacks",
    UNDECIDED: "is undecided",
    DIVERGED: "is unknown, since training diverged",
    UNTESTED: "could not be tested, for want of candidates of both kinds",
}


def describe_inference(summary: RunSummary) -> Iterator[str]:
    cases = [
        (modality, config, slices)
        for config in summary.configurations
        for modality, slices in config.group_by_modality().items()
        if slices[0].is_inference
    ]
    for modality, modality_cases in group_by(cases, lambda case: case[0]).items():
        subject = format_modality(modality)
        if len(modality_cases) <= _MAX_INDIVIDUAL_FINDINGS:
            yield from (
                _describe_outcome(summary, subject, config, slices)
                for _, config, slices in modality_cases
            )
            continue
        for verdict, group in group_by(modality_cases, lambda c: c[1].get_verdict(c[2])).items():
            variant_names = format_names([config for _, config, _ in group])
            yield f"{capitalize_first(subject)} {_OUTCOMES[verdict]} under {variant_names}."


def _describe_outcome(
    summary: RunSummary, subject: str, config: Configuration, slices: list[Slice]
) -> str:
    verdict, tested = config.get_verdict(slices), [leak for leak in slices if leak.rows]
    prefix = (
        f"Under {config.label}" if config.defended else describe_undefended_variant(summary, config)
    )
    text = f"{prefix}, {subject} {_OUTCOMES[verdict]}{' a little' * has_only_small_leaks(slices)}"
    if not tested or verdict == DIVERGED:
        return f"{text}."
    leak = summary.select_main_leak(slices) or next(s for s in tested if s.is_headline)
    # Prefer an attack with a LEAK verdict to one with a higher but inconclusive estimate.
    row, metric = max(leak.rows, key=lambda row: (row.verdict == LEAK, row.gain)), leak.metric
    baseline_phrase = "labels alone give" if leak.is_attribute else "the baseline scores"
    text += (
        f": {row.attack} reaches {format_metric(metric)} {format_number(row.value, metric)} "
        f"({format_interval(row.ci_low, row.ci_high, metric)}; "
        f"{baseline_phrase} {format_number(row.baseline, metric)})."
    )
    for bound in config.epsilons:
        if leak.modality.endswith(f"{bound.unit}_membership") and isfinite(bound.value):
            observer = "the server" if bound.observer == "server" else "the model's users"
            allowed = float(allowed_tpr(0.01, bound.value, bound.delta))
            limit = f"a TPR of up to {allowed:.3f}" if allowed < 0.999 else "any TPR"
            text += f" For one {bound.unit}, its ε allows {observer} {limit} at 1% FPR."
    from_model = [other for other in leak.rows if other.observer == "model"]
    if from_model and row.observer != "model":
        best = max(from_model, key=lambda other: other.value)
        text += f" From the model alone, {best.attack} reaches {format_number(best.value, metric)}."
    return f"{text} {describe_cost(summary, [config]) if config.defended else ''}".strip()
