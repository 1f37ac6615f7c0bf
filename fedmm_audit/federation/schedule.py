"""Client sampling. It is independent of the records, so it is public."""

from dataclasses import dataclass

import numpy as np

from fedmm_audit.config.base import as_count
from fedmm_audit.config.training import TrainSettings
from fedmm_audit.streams import derive_rng


@dataclass(frozen=True)
class Cohort:
    clients: tuple[int, ...]
    """The clients that upload."""
    absent: int = 0
    """The number of sampled clients that dropped out before uploading."""

    @property
    def chosen(self) -> int:
        return len(self.clients) + self.absent


@dataclass(frozen=True)
class Schedule:
    population: int
    settings: TrainSettings
    seed: int

    @property
    def cohort_size(self) -> int:
        return as_count(self.settings.clients_per_round, self.population)

    def permute_clients(self, round_number: int) -> np.ndarray:
        """A cohort is a prefix of this, so variants with cohorts of other sizes share clients."""
        return derive_rng(self.seed, "cohort", round_number).permutation(self.population)

    def cohort(self, round_number: int) -> Cohort:
        chosen = self.permute_clients(round_number)[: self.cohort_size]
        uniform_draws = derive_rng(self.seed, "leaving", round_number).random(len(chosen))
        remaining = chosen[uniform_draws >= self.settings.client_dropout]
        return Cohort(tuple(remaining.tolist()), len(chosen) - len(remaining))

    def count_max_participations(self) -> int:
        """The maximum number of rounds in which any one client uploads."""
        counts = np.zeros(self.population, np.int64)
        for round_number in range(1, self.settings.rounds + 1):
            counts[list(self.cohort(round_number).clients)] += 1
        return int(counts.max())
