"""Federated optimizers. FedProx and FedSGD are implemented in local training."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.config.training import TrainSettings
from fedmm_audit.federation.fedavg import FedAvg, Message
from fedmm_audit.federation.fedgen.algorithm import FedGen
from fedmm_audit.federation.fedgen.counts import CountRelease
from fedmm_audit.federation.fedgen.linear_head import LinearHead
from fedmm_audit.federation.local import sum_step_weights
from fedmm_audit.federation.state import State
from fedmm_audit.target.audit_target import AuditTarget


class FedRS(FedAvg):
    def logit_scale(self, targets: np.ndarray) -> Tensor:
        return torch.where(torch.from_numpy(targets.any(0)), 1.0, self.settings.absent_scale)


class FedOpt(FedAvg):
    """The server treats the mean update as a descent direction (Reddi et al., 2021)."""

    SQUARE_DECAY = 0.999

    def server_step(self, state: State, mean: Message, participation: float) -> State:
        update, decay = mean["update"], self.settings.server_momentum
        velocity = decay * state.server.get("velocity", 0) + update
        server, step = {"velocity": velocity}, velocity
        if self.settings.server_optimizer == "adam":
            squares = self.SQUARE_DECAY * state.server.get("squares", 0) + update**2
            # Aborted rounds take no step, so the step count can differ from the round number.
            count = state.server.get("steps", torch.zeros((), dtype=torch.int64)) + 1
            first = velocity * _average_from_sum(decay, int(count))
            second = squares * _average_from_sum(self.SQUARE_DECAY, int(count))
            step = first / (second.sqrt() + self.settings.server_epsilon)
            server |= {"squares": squares, "steps": count}
        return replace(state, weights=state.weights + self.settings.server_lr * step, server=server)


def _average_from_sum(decay: float, terms: int) -> float:
    return (1 - decay) / (1 - decay**terms)


class Scaffold(FedAvg):
    """Control variates (Karimireddy et al., 2020).

    A client's new variate is computed from its defended update. Using the raw update would leak to
    the server what the defense removed.
    """

    def get_client_weight(self, size: int) -> float:
        return 1.0

    def build_broadcast(self, state: State) -> Message:
        return {"control": self._server_control(state)}

    def compute_correction(self, state: State, client: int) -> Tensor:
        return self._server_control(state) - self._client_control(state, client)

    def build_message(
        self, state: State, client: int, update: Tensor, steps: int
    ) -> tuple[Message, Message]:
        change = -update / sum_step_weights(steps, self.settings) - self._server_control(state)
        client_state = {"control": self._client_control(state, client) + change}
        return {"update": update, "control": change}, client_state

    def server_step(self, state: State, mean: Message, participation: float) -> State:
        control = self._server_control(state) + participation * mean["control"]
        return replace(super().server_step(state, mean, participation), server={"control": control})

    def _server_control(self, state: State) -> Tensor:
        return state.server.get("control", torch.zeros_like(state.weights))

    def _client_control(self, state: State, client: int) -> Tensor | float:
        return state.clients.get((client, "algorithm"), {}).get("control", 0.0)


def build_algorithm(
    settings: TrainSettings, model: AuditTarget, counts: CountRelease, seed: int
) -> FedAvg:
    if settings.optimizer == "fedgen":
        return FedGen(settings, LinearHead(model), counts, seed)
    algorithm_classes = {"fedrs": FedRS, "fedopt": FedOpt, "scaffold": Scaffold}
    return algorithm_classes.get(settings.optimizer, FedAvg)(settings)
