"""Quantization and sign compression."""

from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.config.defenses import QuantizationSettings, SignSettings
from fedmm_audit.limitations import Cause, Limitation
from fedmm_audit.protocols import Context, Evidence, Upload, encoded_bytes

_SCALE_BYTES = 4


class Quantization(QuantizationSettings, Defense):
    """Unbiased random rounding to evenly spaced levels, of which zero is one."""

    def client_update(self, update: Tensor, context: Context) -> Tensor:
        sent = torch.from_numpy(context.randomness.random(len(update), np.float32))
        for span in context.layout.slices.values():
            step = self._compute_step(update[span])
            sent[span].addcdiv_(update[span], step).floor_().clamp_(
                -self._max_level, self._max_level
            ).mul_(step)
        return sent

    def upload_bytes(self, update: Tensor, context: Context) -> int:
        return encoded_bytes(update, self.bits) + _SCALE_BYTES * len(context.layout.shapes)

    def explain(self, evidence: Evidence, upload: Upload, context: Context) -> Evidence:
        deviation = torch.empty_like(evidence.estimate)
        for span in context.layout.slices.values():
            step = self._compute_step(evidence.estimate[span])
            magnitudes = evidence.estimate[span].abs()
            # Rounding x has variance x (step - x), so a tensor that is mostly zeros has little.
            variance = torch.minimum(step * magnitudes.mean(), step**2 / 6)
            deviation[span] = variance.sqrt() * upload.noise_factor
        return evidence.noised(deviation)

    @property
    def _max_level(self) -> int:
        return 2 ** (self.bits - 1) - 1

    def _compute_step(self, tensor: Tensor) -> Tensor:
        return (tensor.abs().max() / self._max_level).clamp(min=torch.finfo().tiny)


class Sign(SignSettings, Defense):
    """Each entry's sign, times the mean size of its tensor's nonzero entries."""

    def client_update(self, update: Tensor, context: Context) -> Tensor:
        sent = update.sign()
        for span in context.layout.slices.values():
            sent[span] *= (sent[span] @ update[span]) / (sent[span] @ sent[span]).clamp(min=1)
        return sent

    def upload_bytes(self, update: Tensor, context: Context) -> int:
        # One bit cannot encode zero too, so zeros need an index list or a bitmap.
        bits = 1 if update.all() else 2
        return encoded_bytes(update, bits) + _SCALE_BYTES * len(context.layout.shapes)

    def explain(self, evidence: Evidence, upload: Upload, context: Context) -> Evidence:
        if len(upload.clients) > 1 or evidence.deviation.any():
            # A sum of signs, or a noised one, bounds nothing.
            return evidence.with_limitations((Limitation(Cause.MIXED_OUTPUT, self.name),))
        bound = evidence.estimate * len(evidence.estimate)
        return replace(evidence, low=bound.clamp(max=0), high=bound.clamp(min=0))
