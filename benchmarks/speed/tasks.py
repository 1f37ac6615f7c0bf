"""What every contender is given. It needs NumPy alone, so that peers' environments can read it."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Self

import numpy as np

Workload = Callable[[], np.ndarray]
"""What is timed. A contender is a function that builds it from a task and options."""


@dataclass(frozen=True)
class Participation:
    """One client's part in one round."""

    size: int
    batches: list[np.ndarray]


@dataclass(frozen=True)
class Training:
    """Its result is how far each weight has moved, in the order of `weights`."""

    seed: int
    forms: dict[str, str]
    values: dict[str, np.ndarray]
    lengths: dict[str, np.ndarray]
    labels: np.ndarray
    weights: dict[str, np.ndarray]
    rounds: list[list[Participation]]
    train: dict[str, Any]
    dropout: float
    privacy: dict[str, float] | None
    """DP-SGD's `clip`, `noise_multiplier` and `expected_batch`."""
    native: bytes
    """Our own settings and dataset, pickled, since peers lack their classes."""

    @property
    def batches(self) -> list[np.ndarray]:
        return [
            batch
            for cohort in self.rounds
            for participation in cohort
            for batch in participation.batches
        ]

    def truncate_to_clients(self, clients: int) -> Self:
        return replace(self, rounds=[self.rounds[0][:clients]])


@dataclass(frozen=True)
class Aggregation:
    """Its result is the sum of the updates."""

    seed: int
    clients: int
    values: int
    threshold: int
    neighbours: int
    shares_needed: int
    range: float

    def generate_updates(self) -> np.ndarray:
        return np.random.default_rng(self.seed).standard_normal(
            (self.clients, self.values), np.float32
        )
