"""Findings on the error rates of a speech recognizer's variants."""

from collections.abc import Iterator

from fedmm_audit.reporting.error_changes import BETTER, NOT_SIGNIFICANT, WORSE, classify_wer_changes
from fedmm_audit.reporting.formatting import (
    format_count,
    format_interval,
    format_list,
    format_number,
    get_baseline_name,
)
from fedmm_audit.reporting.summary import Configuration, RunSummary, format_names, group_by


def describe_error_rates(summary: RunSummary) -> Iterator[str]:
    verdicts, first = classify_wer_changes(summary), summary.configurations[0]
    if not (verdicts and (base := first.utility)):
        return
    yield (
        f"WER is {format_number(base.value, 'wer')} (95% interval "
        f"{format_interval(base.ci_low, base.ci_high, 'wer')}) with {format_names([first])}. "
        f"The {get_baseline_name('wer')} scores {format_number(base.baseline, 'wer')}."
    )
    groups = group_by(verdicts, verdicts.__getitem__)
    significant = [
        f"really {kind} with {format_list(map(_format_change, groups[kind]), max_items=6)}"
        for kind in (WORSE, BETTER)
        if kind in groups
    ]
    outcome = (
        f"WER is {'; and '.join(significant)}"
        if significant
        else "no change in WER is shown to be real"
    )
    yield (
        "Paired with it by seed and test clip, and allowing for "
        f"{format_count(len(verdicts), 'comparison')}, {outcome}."
    )
    if significant and NOT_SIGNIFICANT in groups:
        yield f"The change may be chance with {format_names(groups[NOT_SIGNIFICANT], max_items=8)}."


def _format_change(config: Configuration) -> str:
    row = config.get_cost("wer_change")
    assert row
    return f"{config.label} ({format_number(row.value, 'wer', '+')})"
