"""From the jobs' results to a run's tables."""

from collections.abc import Iterator
from itertools import groupby, product

import numpy as np
import pandas as pd

from fedmm_audit.config.scenario import Plan
from fedmm_audit.reporting.run import (
    CURVE_COLUMNS,
    PER_COLUMN_COLUMNS,
    RESULT_COLUMNS,
    SAMPLE_COLUMNS,
)
from fedmm_audit.runner.column_rows import build_column_rows
from fedmm_audit.runner.leak_rows import build_leak_rows, get_slice
from fedmm_audit.runner.variant_results import VariantResults
from fedmm_audit.scoring.costs import cost_rows, get_metric_sign
from fedmm_audit.tasks.error_rates import add_rate_changes

_SHARE_OF_UNDEFENDED = 0.9


def build_tables(
    plan: Plan, all_results: list[VariantResults]
) -> tuple[pd.DataFrame, pd.DataFrame, pd.DataFrame, list[dict], pd.DataFrame]:
    """The results, their samples, the learning curves, the examples and the per-column scores."""
    leaks = build_leak_rows(all_results)
    targets = _compute_target_scores(all_results)
    results, samples, curves, examples, column_rows = [], [], [], [], []
    for variant_results in all_results:
        variant = variant_results.variant
        variant_columns = {"variant": variant.label, **variant.swept, "configuration": variant.name}
        summaries, by_seed = cost_rows(
            _add_rate_changes(variant_results, all_results),
            variant_results.data.schema.metric,
            targets[variant_results.data.schema.classes],
        )
        summaries += leaks[variant.name]
        summaries += variant_results.collect_rows("rows")
        results += [variant_columns | row for row in summaries]
        samples += [
            variant_columns | row for row in (*by_seed, *variant_results.collect_rows("samples"))
        ]
        column_rows += [
            variant_columns | row
            for row in build_column_rows(variant_results.collect_rows("samples"))
        ]
        curves += [
            variant_columns
            | {
                "seed": seed,
                "round": point["round"],
                "split": point["split"],
                "metric": metric,
                "value": point[metric],
            }
            for seed, training in variant_results.trainings.items()
            for point, metric in product(training["curve"], training["majority"])
        ]
        if variant_results.data.public if plan.report.examples is None else plan.report.examples:
            examples += [
                {"configuration": variant.name} | row
                for row in _select_examples(variant_results.collect_rows("examples"))
            ]

    swept = list(
        dict.fromkeys(
            key for variant_results in all_results for key in variant_results.variant.swept
        )
    )
    result_table, sample_table, curve_table, column_table = (
        pd.DataFrame(rows, columns=list(dict.fromkeys(["variant", *swept, *columns])), dtype=object)
        for rows, columns in (
            (results, RESULT_COLUMNS),
            (samples, SAMPLE_COLUMNS),
            (curves, CURVE_COLUMNS),
            (column_rows, PER_COLUMN_COLUMNS),
        )
    )
    return result_table, sample_table, curve_table, examples, column_table


def _add_rate_changes(
    variant_results: VariantResults, all_results: list[VariantResults]
) -> dict[int, dict]:
    """On speech, with the changes from the first variant, if that has the same test clips."""
    first = all_results[0]
    is_same_data = (
        first.variant.setup.data == variant_results.variant.setup.data
        and first.data.schema.is_speech
    )
    if variant_results is first or not (is_same_data and variant_results.data.schema.is_speech):
        return variant_results.trainings
    return add_rate_changes(variant_results.trainings, first.trainings)


def _compute_target_scores(all_results: list[VariantResults]) -> dict[tuple[str, ...], float]:
    """For each task, a fixed share of the score of its first variant, the undefended one. An
    error rate is divided by that share."""
    targets: dict[tuple[str, ...], float] = {}
    for variant_results in all_results:
        schema = variant_results.data.schema
        scores = [
            t["utility"][schema.metric][0]
            for t in variant_results.trainings.values()
            if t["utility"]
        ]
        share = _SHARE_OF_UNDEFENDED ** get_metric_sign(schema.metric)
        targets.setdefault(schema.classes, share * float(np.mean(scores or [np.nan])))
    return targets


def _select_examples(examples: list[dict]) -> Iterator[dict]:
    """Yield the best, median and worst example of each slice, to avoid selection bias."""
    drawable = [example for example in examples if example["kind"] != "none"]
    yield from (example for example in drawable if "rank" in example)
    drawable = [example for example in drawable if "rank" not in example]
    for _, group in groupby(sorted(drawable, key=get_slice), get_slice):
        # Among texts that score the same, longer ones show more.
        ranked = sorted(group, key=lambda e: (-e["value"], -len(e.get("recovered", ()))))
        rank_names = {len(ranked) // 2: "median", len(ranked) - 1: "worst", 0: "best"}
        yield from (ranked[index] | {"rank": rank_names[index]} for index in sorted(rank_names))
