"""Robustness of the released model: worst clients, missing modalities and backdoors."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np
from torch import Tensor

from fedmm_audit.adversaries.poisoned_data import resolve_backdoor
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.records import Dataset, RecordOverrides, Records
from fedmm_audit.target.audit_target import AuditTarget
from fedmm_audit.tasks.classification import Classification
from fedmm_audit.tasks.utility import (
    average_estimates,
    build_jackknife_weights,
    compute_worst_tenth,
)


def compute_robustness_rows(
    setup: ExperimentConfig,
    data: Dataset,
    model: AuditTarget,
    models: Tensor,
    predictions: np.ndarray,
) -> Iterator[dict]:
    """Rows for `samples.csv`. `predictions` are those of each of `models` on the test records."""
    if not isinstance(task := model.task, Classification):
        return
    schema, test, records = data.schema, data.test, replace(data, edits=None).open()
    all_targets = schema.targets(records.labels)
    targets, units = all_targets[test], test if data.subjects is None else data.subjects[test]

    def predict_all(inputs: Records, rows: np.ndarray) -> np.ndarray:
        return np.stack([model.predict(weights, inputs, rows) for weights in models])

    def build_row(metric: str, value: float, variance: float, **extra_columns: object) -> dict:
        tested = {"test_variance": variance, "test_units": len(np.unique(units))}
        return {"metric": metric, "value": value} | tested | extra_columns

    honest = [
        client_rows
        for client, client_rows in enumerate(data.clients)
        if client not in data.malicious
    ]
    if honest and setup.train.sharing == "full":
        counts = np.array([all_targets[client_rows].sum(0) for client_rows in honest])
        yield build_row(
            "worst_tenth_accuracy",
            *compute_worst_tenth(task.select_classes(predictions[0]), targets > 0, counts, units),
        )
    for name, lengths in records.lengths.items() if len(schema.modalities) > 1 else ():
        without = replace(records, lengths=records.lengths | {name: np.zeros_like(lengths)})
        labels, weights = records.labels[test], build_jackknife_weights(units)
        scores = average_estimates(
            [task.score_predictions(x, labels, weights) for x in predict_all(without, test)]
        )
        yield build_row("score_without_modality", *scores[schema.metric], modality=name)
    if not (setup.poisoning and setup.poisoning.name == "backdoor"):
        return
    name, target = resolve_backdoor(data, setup.poisoning)
    if (others := targets[:, target] == 0).any():
        triggered = RecordOverrides(records.labels, records.lengths, {name: test[others]})
        triggered_predictions = predict_all(replace(data, edits=triggered).open(), test[others])
        hits, clean_hits = (
            np.mean([task.select_classes(output)[:, target] for output in model_predictions], 0)
            for model_predictions in (triggered_predictions, predictions[:, others])
        )
        unit = np.unique(units[others], return_inverse=True)[1]
        variance = np.square(np.bincount(unit, hits - hits.mean())).sum() / len(hits) ** 2
        yield build_row(
            "backdoor_success",
            float(hits.mean()),
            float(variance),
            baseline=float(clean_hits.mean()),
        )
