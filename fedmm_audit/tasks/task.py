"""The interface of a learning task."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.data.records import Schema

Lengths = dict[str, Tensor]
"""By modality, each record's number of steps."""


@dataclass(frozen=True)
class Task(ABC):
    """Logits, targets and labels have a row for each record."""

    schema: Schema
    logit_rank = 2

    def encode_targets(self, labels: np.ndarray) -> np.ndarray:
        return self.schema.targets(labels)

    def generate_labels(self, count: int) -> np.ndarray:
        """Valid labels for example records."""
        return np.arange(count) % len(self.schema.classes)

    def expand_logits(self, output: Tensor) -> Tensor:
        """A module's output, with a column for each class."""
        return output

    def scale_logits(self, logits: Tensor, scales: Tensor) -> Tensor:
        return logits * scales

    @abstractmethod
    def compute_losses(self, logits: Tensor, targets: Tensor, lengths: Lengths) -> Tensor: ...

    def compute_logit_gradients(
        self,
        logits: np.ndarray,
        labels: np.ndarray,
        lengths: dict[str, np.ndarray],
        scales: np.ndarray | None,
    ) -> np.ndarray:
        """The gradient of each record's loss, for the compiled kernels."""
        with torch.enable_grad():
            tracked = torch.from_numpy(logits).requires_grad_()
            scaled = tracked if scales is None else self.scale_logits(tracked, torch.tensor(scales))
            losses = self.compute_losses(
                scaled,
                torch.from_numpy(self.encode_targets(labels)),
                {name: torch.from_numpy(values) for name, values in lengths.items()},
            )
            return torch.autograd.grad(losses.sum(), tracked)[0].numpy()

    @abstractmethod
    def decode_logits(self, logits: Tensor, lengths: Lengths) -> Sequence:
        """One item for each record, which `stack_predictions` joins across batches."""

    def stack_predictions(self, predictions: list) -> np.ndarray:
        return np.array(predictions, np.float32).reshape(len(predictions), -1)

    @abstractmethod
    def compute_confidences(
        self, logits: Tensor, labels: np.ndarray, lengths: Lengths
    ) -> np.ndarray:
        """The membership score of a black-box attacker: higher where the label fits better."""

    @abstractmethod
    def predict_baseline(self, training_labels: np.ndarray, count: int) -> np.ndarray:
        """`count` equal predictions, which follow from the labels alone."""

    @abstractmethod
    def score_predictions(
        self, predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        """Each utility metric under each row of record `weights`."""
