"""Bounds on a gradient, from bounds on the update that Adam or AdamW made of it."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property

import torch
from torch import Tensor

from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.evidence import TINY, estimate_scale
from fedmm_audit.federation.local import Minibatches, train_locally
from fedmm_audit.protocols import Assignment, Evidence, Upload
from fedmm_audit.streams import derive_rng

_MAX_GRADIENT = 1e3
_STEP_ERROR = 5e-7
"""The relative error of one Adam step in float32."""
_TABLE_TOLERANCE = 0.01
"""The relative change of an embedding row's weight decay that still counts as no gradient."""


@dataclass(frozen=True)
class AdamInverse:
    weights: Tensor
    knowledge: AttackerKnowledge
    table_mask: Tensor
    """True for the entries of embedding tables."""

    def invert_update(self, update: Evidence, upload: Upload, steps: Sequence[int]) -> Evidence:
        """`steps` has the step count of each client in `upload`."""
        if list(steps) == [1] and not (update.rescaled or update.deviation.any()):
            return self._invert_first_step(update)
        return self._estimate_signs(update, upload.shares, steps)

    def _invert_first_step(self, update: Evidence) -> Evidence:
        """The step is `-lr * g / (|g| + eps)`, which is monotonic in g and saturates at `lr`."""
        train = self.knowledge.train
        decay = train.weight_decay * self.weights.double()
        is_decoupled = train.local_optimizer == "adamw"

        def invert_step(value: Tensor, error_sign: int) -> Tensor:
            ratio = -value.double() / train.lr
            error = _STEP_ERROR * (ratio.abs() + is_decoupled * decay.abs())
            ratio = ratio - is_decoupled * decay + error_sign * error
            gradient = train.adam_eps * ratio / (1 - ratio.abs()).clamp(min=TINY)
            gradient -= (not is_decoupled) * (decay - error_sign * _STEP_ERROR * decay.abs())
            return gradient.clamp(-_MAX_GRADIENT, _MAX_GRADIENT).float()

        low = invert_step(update.high, -1)
        high = invert_step(update.low, 1)
        is_saturated = torch.maximum(-low, high) == _MAX_GRADIENT
        typical = -update.estimate.sign() * self._typical_magnitudes
        estimate = torch.where(is_saturated, typical, invert_step(update.estimate, 0))
        estimate = torch.where((low <= 0) & (high >= 0), 0, estimate.clamp(low, high))
        return replace(update, estimate=estimate, low=low, high=high)

    def _estimate_signs(
        self, update: Evidence, shares: Sequence[float], steps: Sequence[int]
    ) -> Evidence:
        """Several steps, an average, noise or clipping leave no magnitudes. They show which
        entries had a gradient, and its prevailing sign, which the mean gradient need not have."""
        train = self.knowledge.train
        pairs = list(zip(shares, steps, strict=True))
        decay_only = {count: self._simulate_weight_decay(count) for count in set(steps)}
        drift = torch.stack([share * decay_only[count] for share, count in pairs]).sum(0)
        if update.rescaled:
            drift = drift * estimate_scale(update.estimate, drift)
        is_table = self.table_mask
        tolerance = drift.abs() * torch.where(is_table, _TABLE_TOLERANCE, max(steps) * _STEP_ERROR)
        update = update.widened(tolerance)
        if train.local_optimizer == "adam":
            # A gradient outweighs the L2 penalty before both are normalized, so it replaces the
            # drift. Most rows of an embedding table have none.
            matches_drift = (update.low <= drift) & (drift <= update.high)
            drift = drift * (is_table | matches_drift)
        distance = train.lr * sum(share * count for share, count in pairs)
        estimate, low, high = (
            (drift - value) / distance for value in (update.estimate, update.high, update.low)
        )
        estimate = torch.where((low <= 0) & (high >= 0), 0, estimate)
        # A bound that excludes zero only requires some step's gradient to exceed eps times it.
        # Under noise the bounds stay proportional to the deviation, which tests compare them with.
        scale = self._typical_magnitudes
        is_noised = update.deviation > 0
        near_scale = torch.where(is_noised, scale, train.adam_eps)
        far_scale = torch.where(is_noised, scale, _MAX_GRADIENT)
        return replace(
            update,
            estimate=estimate * scale,
            low=low * torch.where(low > 0, near_scale, far_scale),
            high=high * torch.where(high < 0, near_scale, far_scale),
            deviation=update.deviation * scale / distance,
            rescaled=True,
        )

    def _simulate_weight_decay(self, step_count: int) -> Tensor:
        """The update of a client whose gradients are all zero."""
        return train_locally(
            self.weights, [step_count], lambda _, w: torch.zeros_like(w), self.knowledge.train
        )[0]

    @cached_property
    def _typical_magnitudes(self) -> Tensor:
        """For each entry, the mean nonzero magnitude in its tensor's gradient on auxiliary data."""
        knowledge = self.knowledge
        rng = derive_rng(0, "typical gradient")
        rows = rng.choice(len(knowledge.aux), knowledge.train.batch_size)
        batches = Minibatches(knowledge.model, knowledge.aux, knowledge.train)
        magnitudes = batches.gradient([Assignment([rows], rng)], 0, self.weights[None])[0].abs()
        for span in knowledge.model.layout.slices.values():
            tensor = magnitudes[span]
            tensor.fill_(tensor.sum() / tensor.count_nonzero().clamp(min=1))
        return magnitudes.clamp(min=knowledge.train.adam_eps)
