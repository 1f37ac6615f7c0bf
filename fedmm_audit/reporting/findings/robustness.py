"""Findings on the utility cost of noise and poisoning."""

from collections.abc import Iterator

from fedmm_audit.reporting.comparisons import is_significantly_better
from fedmm_audit.reporting.formatting import (
    capitalize_first,
    format_list,
    format_metric,
    format_number,
)
from fedmm_audit.reporting.summary import Configuration, RunSummary, group_by

_MAX_LISTED = 8
_RATES = ("missing_modality", "missing_label", "label_error")
CORRUPTION_KEYS = ("noise", "poisoning")


def has_corruption(config: Configuration) -> bool:
    return any(map(config.settings["noise"].get, _RATES)) or bool(config.settings["poisoning"])


def find_clean_configuration(summary: RunSummary, config: Configuration) -> Configuration | None:
    """The same configuration without noise or poisoning, or else with any aggregator."""

    def get_other_settings(other: Configuration, aggregator: bool) -> dict:
        train = {
            k: v for k, v in other.settings["train"].items() if aggregator or k != "aggregator"
        }
        return {k: v for k, v in other.settings.items() if k not in CORRUPTION_KEYS} | {
            "train": train
        }

    clean = [
        other
        for other in summary.configurations
        if not (has_corruption(other) or other.diverged_at)
    ]
    matches = (
        o
        for exact in (True, False)
        for o in clean
        if get_other_settings(o, exact) == get_other_settings(config, exact)
    )
    return next(matches, None)


def describe_robustness(summary: RunSummary) -> Iterator[str]:
    not_diverged = [
        config for config in summary.configurations if config.utility and not config.diverged_at
    ]
    corrupted = list(filter(has_corruption, not_diverged))
    for (_, reference), group in group_by(
        corrupted, lambda config: (config.variant, find_clean_configuration(summary, config))
    ).items():
        metric, parts = group[0].metric, []
        for config in group:
            assert config.utility
            is_worse = (
                reference
                and reference.utility
                and is_significantly_better(reference.utility, config.utility)
            )
            score = format_number(config.utility.value, metric) + " (a clear loss)" * bool(is_worse)
            parts.append(f"{score} with {config.label}")
        text = f"{capitalize_first(format_metric(metric))} is {format_list(parts, _MAX_LISTED)}"
        if reference and reference.utility:
            text += (
                f", against {format_number(reference.utility.value, metric)} with no noise or "
                "poisoning"
            )
        yield f"{text}."
    for config in not_diverged:
        if row := config.get_cost("backdoor_success"):
            yield (
                f"Under {config.label}, the trigger turns {row.value:.1%} of other test records "
                f"into the target class ({row.ci_low:.1%} to {row.ci_high:.1%}); without the "
                f"trigger, {row.baseline:.1%} get that class."
            )
