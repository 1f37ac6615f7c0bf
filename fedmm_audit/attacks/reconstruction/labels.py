"""Labels that are read off the output layer's gradient, and given to synthetic records."""

from collections.abc import Callable

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.evidence import TINY, GradientBounds, affine_bounds
from fedmm_audit.attacks.reconstruction.gradient_matcher import Unknown
from fedmm_audit.data.records import Records
from fedmm_audit.gradients.batch import gather_batch
from fedmm_audit.tasks.classification import Classification
from fedmm_audit.tasks.regression import Regression
from fedmm_audit.tracing.functional import Mode

_RECORDS_FOR_MEAN_PREDICTION = 128
_RIDGE = 0.01


class LabelReader:
    def __init__(self, weights: Tensor, knowledge: AttackerKnowledge) -> None:
        assert isinstance(knowledge.model.task, Classification | Regression)
        self.model, self.task = knowledge.model, knowledge.model.task
        rows = np.arange(min(len(knowledge.aux), _RECORDS_FOR_MEAN_PREDICTION))
        self.mean_prediction = self.model.predict(weights, knowledge.aux, rows, Mode.REPLAY).mean(0)
        self.output = self.model.output_spec
        self._column_weights: Tensor | None = None
        if self.output and self.output.extract_features:
            batch = gather_batch(self.model.schema, knowledge.aux, [rows]).select_model(0)
            with torch.no_grad():
                named = self.model.layout.split(weights)
                features = self.output.extract_features(named, batch.values, batch.lengths)
            self._column_weights = _fit_constant(features.flatten(0, 1).cpu().double())

    def estimate_counts(self, evidence: GradientBounds, record_count: int) -> np.ndarray:
        """How many records have each class. Auxiliary records stand in for their predictions."""
        if not self.output:
            return self.task.count_labels(self.mean_prediction.astype(float), record_count)
        gradient = affine_bounds([evidence], self.output.affine).estimate[0].double()
        if len(gradient) < len(self.mean_prediction):
            gradient = torch.cat((-gradient, gradient))
        weight, bias = gradient[:, :-1], gradient[:, -1]
        # These sums are roughly proportional to the bias's gradient, and outlast pruning.
        sums = weight.sum(1) if self._column_weights is None else weight @ self._column_weights
        if not self.output.affine.bias:
            if record_count == 1 and not self.model.schema.multi_label and len(weight) > 2:
                # The label's row is minus the sum of the others, which are parallel.
                sums = -weight.norm(dim=1)
            bias = sums
        if record_count == 1 and not self.model.schema.is_regression:
            return self.task.read_label((sums + bias).numpy())
        is_kept = bias != 0
        slope = (sums * bias).sum() / sums[is_kept].square().sum().clamp(min=TINY)
        bias = torch.where(is_kept, bias, slope * sums)
        frequencies = self.task.estimate_frequencies(self.mean_prediction, bias.numpy())
        return self.task.count_labels(frequencies, record_count)


def build_target_unknown(aux: Records, count: int) -> tuple[Unknown, Callable[[Tensor], Tensor]]:
    """Regression targets, in standard deviations of the auxiliary ones, and their encoder."""
    mean, deviation = float(aux.labels.mean()), float(aux.labels.std()) or 1.0
    unknown = Unknown((count, 1), lambda standard: mean + deviation * standard)
    return unknown, lambda targets: (targets - mean) / deviation


def _fit_constant(features: Tensor) -> Tensor:
    """Weights on the layer's inputs whose sum is near 1 for any record, as a bias's input is."""
    gram = features @ features.T
    gram.diagonal().add_(_RIDGE * float(gram.diagonal().mean()) + TINY)
    return features.T @ torch.linalg.solve(gram, features.new_ones(len(features)))
