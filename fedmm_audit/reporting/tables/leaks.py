"""The tables of verdicts and of what each attack recovered."""

from collections.abc import Iterator

from fedmm_audit.reporting.comparisons import (
    TradeoffPoint,
    compare_at_matched_accuracy,
    group_points_by_modality,
)
from fedmm_audit.reporting.findings.phrases import describe_undecided_slices
from fedmm_audit.reporting.formatting import (
    capitalize_first,
    format_count,
    format_interval,
    format_list,
    format_metric,
    format_modality,
    format_number,
    format_round_band,
    format_scalar,
    format_score,
    get_unit,
)
from fedmm_audit.reporting.slices import (
    LEAK,
    NOT_BROKEN,
    UNDECIDED,
    Slice,
    filter_by_verdict,
    find_blocking_limitations,
)
from fedmm_audit.reporting.summary import Configuration, RunSummary, format_names, group_by
from fedmm_audit.reporting.tables.table import (
    Cell,
    Table,
    build_estimate_cell,
    build_name_cell,
    build_overall_verdict_cell,
    build_table,
    build_utility_cell,
    build_verdict_cell,
    format_header,
)
from fedmm_audit.scoring.costs import get_metric_sign


def build_verdict_tables(summary: RunSummary) -> Iterator[Table]:
    rows = [
        {
            "Variant": build_name_cell(config),
            "Verdict": build_overall_verdict_cell(config, *_list_caveats(config)),
        }
        | {format_header(config.metric): build_utility_cell(config, config.metric)}
        | {
            f"Leak of {format_modality(modality)}": _build_modality_cell(summary, config, slices)
            for modality, slices in config.group_by_modality().items()
        }
        for config in summary.configurations
    ]
    if summary.attacked:
        yield build_table("Verdicts", rows)


def build_attack_tables(summary: RunSummary) -> Iterator[Table]:
    """For each modality, every attack's score at the headline round and band."""
    leaks = [
        (config, leak)
        for config in summary.reconstruction.configurations
        for leak in config.get_headline_slices(summary.headline).values()
    ]
    for (modality, metric), pairs in group_by(
        leaks, lambda p: (p[1].modality, p[1].metric)
    ).items():
        name = format_header(metric) + (f" in{get_unit(metric)}" if get_unit(metric) else "")
        # Empty cells keep the attacks' columns together where some variant lacks one.
        tested = {f"{name}, {row.attack}": Cell() for _, leak in pairs for row in leak.rows}
        rows = [
            {
                "Variant": build_name_cell(config),
                format_header(config.metric): build_utility_cell(config, config.metric),
            }
            | tested
            | {f"{name}, {row.attack}": build_estimate_cell(row) for row in leak.rows}
            | {"Baseline": Cell(format_number(leak.strongest.baseline, metric))}
            | {"n": Cell(format_scalar(leak.strongest.n))}
            | {
                "Verdict on all slices": build_verdict_cell(
                    config, config.group_by_modality()[modality]
                )
            }
            for config, leak in pairs
        ]
        location = format_round_band(*pairs[0][1].round_band)
        yield build_table(f"Leak of {format_modality(modality)} at {location}", rows)


def build_limitation_tables(summary: RunSummary) -> Iterator[Table]:
    """The undecided slices, grouped by the cause of their blocking limitations."""
    blocked = [
        (limitation, config, leak)
        for config in summary.configurations
        for leak in filter_by_verdict(config.slices, UNDECIDED)
        for limitation in find_blocking_limitations(leak.rows)
    ]
    rows = []
    for cause, cases in group_by(blocked, lambda case: case[0].cause).items():
        details = format_list((item.detail for item, *_ in cases if item.detail), max_items=3)
        slices = {
            (config.name, leak.round_band, leak.modality, leak.metric) for _, config, leak in cases
        }
        modalities = format_list(format_modality(leak.modality) for *_, leak in cases)
        variants = format_names(list(dict.fromkeys(config for _, config, _ in cases)))
        rows.append(
            {
                "Limitation": Cell(cause.value),
                "Cause": Cell(capitalize_first(cause.description), (details,) * bool(details)),
                "Slices": Cell(format_scalar(len(slices)), (f"{modalities} under {variants}",)),
                "Remedy": Cell(capitalize_first(cause.remedy)),
            }
        )
    yield build_table("Limitations", rows)


def build_matched_accuracy_tables(summary: RunSummary) -> Iterator[Table]:
    for task in summary.group_by_task():
        score = task[0].metric
        bound = f"{format_header(score)} {'≥' if get_metric_sign(score) > 0 else '≤'}"
        for modality, points in group_points_by_modality(summary, task).items():
            levels = list(compare_at_matched_accuracy(points))
            if levels and len(levels[0][1]) > 1:
                rows = [
                    {"Defense": Cell(family)}
                    | {
                        f"{bound} {level:.2f}": _build_matched_cell(chosen[family])
                        for level, chosen in levels
                    }
                    for family in levels[0][1]
                ]
                metric = format_metric(points[0].leak.metric)
                yield build_table(f"{format_modality(modality)}: {metric}", rows)


def _list_caveats(config: Configuration) -> list[str]:
    if config.verdict != NOT_BROKEN:
        return []
    undecided = len(filter_by_verdict(config.slices, UNDECIDED))
    return ["by these attacks", f"{format_count(undecided, 'slice')} undecided"]


def _build_modality_cell(summary: RunSummary, config: Configuration, slices: list[Slice]) -> Cell:
    leak = summary.select_main_leak(slices) or config.get_headline_slices(summary.headline).get(
        slices[0].modality
    )
    notes = []
    if leak:
        notes += _format_measurements(leak)
        notes += (
            []
            if leak.is_inference or leak.round_band == summary.headline
            else [format_round_band(*leak.round_band)]
        )
    if config.get_verdict(slices) == NOT_BROKEN and (
        undecided := describe_undecided_slices(slices)
    ):
        notes.append(f"undecided: {undecided}")
    elif leaks := filter_by_verdict(slices, LEAK):
        notes.append(
            f"in {len(leaks)} of {format_count(sum(bool(s.rows) for s in slices), 'slice')}"
        )
    if leak and "reidentification" in {s.metric for s in filter_by_verdict(slices, LEAK)} - {
        leak.metric
    }:
        notes.append("also re-identifies")
    return build_verdict_cell(config, slices, *notes)


def _format_measurements(leak: Slice) -> list[str]:
    row, metric = leak.strongest, leak.metric
    return [
        f"{format_metric(metric)} {format_score(row.value, metric)}",
        f"{format_interval(row.ci_low, row.ci_high, metric)}, n = {row.n}",
        f"baseline {format_number(row.baseline, metric)}",
    ]


def _build_matched_cell(point: TradeoffPoint | None) -> Cell:
    if point is None:
        return Cell("no tested setting")
    config = point.configuration
    slices = config.group_by_modality()[point.leak.modality]
    return build_verdict_cell(
        config, slices, *_format_measurements(point.leak), f"variant {build_name_cell(config).text}"
    )
