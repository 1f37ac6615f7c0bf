"""Findings on a run's warnings and coverage limits."""

from collections.abc import Iterator

from fedmm_audit.reporting.formatting import (
    format_clients,
    format_count,
    format_list,
    get_baseline_name,
)
from fedmm_audit.reporting.run import ALL_CLIENTS
from fedmm_audit.reporting.slices import UNDECIDED, UNTESTED, filter_by_verdict
from fedmm_audit.reporting.summary import RunSummary, format_names, group_by
from fedmm_audit.reporting.threat import list_untested_goals

_WARNING_COUNTERS = {"saturated_values": "saturated value", "aborted_rounds": "aborted round"}


def describe_divergence(summary: RunSummary, max_items: int = 4) -> Iterator[str]:
    seeds = len(summary.run.metadata["seeds"])
    if diverged := [
        f"{format_names([config])} ("
        + f"{len(config.diverged_at)} of {seeds} seeds, " * (seeds > 1)
        + f"from round {min(config.diverged_at)})"
        for config in summary.configurations
        if config.diverged_at
    ]:
        yield (
            f"Training diverged in {format_list(diverged, max_items)}. "
            "A broken model is no evidence of protection."
        )


def collect_warnings(summary: RunSummary) -> Iterator[str]:
    configurations = summary.configurations
    if any(config.has_one_class for config in configurations):
        yield "The data have one class, so task scores and inferred labels mean nothing."
    # Runs that were stored by earlier versions have none.
    yield from dict.fromkeys(
        line for config in configurations for line in config.data.get("cautions", ())
    )
    useless = [config for config in configurations if config.is_useless and not config.diverged_at]
    for baseline, group in group_by(
        useless, lambda config: get_baseline_name(config.metric)
    ).items():
        yield f"The model does no better than the {baseline} in {format_names(group)}."
    for metric, noun in _WARNING_COUNTERS.items():
        counts = [
            (config, row.value) for config in configurations if (row := config.get_cost(metric))
        ]
        if occurrences := [
            f"{format_count(n, noun)} in {config.label}" for config, n in counts if n
        ]:
            yield f"A training had on average {format_list(occurrences, max_items=4)}."


def describe_coverage_limits(summary: RunSummary) -> Iterator[str]:
    slices = [leak for config in summary.configurations for leak in config.slices]
    tested = [leak for leak in slices if leak.rows]
    if not slices:
        yield "No attack was run on the data, so these results say nothing about its leakage."
    if undecided := filter_by_verdict(tested, UNDECIDED):
        yield (
            f"Of {format_count(len(tested), 'tested slice')} (by variant, round, client size, "
            f"modality and metric), {len(undecided)} stayed undecided and may hide a leak."
        )
    if gaps := list(_describe_untested_slices(summary)):
        yield f"Untested, for want of a victim or an upload: {'; '.join(gaps)}."
    if slices:
        missing = (
            f"Not tried: {format_list(list_untested_goals(summary))}. "
            if list_untested_goals(summary)
            else ""
        )
        yield f"{missing}A stronger attack may recover more."
    if len(summary.run.metadata["seeds"]) == 1:
        yield "With one seed, the intervals hold no variation between runs."


def describe_omissions(summary: RunSummary) -> Iterator[str]:
    """Tests that the settings exclude, and that a reader of the first page might assume."""
    configurations = summary.reconstruction.configurations
    tested = (leak for config in configurations for leak in config.slices if leak.rows)
    if rounds := sorted({leak.round_band[0] for leak in tested if not leak.is_worst_case}):
        plural = "s" * (len(rounds) > 1)
        screened = ", and in the least protected uploads" * any(
            leak.is_worst_case for config in configurations for leak in config.slices
        )
        yield f"Records were sought only at round{plural} {format_list(rounds, 6)}{screened}."
    if not any(config.settings["poisoning"] for config in summary.configurations):
        yield "Poisoning by clients was not tried."


def _describe_untested_slices(summary: RunSummary) -> Iterator[str]:
    # Slices that are untested because training diverged are reported under divergence.
    not_diverged = [config for config in summary.configurations if not config.diverged_at]
    tested_bands = {
        leak.round_band[1]
        for config in summary.configurations
        for leak in config.slices
        if leak.rows
    }
    untested_bands = {
        config: [leak.round_band[1] for leak in filter_by_verdict(config.slices, UNTESTED)]
        for config in not_diverged
    }
    if empty := [
        b
        for bands in untested_bands.values()
        for b in bands
        if b not in {*tested_bands, ALL_CLIENTS}
    ]:
        yield format_clients(*empty)
    if partially_tested := [
        config for config, bands in untested_bands.items() if set(bands) - set(empty)
    ]:
        yield f"some slices of {format_names(partially_tested, max_items=2)}"
