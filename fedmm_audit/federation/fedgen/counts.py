"""The label counts that a FedGen client sends."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch

from fedmm_audit.protocols import LabelCounts
from fedmm_audit.streams import derive_rng


@dataclass(frozen=True)
class CountRelease:
    """No one `unit` moves the counts by more than 1 in L2."""

    unit: Literal["record", "subject", "client"] = "record"
    deviation: float = 0.0
    subjects: np.ndarray | None = None
    """Each row's subject, where each subject is to count as one."""

    def count_labels(
        self, labels: np.ndarray, rows: np.ndarray, classes: int, seed: int, client: int
    ) -> LabelCounts:
        """A client draws its noise once, so that repeating its counts reveals nothing more."""
        weights = np.ones(len(rows))
        if self.subjects is not None:
            _, owners, sizes = np.unique(
                self.subjects[rows], return_inverse=True, return_counts=True
            )
            weights /= sizes[owners]
        counts = np.bincount(labels[rows], weights, classes).astype(float)
        if self.unit == "client":
            counts /= max(1.0, counts.sum())
        if self.deviation:
            counts += derive_rng(seed, "label counts", client).normal(0, self.deviation, classes)
        return LabelCounts(torch.from_numpy(counts).float(), self.deviation, self.unit)
