"""Classification with one label for each record, and with several."""

from collections.abc import Sequence

import numpy as np
import torch
from scipy.special import expit
from torch import Tensor
from torch.nn import functional

from fedmm_audit.tasks.task import Lengths, Task
from fedmm_audit.tasks.utility import compute_utility


def round_to_counts(weights: np.ndarray, total: int) -> np.ndarray:
    """Integers that add up to `total`, in proportion to `weights`, by largest remainder."""
    exact = total * weights / weights.sum()
    counts = exact.astype(np.int64)
    counts[np.argsort(counts - exact, stable=True)[: total - counts.sum()]] += 1
    return counts


class Classification(Task):
    def expand_logits(self, output: Tensor) -> Tensor:
        """A binary head has one logit. Its sigmoid is the softmax over zero and that logit."""
        if len(self.schema.classes) == 2 and output.shape[1:] in ((), (1,)):
            return functional.pad(output.reshape(-1, 1), (1, 0))
        return output

    def compute_losses(self, logits: Tensor, targets: Tensor, lengths: Lengths) -> Tensor:
        return -(targets * logits.log_softmax(-1)).sum(-1)

    def compute_logit_gradients(
        self,
        logits: np.ndarray,
        labels: np.ndarray,
        lengths: dict[str, np.ndarray],
        scales: np.ndarray | None,
    ) -> np.ndarray:
        """In closed form, since autograd would take longer than a small client's whole step."""
        factors = 1.0 if scales is None else scales
        return self._differentiate_losses(logits * factors, self.encode_targets(labels)) * factors

    def _differentiate_losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        powers = np.exp(logits - logits.max(1, keepdims=True))
        return powers / powers.sum(1, keepdims=True) - targets

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.softmax(-1)

    def decode_logits(self, logits: Tensor, lengths: Lengths) -> Sequence:
        return list(self.compute_probabilities(logits).numpy())

    def select_classes(self, probabilities: np.ndarray) -> np.ndarray:
        """True for each predicted class."""
        return probabilities.argmax(1)[:, None] == np.arange(probabilities.shape[1])

    def compute_confidences(
        self, logits: Tensor, labels: np.ndarray, lengths: Lengths
    ) -> np.ndarray:
        """The log odds of each record's label."""
        probabilities = self.compute_probabilities(logits).double().numpy()
        right, wrong = self._split_probability(probabilities, self.encode_targets(labels))
        return np.log(right + 1e-30) - np.log(wrong + 1e-30)

    def _split_probability(
        self, probabilities: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        # The other classes' sum stays precise where one minus the label's probability would not.
        return (probabilities * targets).sum(1), (probabilities * (1 - targets)).sum(1)

    def predict_baseline(self, training_labels: np.ndarray, count: int) -> np.ndarray:
        """The most frequent class, or set of classes."""
        rows, counts = np.unique(self.encode_targets(training_labels), axis=0, return_counts=True)
        return np.tile(rows[counts.argmax()], (count, 1))

    def score_predictions(
        self, predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        truth = self.encode_targets(labels) > 0
        return compute_utility(predictions, self.select_classes(predictions), truth, weights)

    def count_labels(self, frequencies: np.ndarray, record_count: int) -> np.ndarray:
        """The number of records with each class, from estimates of the classes' frequencies."""
        return round_to_counts(frequencies.clip(min=1e-9), record_count)

    def estimate_frequencies(self, predicted: np.ndarray, bias_gradient: np.ndarray) -> np.ndarray:
        """The output bias's gradient is the mean prediction minus each class's frequency."""
        return predicted - bias_gradient

    def read_label(self, bias_gradient: np.ndarray) -> np.ndarray:
        """The counts for one record, which need only the gradient's signs and order."""
        return self.select_classes(-bias_gradient[None])[0].astype(np.int64)

    def build_targets(self, counts: np.ndarray, record_count: int, row_count: int) -> Tensor:
        """Targets in which classes are as frequent as `counts` among `record_count` records."""
        repeats = torch.from_numpy(round_to_counts(counts, row_count))
        return torch.eye(len(counts)).repeat_interleave(repeats, dim=0)


class MultiLabelClassification(Classification):
    def generate_labels(self, count: int) -> np.ndarray:
        return np.eye(len(self.schema.classes), dtype=np.float32)[super().generate_labels(count)]

    def expand_logits(self, output: Tensor) -> Tensor:
        return output

    def compute_losses(self, logits: Tensor, targets: Tensor, lengths: Lengths) -> Tensor:
        return (functional.softplus(logits) - targets * logits).mean(-1)

    def _differentiate_losses(self, logits: np.ndarray, targets: np.ndarray) -> np.ndarray:
        return (expit(logits) - targets) / targets.shape[1]

    def compute_probabilities(self, logits: Tensor) -> Tensor:
        return logits.sigmoid()

    def select_classes(self, probabilities: np.ndarray) -> np.ndarray:
        return probabilities > 0.5

    def _split_probability(
        self, probabilities: np.ndarray, targets: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        right = np.where(targets > 0, probabilities, 1 - probabilities).prod(1)
        return right, np.maximum(1 - right, np.finfo(np.float32).eps)

    def count_labels(self, frequencies: np.ndarray, record_count: int) -> np.ndarray:
        return np.rint(record_count * frequencies.clip(0, 1)).astype(np.int64)

    def estimate_frequencies(self, predicted: np.ndarray, bias_gradient: np.ndarray) -> np.ndarray:
        return predicted - len(bias_gradient) * bias_gradient

    def read_label(self, bias_gradient: np.ndarray) -> np.ndarray:
        return (bias_gradient < 0).astype(np.int64)

    def build_targets(self, counts: np.ndarray, record_count: int, row_count: int) -> Tensor:
        has_class = np.arange(row_count)[:, None] < counts * row_count / record_count
        return torch.from_numpy(has_class).float()
