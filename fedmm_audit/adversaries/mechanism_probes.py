"""The real model's clipping and noise, each in isolation."""

from dataclasses import dataclass, replace
from math import sqrt

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.adversaries.canary_game import observe_rounds, strip_post_processing
from fedmm_audit.adversaries.claims import Claim
from fedmm_audit.config.base import ComponentConfig
from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.config.defenses import DpFedAvgSettings
from fedmm_audit.defenses import accounting
from fedmm_audit.defenses.dp_sgd import PrivateTraining
from fedmm_audit.defenses.secagg import SecureAggregator
from fedmm_audit.federation.aggregators import PlainSum
from fedmm_audit.federation.local import Minibatches, step_weights
from fedmm_audit.federation.round import Federation
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.protocols import Context
from fedmm_audit.streams import derive_rng

_BATCHES = 16
_BATCH_SIZE = 8
_NOISE_ROUNDS = 4
_NOISE_CLIENTS = 3
_MIN_EPSILON = 1e-3


@dataclass(frozen=True)
class Probes:
    federation: Federation
    stack: tuple[ComponentConfig, ...]
    claim: Claim
    clip: float

    @property
    def private_training(self) -> PrivateTraining | None:
        """The DP-SGD procedure, if the claim is about it."""
        procedure = self.federation.pipeline.procedure
        if isinstance(procedure, PrivateTraining) and self.claim.unit != "client":
            return procedure
        return None

    @property
    def defenses(self) -> tuple[Defense, ...]:
        return self.federation.pipeline.defenses[self.claim.start : self.claim.stop]

    def compute_neighbours(self) -> tuple[np.ndarray, np.ndarray] | None:
        """Outputs with and without one real unit, or None if the noise cannot be fixed."""
        federation = self.federation
        nonempty = [rows for rows in federation.clients if len(rows)]
        chosen = derive_rng(federation.seed, "probed clients").permutation(len(nonempty))
        clients = [nonempty[client] for client in chosen[:_BATCHES]]
        if procedure := self.private_training:
            pairs = [self._without_a_unit(procedure, rows) for rows in clients]
        else:
            zero = torch.zeros(federation.model.layout.size)
            absent = self._apply_defenses(zero)
            if not torch.equal(absent, self._apply_defenses(zero)):
                return None
            lengths = self.clip * np.geomspace(100, 1.5, len(clients))
            pairs = [
                (self._apply_defenses(length * self._compute_direction(rows)), absent)
                for rows, length in zip(clients, lengths, strict=True)
            ]
        present, missing = (torch.stack(side).numpy() for side in zip(*pairs, strict=True))
        return present, missing

    def sample_noise(self) -> np.ndarray:
        """The observed updates of clients without records, as (rounds, clients, weights)."""
        real, train = self.federation, strip_post_processing(self.federation.settings)
        pipeline = replace(
            real.pipeline,
            procedure=self.private_training or Minibatches(real.model, real.records, train),
            defenses=self.defenses,
            aggregator=PlainSum(),
        )
        # With one client, the model moves by the server's noise itself.
        count = 1 if self.claim.observer == "model" else _NOISE_CLIENTS
        empty = (np.arange(0),) * count
        empty_federation = replace(
            real, clients=empty, settings=train, pipeline=pipeline, sums_only=False, poisoners=None
        )
        rounds = min(_NOISE_ROUNDS, self.claim.rounds)
        observed = observe_rounds(
            empty_federation, Cohort(tuple(range(count))), rounds, self.claim.observer
        )
        return torch.stack(list(observed)).numpy()

    def compute_required_noise(self) -> float:
        """The scale of `sample_noise` that the claimed ε requires, over the rounds run."""
        claim = self.claim
        if claim.noise == "laplace":
            return self.clip * claim.rounds / claim.epsilon
        if procedure := self.private_training:
            multiplier = self._get_noise_multiplier(
                procedure.sample_rate, claim.rounds * procedure.steps
            )
            step_weight_norm = float(np.linalg.norm(step_weights(procedure.steps, procedure.train)))
            return multiplier * self.clip * step_weight_norm / procedure.expected_batch
        return (
            self._get_noise_multiplier(1.0, claim.rounds)
            * self.clip
            / sqrt(self._count_noise_shares())
        )

    def _get_noise_multiplier(self, sample_rate: float, steps: int) -> float:
        stated, epsilon, delta = self.claim.noise_multiplier, self.claim.epsilon, self.claim.delta
        if stated and accounting.epsilon(stated, sample_rate, steps, delta) <= epsilon:
            return stated
        return accounting.calibrate_noise(max(epsilon, _MIN_EPSILON), sample_rate, steps, delta)

    def _count_noise_shares(self) -> int:
        """The number of clients whose shares must add up to the total noise."""
        part, aggregator = self.stack[self.claim.start], self.federation.pipeline.aggregator
        if isinstance(part, DpFedAvgSettings) and isinstance(aggregator, SecureAggregator):
            return aggregator.threshold - part.colluders if part.noise == "shared" else 1
        return 1

    def _without_a_unit(self, procedure: PrivateTraining, rows: np.ndarray) -> tuple[Tensor, ...]:
        owners = rows if procedure.subjects is None else procedure.subjects[rows]
        rows, owners = (
            array[np.argsort(owners, stable=True)][:_BATCH_SIZE] for array in (rows, owners)
        )
        weights = self.federation.model.initial_weights.expand(2, -1)

        def clipped_sum(batch_rows: np.ndarray) -> Tensor:
            # The last unit is removed, and a second client preserves the batch shape, so that the
            # other records get the same dropout masks.
            streams = [self._fixed_randomness() for _ in weights]
            return procedure.clipped_sums([batch_rows, rows], streams, weights)[0]

        return clipped_sum(rows), clipped_sum(rows[owners != owners[-1]])

    def _compute_direction(self, rows: np.ndarray) -> Tensor:
        model, streams = self.federation.model, [self._fixed_randomness()]
        batch = model.build_training_batch(self.federation.records, [rows[:_BATCH_SIZE]], streams)
        return torch.nn.functional.normalize(
            model.compute_gradients(model.initial_weights[None], batch)
        )[0]

    def _apply_defenses(self, update: Tensor) -> Tensor:
        randomness = self._fixed_randomness()
        for defense in self.defenses:
            context = Context(self.federation.model.layout, 1, 0, randomness)
            update = defense.client_update(update.clone(), context).detach().float()
        return update

    def _fixed_randomness(self) -> np.random.Generator:
        # A user's module or defense may draw from the global generator.
        torch.manual_seed(self.federation.seed)
        return derive_rng(self.federation.seed, "probe")
