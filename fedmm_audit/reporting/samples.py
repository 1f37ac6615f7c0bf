"""Selection of the `samples.csv` rows that a `results.csv` row aggregates."""

import numpy as np
import pandas as pd

from fedmm_audit.reporting.run import Run
from fedmm_audit.reporting.slices import Row, is_leak
from fedmm_audit.scoring.ranking import MEMBERSHIP_METRICS

_SLICE = ("configuration", "attack", "round", "victims", "modality")


def select_samples(run: Run, row: Row) -> pd.DataFrame:
    ranked = is_leak(row) and row.metric in MEMBERSHIP_METRICS
    filters = {key: getattr(row, key) for key in _SLICE}
    filters["metric"] = "score" if ranked else row.metric
    if is_leak(row):
        filters["worst_case"] = row.worst_case
        if row.worst_case:
            del filters["round"]
    if not np.isnan(row.delta):
        filters |= {"unit": row.unit, "observer": row.observer}
    matches = [
        run.samples[column].isna() if pd.isna(value) else run.samples[column] == value
        for column, value in filters.items()
    ]
    return run.samples[np.all(matches, axis=0)]
