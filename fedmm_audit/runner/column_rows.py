"""Aggregates the samples of a tabular modality into rows of `columns.csv`."""

from collections.abc import Iterator
from itertools import groupby

import numpy as np

from fedmm_audit.runner.leak_rows import SLICE, get_slice
from fedmm_audit.scoring.verdicts import measure_leak


def build_column_rows(samples: list[dict]) -> Iterator[dict]:
    """For each slice of `cell_accuracy`, the score of each column."""
    scored = sorted((row for row in samples if "by_column" in row), key=get_slice)
    for key, group in groupby(scored, get_slice):
        rows = list(group)
        is_worst_case = rows[0]["worst_case"]
        seeds = np.array([row["seed"] for row in rows])
        victim_count = len({row["victim"] for row in rows})
        shared = dict(zip(SLICE, key, strict=True)) | {"n": victim_count}
        shared |= {"worst_case": is_worst_case, "round": None if is_worst_case else key[1]}
        for index, (name, *_) in enumerate(rows[0]["by_column"]):
            values, baselines = np.array([row["by_column"][index][1:] for row in rows]).T
            # One column's score is a share of few cells, as that of whole rows is.
            leak = measure_leak("row_match", values, baselines, seeds, victim_count)
            score = dict(zip(("value", "ci_low", "ci_high"), leak.score, strict=True))
            yield shared | score | {"column": name, "baseline": leak.baseline}
