"""What FedGen and head-only sharing change for an attack on uploads."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.federation.fedgen.guidance import Guidance
from fedmm_audit.federation.fedgen.linear_head import LinearHead
from fedmm_audit.federation.local import count_steps, step_weights, sum_step_weights
from fedmm_audit.protocols import Observation, Upload
from fedmm_audit.streams import derive_rng

_DRAWS = 64


class GeneratedTerm:
    """The server has the generator, but not the noise and labels that a client draws for it."""

    def __init__(self, observation: Observation, knowledge: AttackerKnowledge) -> None:
        self.observation, self.knowledge = observation, knowledge
        self.head = LinearHead(knowledge.model)

    @staticmethod
    def is_active(observation: Observation, knowledge: AttackerKnowledge) -> bool:
        return "generator" in observation.broadcast and knowledge.train.fedgen.weight > 0

    @cached_property
    def moments(self) -> tuple[Tensor, Tensor]:
        """The deviation and the mean of one step's gradient in the head."""
        observation = self.observation
        guidance = Guidance(
            self.knowledge.train.fedgen, self.head, observation.broadcast, observation.round
        )
        streams = [derive_rng(0, "attacker's generated features", observation.round)] * _DRAWS
        gradients = guidance.compute_gradients(observation.weights.expand(_DRAWS, -1), streams)
        return torch.std_mean(gradients, 0)

    @cached_property
    def mean(self) -> Tensor:
        return self.head.put(self.moments[1])

    def subtract_mean(self, upload: Upload) -> Upload:
        """Without what the term is expected to have added."""
        distance = sum_step_weights(self._count_steps(upload), self.knowledge.train)
        return replace(upload, update=upload.update + distance * self.mean)

    def compute_deviation(self, upload: Upload) -> Tensor:
        """Of what it added."""
        steps = step_weights(self._count_steps(upload), self.knowledge.train)
        spread, mean = self.moments
        # After the first step the head has moved, and the mean with it.
        variance = np.square(steps).sum() * spread.square() + (steps[1:].sum() * mean).square()
        return self.head.put(variance.sqrt())

    def _count_steps(self, upload: Upload) -> int:
        return self.knowledge.fixed_steps or count_steps(upload.sizes[0], self.knowledge.train)


def subtract_generated_term(observation: Observation, knowledge: AttackerKnowledge) -> Observation:
    """For an attack that takes updates at face value."""
    if not GeneratedTerm.is_active(observation, knowledge):
        return observation
    term = GeneratedTerm(observation, knowledge)
    return replace(observation, uploads=tuple(map(term.subtract_mean, observation.uploads)))
