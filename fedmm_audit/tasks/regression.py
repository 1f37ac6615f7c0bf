"""Regression of one number, with squared error."""

from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.tasks.task import Lengths, Task
from fedmm_audit.tasks.utility import compute_regression_utility

_MIN_SQUARED_ERROR = 1e-12


class Regression(Task):
    """Where attacks handle a count for each class, they handle the sum of the targets here."""

    def generate_labels(self, count: int) -> np.ndarray:
        return np.linspace(-1, 2, count, dtype=np.float32)

    def expand_logits(self, output: Tensor) -> Tensor:
        return output[:, None] if output.dim() == 1 else output

    def compute_losses(self, logits: Tensor, targets: Tensor, lengths: Lengths) -> Tensor:
        return (logits - targets).square().sum(-1)

    def decode_logits(self, logits: Tensor, lengths: Lengths) -> Sequence:
        return list(logits.numpy())

    def compute_confidences(
        self, logits: Tensor, labels: np.ndarray, lengths: Lengths
    ) -> np.ndarray:
        """The negative log of the loss, which for a small loss is what a class's log odds are."""
        errors = logits[:, 0].double().numpy() - labels
        return -np.log(np.square(errors) + _MIN_SQUARED_ERROR)

    def predict_baseline(self, training_labels: np.ndarray, count: int) -> np.ndarray:
        return np.full((count, 1), training_labels.mean(dtype=float))

    def score_predictions(
        self, predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        return compute_regression_utility(predictions[:, 0], labels, weights)

    def count_labels(self, frequencies: np.ndarray, record_count: int) -> np.ndarray:
        return record_count * frequencies

    def estimate_frequencies(self, predicted: np.ndarray, bias_gradient: np.ndarray) -> np.ndarray:
        """The mean target. The output bias's gradient is twice the mean residual."""
        return predicted - bias_gradient / 2

    def read_label(self, bias_gradient: np.ndarray) -> np.ndarray:
        """The target of one record whose prediction is 0."""
        return -bias_gradient / 2

    def build_targets(self, counts: np.ndarray, record_count: int, row_count: int) -> Tensor:
        return torch.full((row_count, 1), float(counts[0]) / record_count)
