"""The generated features' part in a client's gradient. It needs no record, and only the head."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.config.fedgen import FedGenSettings
from fedmm_audit.federation.fedgen.generator import Generator
from fedmm_audit.federation.fedgen.linear_head import LinearHead


@dataclass(frozen=True)
class Guidance:
    """What the broadcast of one round adds to each local step."""

    settings: FedGenSettings
    head: LinearHead
    broadcast: Mapping[str, Tensor]
    round: int

    def add_gradients(
        self, gradients: Tensor, weights: Tensor, streams: Sequence[np.random.Generator]
    ) -> Tensor:
        """Add the term to each row of `gradients`, in place."""
        terms = self.compute_gradients(weights, streams).split(self.head.layout.sizes, dim=1)
        for span, term in zip(self.head.spans, terms, strict=True):
            gradients[:, span] += term
        return gradients

    def compute_gradients(self, weights: Tensor, streams: Sequence[np.random.Generator]) -> Tensor:
        """The gradient of each model's head, on a batch from its stream."""
        generator = Generator(self.settings, self.head.class_count, self.head.width)
        prior, count = self.broadcast["prior"].numpy(), self.settings.samples
        draws = [generator.sample_inputs(prior, count, rng) for rng in streams]
        noise, labels = (np.concatenate(arrays) for arrays in zip(*draws, strict=True))
        generated = generator.generate_features(self.broadcast["generator"].numpy(), noise, labels)
        features = torch.from_numpy(generated).view(len(streams), count, -1).to(weights.device)
        targets = torch.from_numpy(labels[:, None] == np.arange(self.head.class_count)).to(features)

        weight, bias = self.head.split_affine(self.head.take(weights))
        output_gradients = torch.baddbmm(bias.unsqueeze(1), features, weight.mT).softmax(2)
        output_gradients -= targets.view_as(output_gradients)
        output_gradients *= self.settings.weight * self.settings.decay ** (self.round - 1) / count
        return self.head.join_affine(output_gradients.mT @ features, output_gradients.sum(1))
