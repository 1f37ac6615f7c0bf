"""Shared phrases on leaking modalities, scores, undecided slices and costs."""

from collections.abc import Callable

from fedmm_audit.data.records import LABELS
from fedmm_audit.reporting.comparisons import is_significantly_better
from fedmm_audit.reporting.formatting import (
    capitalize_first,
    describe_rounds,
    format_bytes,
    format_clients,
    format_interval,
    format_list,
    format_metric,
    format_modality,
    format_number,
    format_range,
    format_round_band,
    format_score,
    get_unit,
)
from fedmm_audit.reporting.slices import (
    DIVERGED,
    LEAK,
    NOT_BROKEN,
    UNDECIDED,
    UNTESTED,
    Row,
    Slice,
    filter_by_verdict,
)
from fedmm_audit.reporting.summary import Configuration, RunSummary, format_names, group_by

_MIN_RELATIVE_CHANGE = 0.1


def describe_leaks(
    summary: RunSummary, config: Configuration, intervals: bool = False, max_items: int = 8
) -> str:
    parts = []
    for leak in summary.select_main_leaks(config):
        row, metric = leak.strongest, leak.metric
        text, notes = format_leak_subject(config, leak), ["a small leak"] * leak.is_small
        if leak.modality != LABELS:
            text += f" at {format_metric(metric)} {format_score(row.value, metric)}"
            if intervals and row.n > 1:
                notes.append(f"95% interval {format_interval(row.ci_low, row.ci_high, metric)}")
            notes += ["one victim"] * (row.n == 1)
            notes.append(f"baseline {format_number(row.baseline, metric)}")
        if not leak.is_inference and leak.round_band != summary.headline:
            notes.append(format_round_band(*leak.round_band))
        parts.append(_append_notes(text, notes))
    return format_list(parts, max_items)


def describe_scores(
    summary: RunSummary, group: list[Configuration], skip_leaks: bool = False
) -> str:
    """The headline scores, regardless of verdict. Several variants give a range."""
    slices = (
        leak
        for config in group
        for modality, leak in config.get_headline_slices(summary.headline).items()
        if modality != LABELS
        and not (skip_leaks and filter_by_verdict(config.group_by_modality()[modality], LEAK))
    )
    scores = format_list(
        f"{format_modality(modality)} at {format_metric(metric)} "
        f"{format_range((leak.strongest.value for leak in leaks), metric)}{get_unit(metric)} "
        f"(baseline {format_range((leak.strongest.baseline for leak in leaks), metric)})"
        for (modality, metric), leaks in group_by(slices, lambda s: (s.modality, s.metric)).items()
    )
    opening = "Without a shown leak, the" if skip_leaks else "The"
    return f" {opening} attacks score {scores}." * bool(scores)


def list_leak_subjects(summary: RunSummary, config: Configuration) -> list[str]:
    return [format_leak_subject(config, leak) for leak in summary.select_main_leaks(config)]


def describe_group_leaks(summary: RunSummary, group: list[Configuration]) -> str:
    """Each modality, how many variants of `group` leak it, and their scores if comparable."""
    leaks = (
        (format_leak_subject(config, leak), leak)
        for config in group
        for leak in summary.select_main_leaks(config)
    )
    parts = []
    for subject, pairs in group_by(leaks, lambda pair: pair[0]).items():
        slices = [leak for _, leak in pairs]
        notes = [f"in {len(slices)} of {len(group)}"] * (len(slices) < len(group))
        notes += ["a small leak"] * all(leak.is_small for leak in slices)
        metric = slices[0].metric
        is_uniform = len({(leak.metric, leak.round_band) for leak in slices}) == 1
        if is_uniform and slices[0].modality != LABELS:
            scores = format_range((leak.strongest.value for leak in slices), metric)
            subject += f" at {format_metric(metric)} {scores}{get_unit(metric)}"
            notes.append(f"baseline {format_range((s.strongest.baseline for s in slices), metric)}")
            notes += [format_round_band(*slices[0].round_band)] * (
                slices[0].round_band != summary.headline
            )
        parts.append(_append_notes(subject, notes))
    return format_list(parts)


def format_leak_subject(config: Configuration, leak: Slice) -> str:
    name = format_modality(leak.modality) + " features" * config.is_frozen(leak.modality)
    return "the cohort's " * config.is_scored_on_cohort(leak) + name


def _append_notes(text: str, notes: list[str]) -> str:
    return f"{text} ({'; '.join(notes)})" if notes else text


def describe_undefended_variant(summary: RunSummary, config: Configuration) -> str:
    """A sentence prefix that names the variant if several are undefended."""
    several = len(summary.configurations) - len(summary.defended) > 1
    return "Without a defense" + f", in {format_names([config])}" * several


def describe_remaining_modalities(summary: RunSummary, group: list[Configuration]) -> str:
    """The modalities without a detected leak, so that omission does not imply protection."""
    by_verdict: dict[str, list[str]] = {UNDECIDED: [], UNTESTED: [], NOT_BROKEN: [], LEAK: []}
    for config in group:
        for modality, slices in config.group_by_modality().items():
            verdict = config.get_verdict(slices)
            by_verdict[UNDECIDED if verdict == DIVERGED else verdict].append(
                format_modality(modality)
            )
    text = "".join(
        f" {capitalize_first(verdict)}{' in some' * (len(group) > 1)}: "
        f"{format_list(by_verdict[verdict])}."
        for verdict in (UNDECIDED, UNTESTED)
        if by_verdict[verdict]
    )
    if len(group) == 1 and by_verdict[NOT_BROKEN]:
        text += (
            f" No leak of {format_list(by_verdict[NOT_BROKEN])} was found where it could be "
            "decided."
        )
    return text + describe_scores(summary, group, skip_leaks=True)


def describe_other_round_bands(summary: RunSummary, config: Configuration) -> str:
    """The headline band's scores in the last attacked round, and the other bands that leak."""
    if summary.headline is None:
        return ""
    first, band = summary.headline
    last, text = max(leak.round_band[0] for leak in config.slices), ""
    last_round_scores = [
        f"{modality} {format_score(leak.strongest.value, leak.metric)} (baseline "
        f"{format_number(leak.strongest.baseline, leak.metric)}"
        f"{'' if leak.verdict == LEAK else ', undecided'})"
        for modality, leak in config.get_headline_slices((last, band)).items()
        if modality != LABELS
    ]
    if last != first and last_round_scores:
        text += f" At round {last} the scores are {format_list(last_round_scores)}."
    if bands := [
        leak.round_band[1]
        for leak in filter_by_verdict(config.slices, LEAK)
        if leak.round_band[1] != band
    ]:
        text += f" Leaks also show for {format_clients(*bands)}."
    return text


def describe_undecided_slices(slices: list[Slice]) -> str:
    """The undecided slices: by round and band for a primary metric, otherwise by metric."""
    parts = []
    for modality, group in group_by(slices, lambda s: s.modality).items():
        name, undecided = format_modality(modality), filter_by_verdict(group, UNDECIDED)
        if undecided and len(undecided) == len(group) - len(filter_by_verdict(group, UNTESTED)):
            parts.append(f"{name} throughout")
        elif undecided:
            first = [s for s in undecided if s.is_headline]
            rest = [format_metric(s.metric) for s in undecided if not s.is_headline]
            if group[0].is_inference:
                first, rest = [], [format_metric(s.metric) for s in undecided]
            details = [f"for {_format_round_bands(first)}"] if first else []
            details += [f"by {format_list(rest)}"] if rest else []
            parts.append(f"{name} {', and '.join(details)}")
    return "; ".join(parts)


def _format_round_bands(slices: list[Slice]) -> str:
    rounds = group_by(slices, lambda leak: leak.round_band[0])
    bands = {
        number: tuple(dict.fromkeys(s.round_band[1] for s in group))
        for number, group in rounds.items()
    }
    return format_list(
        f"{format_clients(*shared)} at {describe_rounds(numbers)}"
        for shared, numbers in group_by(bands, bands.__getitem__).items()
    )


def describe_cost(summary: RunSummary, group: list[Configuration]) -> str:
    metric = group[0].metric
    group = [config for config in group if config.task == group[0].task]
    scores = _pair_with_controls(summary, group, lambda config: config.utility)
    if not scores or group[0].has_one_class:
        return ""
    defended, undefended = (
        format_range((row.value for row in side), metric) for side in zip(*scores, strict=True)
    )
    text = (
        f"{capitalize_first(format_metric(metric))} is {defended} against {undefended} undefended"
    )
    losses = sum(
        is_significantly_better(control_row, config_row) for config_row, control_row in scores
    )
    notes = ["a clear loss" + f" in {losses}" * (losses < len(scores))] * bool(losses)
    compared = [*group, *(summary.get_configuration(config.control) for config in group)]
    notes += ["scored before any divergence"] * any(config.diverged_at for config in compared)
    text = _append_notes(text, notes)
    uploads = _pair_with_controls(summary, group, lambda config: config.get_cost("upload_bytes"))
    if any(abs(a.value - b.value) > _MIN_RELATIVE_CHANGE * b.value for a, b in uploads):
        defended_size, undefended_size = (
            " to ".join(
                dict.fromkeys(format_bytes(end(row.value for row in side)) for end in (min, max))
            )
            for side in zip(*uploads, strict=True)
        )
        text += f"; an upload takes {defended_size} instead of {undefended_size}"
    return text + "."


def _pair_with_controls(
    summary: RunSummary, group: list[Configuration], get_row: Callable[[Configuration], Row | None]
) -> list[tuple[Row, Row]]:
    pairs = (
        (get_row(config), get_row(summary.get_configuration(config.control))) for config in group
    )
    return [
        (config_row, control_row) for config_row, control_row in pairs if config_row and control_row
    ]
