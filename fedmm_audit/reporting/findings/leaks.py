"""Findings on leakage, with and without each defense."""

from collections import Counter
from collections.abc import Iterator
from dataclasses import replace

from fedmm_audit.data.records import LABELS
from fedmm_audit.reporting.comparisons import find_unreduced_leaks
from fedmm_audit.reporting.findings.phrases import (
    describe_cost,
    describe_group_leaks,
    describe_leaks,
    describe_other_round_bands,
    describe_remaining_modalities,
    describe_scores,
    describe_undecided_slices,
    describe_undefended_variant,
)
from fedmm_audit.reporting.formatting import (
    format_count,
    format_interval,
    format_list,
    format_metric,
    format_modality,
    format_number,
    format_round_band,
    format_score,
)
from fedmm_audit.reporting.slices import (
    DIVERGED,
    LEAK,
    NOT_BROKEN,
    UNDECIDED,
    UNTESTED,
    filter_by_verdict,
    find_blocking_limitations,
    list_undecided_modalities,
)
from fedmm_audit.reporting.summary import Configuration, RunSummary, format_names, group_by

_MAX_INDIVIDUAL_FINDINGS = 3
_MAX_FAMILIES = 10
_OUTCOMES = {
    LEAK: ("still leaks", "still leak"),
    NOT_BROKEN: ("was not broken by these attacks", "were not broken by these attacks"),
    UNDECIDED: ("is undecided", "are undecided"),
    DIVERGED: ("diverged", "diverged"),
    UNTESTED: ("was not tested by any attack", "were not tested by any attack"),
}


def summarize_verdicts(summary: RunSummary) -> Iterator[str]:
    defended = summary.defended if summary.attacked else []
    counts = Counter(config.verdict for config in defended)
    if len(defended) > 1 and counts[LEAK] == len(defended):
        every = "both" if len(defended) == 2 else f"all {len(defended)}"
        yield f"No defense stopped the leak: {every} defended variants still leak."
    elif len(defended) > 1:
        parts = (
            f"{counts[verdict]} {forms[counts[verdict] > 1]}"
            for verdict, forms in _OUTCOMES.items()
            if counts[verdict]
        )
        yield f"Of {len(defended)} defended variants, {format_list(parts)}."


def describe_undefended_leaks(summary: RunSummary) -> Iterator[str]:
    controls = [
        config for config in summary.configurations if not config.defended and config.slices
    ]
    leaking = [config for config in controls if config.verdict == LEAK]
    if leaking:
        config = leaking[0]
        location = f" ({format_round_band(*summary.headline)})" if summary.headline else ""
        yield (
            f"{describe_undefended_variant(summary, config)}, the server recovers from one "
            f"update{location}: {describe_leaks(summary, config, intervals=True)}."
            f"{describe_remaining_modalities(summary, [config])}"
            f"{describe_other_round_bands(summary, config)}"
        )
    for others in group_by(
        leaking[1:],
        lambda config: frozenset(leak.modality for leak in summary.select_main_leaks(config)),
    ).values():
        yield (
            f"Also without a defense, {format_names(others)} leaked "
            f"{describe_group_leaks(summary, others)}."
        )
    if without_leak := [
        config for config in controls if config.verdict not in (LEAK, DIVERGED, UNTESTED)
    ]:
        yield (
            f"No leak was proven even without a defense, in {format_names(without_leak)}."
            f"{describe_scores(summary, without_leak)} They were too weak or had too few victims, "
            "so their failure against a defense proves nothing."
        )
    if untested := [config for config in controls if config.verdict == UNTESTED]:
        yield f"No upload was attacked in {format_names(untested)}, so its leakage is unknown."


def describe_defenses(summary: RunSummary) -> Iterator[str]:
    """One sentence for each defense, or else for each family, or else for each verdict."""
    defended = summary.defended
    is_individual = len(defended) <= _MAX_INDIVIDUAL_FINDINGS
    groups = group_by(
        defended, lambda config: (config.verdict, config.name if is_individual else config.family)
    )
    if len(groups) > _MAX_FAMILIES:
        groups = group_by(defended, lambda config: (config.verdict, ""))
    for group in groups.values():
        yield f"{_describe_outcome(summary, group)} {describe_cost(summary, group)}".strip()


def describe_worst_cases(summary: RunSummary) -> Iterator[str]:
    for config in summary.configurations:
        if not (config.screening and config.screening["outliers"]):
            continue
        slices = [leak for leak in config.slices if leak.is_worst_case]
        focused = replace(summary, headline=slices[0].round_band if slices else None)
        leaks = describe_leaks(focused, replace(config, slices=slices))
        yield (
            f"Under {config.label}, {config.screening['outliers']:,} of "
            f"{config.screening['uploads']:,} uploads were protected markedly less than the median "
            "or the attacked ones. "
            + (
                f"The worst of them leak {leaks}."
                if leaks
                else "No leak was shown on the worst of them."
            )
        )


def describe_unreduced_leaks(summary: RunSummary) -> Iterator[str]:
    fully_unreduced, changes, partly_unreduced = [], [], []
    for config in summary.configurations:
        unreduced = find_unreduced_leaks(summary, config) if config.defended else {}
        if unreduced and unreduced.keys() == config.get_headline_slices(summary.headline).keys() - {
            LABELS
        }:
            modality, (metric, change) = next(iter(unreduced.items()))
            fully_unreduced.append(config)
            changes.append(
                f"{format_score(change.value, metric, '+')} in {format_modality(modality)} "
                f"({format_interval(change.low, change.high, metric)})"
            )
        else:
            partly_unreduced += [(modality, config) for modality in unreduced]
    if fully_unreduced and summary.headline:
        variant_names = format_names(fully_unreduced, max_items=8)
        detail = f" Victim by victim, the change is {format_list(changes)}."
        yield (
            f"{variant_names} leak{'s' * (len(fully_unreduced) == 1)} as much as no defense at "
            f"{format_round_band(*summary.headline)}."
            f"{detail * (len(fully_unreduced) <= _MAX_INDIVIDUAL_FINDINGS)}"
        )
    if partly_unreduced:
        clauses = (
            f"{modality} leaks as much as with no defense under "
            f"{format_names([config for _, config in pairs])}"
            for modality, pairs in group_by(partly_unreduced, lambda pair: pair[0]).items()
        )
        yield f"The {'; the '.join(clauses)}."


def describe_missed_leaks(summary: RunSummary) -> Iterator[str]:
    """Leaks that an attack misses because it ignores the defense."""
    missed = [
        (config, leak, row)
        for config in summary.configurations
        for leak in filter_by_verdict(config.get_headline_slices(summary.headline).values(), LEAK)
        for row in leak.rows
        if config.defended
        and row.defense_aware is False
        and row.verdict != LEAK
        and not leak.is_small
        if row.gain < leak.margin
    ]
    for attack, cases in group_by(missed, lambda case: case[2].attack).items():
        config, leak, row = cases[0]
        control = (
            summary.get_configuration(config.control)
            .get_headline_slices(summary.headline)
            .get(leak.modality)
        )
        breaks_control = control and any(
            r.attack == attack and r.verdict == LEAK for r in control.rows
        )
        yield (
            f"The {attack} attack, unaware of the defense here, would have misled: it misses leaks "
            f"under {format_names([case[0] for case in cases])}. On "
            f"{format_modality(leak.modality)} under {config.label} it scores "
            f"{format_metric(leak.metric)} {format_score(row.value, leak.metric)}, where "
            f"{leak.strongest.attack} reaches {format_score(leak.strongest.value, leak.metric)}."
            + ("" if breaks_control else " It shows no leak there without a defense either.")
        )


def describe_malicious_attacks(summary: RunSummary) -> Iterator[str]:
    """The scores of malicious-server attacks, compared with honest-but-curious ones."""
    malicious = [a["label"] for a in summary.run.attacks if a["malicious_server"]]
    for config in summary.configurations if malicious else []:
        leak = next(
            (
                s
                for s in config.get_headline_slices(summary.headline).values()
                if s.modality != LABELS
            ),
            None,
        )
        if config.defended and leak:
            scores = format_list(
                f"{format_score(row.value, leak.metric)} by {row.attack} "
                f"({'forged model' if row.attack in malicious else 'honest-but-curious'}; "
                f"baseline {format_number(row.baseline, leak.metric)})"
                for row in leak.rows
            )
            subject = f"{format_modality(leak.modality)} reaches {format_metric(leak.metric)}"
            yield f"Under {config.label}, {subject} {scores}."
        if config.refused_rounds:
            yield (
                f"Under {config.label}, clients aborted "
                f"{format_count(config.refused_rounds, 'round')} in which the server sent them "
                "different models."
            )


def _describe_outcome(summary: RunSummary, group: list[Configuration]) -> str:
    verdict, several = group[0].verdict, len(group) > 1
    variant_names = format_names(group)
    if len(group) > 6:
        variant_names = (
            f"{len(group)} settings of "
            f"{format_list((config.family for config in group), max_items=8)}"
        )
    opening = f"{variant_names} {_OUTCOMES[verdict][several]}"
    if verdict == LEAK:
        leaks = (
            describe_group_leaks(summary, group) if several else describe_leaks(summary, group[0])
        )
        return f"{opening} {leaks}.{describe_remaining_modalities(summary, group)}"
    if verdict == DIVERGED:
        return f"{opening}, so the attacks' failure proves nothing."
    scores = describe_scores(summary, group)
    if verdict == UNDECIDED:
        reasons = format_list(map(_explain_undecided, group))
        return f"{opening}: no leak was shown, but {reasons}.{scores}"
    undecided = describe_undecided_slices([leak for config in group for leak in config.slices])
    return f"{opening}.{scores}" + (f" Still undecided: {undecided}." if undecided else "")


def _explain_undecided(config: Configuration) -> str:
    if any(leak.exceeds_margin and leak.is_headline for leak in config.slices):
        return "some estimates point to one"
    undecided_modalities = list_undecided_modalities(config.slices)
    causes = Counter(
        limitation.cause
        for leak in filter_by_verdict(config.slices, UNDECIDED)
        if leak.modality in undecided_modalities and leak.is_headline
        for limitation in find_blocking_limitations(leak.rows)
    )
    if causes:
        return causes.most_common(1)[0][0].description
    if filter_by_verdict(config.slices, NOT_BROKEN):
        return f"none was ruled out for {format_list(map(format_modality, undecided_modalities))}"
    return "the intervals are too wide to rule one out"
