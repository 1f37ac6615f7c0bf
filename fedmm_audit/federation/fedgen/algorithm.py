"""FedGen: clients upload label counts, and the server broadcasts a generator and a label prior."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.federation.fedavg import FedAvg, Message
from fedmm_audit.federation.fedgen.counts import CountRelease
from fedmm_audit.federation.fedgen.generator import Generator, Teachers
from fedmm_audit.federation.fedgen.guidance import Guidance
from fedmm_audit.federation.fedgen.linear_head import LinearHead
from fedmm_audit.federation.local import GradientFunction
from fedmm_audit.federation.state import State
from fedmm_audit.protocols import LabelCounts, Upload
from fedmm_audit.streams import derive_rng


@dataclass(frozen=True)
class FedGen(FedAvg):
    head: LinearHead
    release: CountRelease
    seed: int
    reads_uploads = True

    @cached_property
    def generator(self) -> Generator:
        return Generator(self.settings.fedgen, self.head.class_count, self.head.width)

    def build_broadcast(self, state: State) -> Message:
        """Empty until the generator has been trained once."""
        if "generator" not in state.server:
            return {}
        return {"generator": state.server["generator"][0], "prior": state.server["prior"]}

    def wrap_gradient(
        self, state: State, clients: Sequence[int], gradient: GradientFunction
    ) -> GradientFunction:
        """The generated term comes after clipping and noise, since it depends on no record."""
        if not (broadcast := self.build_broadcast(state)):
            return gradient
        guidance = Guidance(self.settings.fedgen, self.head, broadcast, state.round)
        streams = [derive_rng(self.seed, "generated", state.round, client) for client in clients]
        return lambda step, weights: guidance.add_gradients(
            gradient(step, weights), weights, streams[: len(weights)]
        )

    def label_counts(self, labels: np.ndarray, rows: np.ndarray, client: int) -> LabelCounts:
        return self.release.count_labels(labels, rows, self.head.class_count, self.seed, client)

    def learn_from_uploads(self, state: State, uploads: Sequence[Upload]) -> Message:
        counts = np.stack([u.label_counts.values.numpy() for u in uploads if u.label_counts])
        # Smooth noisy counts towards the uniform distribution.
        counts = counts.clip(min=0) + np.float32(self.release.deviation)
        prior = counts.sum(0) / counts.sum()
        rng = derive_rng(self.seed, "generator", state.round)
        step_count = state.server.get("steps", 0)
        if "generator" in state.server:
            optimizer_state = state.server["generator"].numpy()
        else:
            optimizer_state = np.pad(self.generator.initialize_weights(rng)[None], ((0, 2), (0, 0)))
        teachers = self._build_teachers(state.weights, uploads, counts)
        # Heads that are not finite end the run as diverged.
        with np.errstate(all="ignore"):
            optimizer_state = self.generator.train_round(
                optimizer_state, int(step_count), teachers, prior, rng
            )
        return {
            "generator": torch.from_numpy(optimizer_state),
            "prior": torch.from_numpy(prior),
            "steps": torch.tensor(int(step_count) + self.settings.fedgen.steps),
        }

    def _build_teachers(
        self, sent: Tensor, uploads: Sequence[Upload], counts: np.ndarray
    ) -> Teachers:
        heads = self.head.take(sent) + torch.stack([self.head.take(u.update) for u in uploads])
        loss_weights = (counts / counts.sum(0).clip(min=1e-30)).T
        if self.settings.fedgen.teachers == "mean":
            # Heads are linear, so the mean of their logits is their mean's.
            heads, loss_weights = heads.mean(0, keepdim=True), np.ones_like(loss_weights[:, :1])
        weights, biases = (tensor.contiguous().numpy() for tensor in self.head.split_affine(heads))
        return Teachers(weights, biases, loss_weights)
