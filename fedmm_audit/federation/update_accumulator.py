"""Streaming accumulation of a cohort's messages."""

from dataclasses import dataclass, field
from time import process_time

import torch
from torch import Tensor

from fedmm_audit.federation.fedavg import Message


@dataclass
class UpdateAccumulator:
    weights: Tensor
    """Each client's aggregation weight."""
    keeps_sums: bool
    keeps_rows: bool
    """Without rows, a round needs the memory of a few messages however large its cohort is."""
    sums: Message = field(default_factory=dict)
    rows: Message = field(default_factory=dict)
    byte_count: int = 0
    seconds: float = 0.0
    """CPU time in `add_message`, which counts as server time."""
    monitor_seconds: float = 0.0
    """CPU time in the upload monitor, which counts as neither client nor server time."""

    def add_message(self, index: int, message: Message, update_bytes: int) -> None:
        started = process_time()
        for name, vector in message.items():
            self.byte_count += update_bytes if name == "update" else vector.nbytes
            if self.keeps_sums:
                if name not in self.sums:
                    self.sums[name] = torch.zeros_like(vector)
                self.sums[name].add_(vector, alpha=float(self.weights[index]))
            if self.keeps_rows:
                if name not in self.rows:
                    self.rows[name] = vector.new_empty(len(self.weights), len(vector))
                self.rows[name][index] = vector
        self.seconds += process_time() - started
