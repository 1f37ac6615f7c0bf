"""How a training's checkpoints are scored and chosen."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.records import Dataset
from fedmm_audit.federation.round import Federation
from fedmm_audit.federation.state import State
from fedmm_audit.runner.robustness import compute_robustness_rows
from fedmm_audit.scoring.costs import get_metric_sign
from fedmm_audit.streams import derive_rng
from fedmm_audit.tasks.utility import average_estimates, build_jackknife_weights

_MAX_EVALUATED_CLIENTS = 32


class Evaluator:
    """Evaluates checkpoints, and keeps the one that does best on dev data, or else the last.

    Under head-only sharing, a score is the mean over the clients' local models.
    """

    def __init__(self, federation: Federation, data: Dataset) -> None:
        self.model, self.records, self.data = federation.model, federation.records, data
        self.curve: list[dict] = []
        self.best_score = -np.inf
        self.chosen: tuple[int, np.ndarray] | None = None
        self.released: State | None = None
        order = derive_rng(federation.seed, "judged clients").permutation(len(data.clients))
        self.sharing = federation.sharing
        self.evaluated_clients = order[:_MAX_EVALUATED_CLIENTS].tolist()

    def get_model_weights(self, state: State) -> Tensor:
        """Return one row of weights per evaluated model."""
        return torch.atleast_2d(self.sharing.starts(state, self.evaluated_clients, state.weights))

    def evaluate_checkpoint(self, round_number: int, state: State) -> bool:
        """False if the model's predictions are not finite."""
        predictions, scores, models = {}, {}, self.get_model_weights(state)
        for split, rows in {"dev": self.data.dev, "test": self.data.test}.items():
            if len(rows):
                predictions[split] = np.stack(
                    [self.model.predict(weights, self.records, rows) for weights in models]
                )
                if not np.isfinite(predictions[split]).all():
                    return False
                scores[split] = self._compute_scores(predictions[split], rows)
        self.curve += [
            {"round": round_number, "split": split, **split_scores}
            for split, split_scores in scores.items()
        ]
        metric = self.data.schema.metric
        selection_score = (
            get_metric_sign(metric) * np.nan_to_num(scores["dev"][metric]) if "dev" in scores else 0
        )
        if selection_score >= self.best_score:
            self.best_score, self.chosen = selection_score, (round_number, predictions["test"])
            self.released = state
        return True

    def compute_extra_rows(self, setup: ExperimentConfig) -> list[dict]:
        """Rows for `samples.csv` on the released model."""
        if not self.chosen or self.released is None:
            return []
        models = self.get_model_weights(self.released)
        return list(compute_robustness_rows(setup, self.data, self.model, models, self.chosen[1]))

    def build_summary(self) -> dict:
        data, task = self.data, self.model.task
        units = data.test if data.subjects is None else data.subjects[data.test]
        # Uses the true labels, so that poisoning does not lower the baseline.
        labels = replace(data, edits=None).open().labels[np.concatenate(data.clients)]
        baseline = task.predict_baseline(labels, len(data.test))
        summary = {
            "curve": self.curve,
            "majority": self._compute_scores(baseline[None], data.test),
            "test_units": len(np.unique(units)),
            "test_unit": "record" if data.subjects is None else "subject",
        }
        if self.chosen is None:
            return summary | {"chosen_round": None, "utility": {}}
        round_number, predictions = self.chosen
        test_labels, weights = self.records.labels[data.test], build_jackknife_weights(units)
        scores = [task.score_predictions(each, test_labels, weights) for each in predictions]
        # Paired differences between variants follow from the jackknife's own values.
        jackknife = {metric: values.tolist() for metric, values in scores[0].items()}
        utility = average_estimates(scores)
        return summary | {"chosen_round": round_number, "utility": utility, "jackknife": jackknife}

    def _compute_scores(self, predictions: np.ndarray, rows: np.ndarray) -> dict[str, float]:
        task, labels = self.model.task, self.records.labels[rows]
        estimates = average_estimates([task.score_predictions(x, labels) for x in predictions])
        return {metric: value for metric, (value, _) in estimates.items()}
