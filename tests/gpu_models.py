"""User modules whose results depend on the device."""

import torch
from torch import nn


class Perceptron(nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.hidden = nn.Linear(schema.modalities[0].shape[0], 16)
        self.output = nn.Linear(16, len(schema.classes))

    def forward(self, inputs):
        features = self.hidden(inputs["vector"]).tanh()
        return self.output(features if features.is_cpu else self.transform_on_gpu(features))

    def transform_on_gpu(self, features):
        return features


class WithDropout(Perceptron):
    def forward(self, inputs):
        return super().forward(
            {"vector": nn.functional.dropout(inputs["vector"], 0.5, self.training)}
        )


class ReducedPrecision(Perceptron):
    def transform_on_gpu(self, features):
        return features.to(torch.float8_e4m3fn).float()


class WrongTrainingGradient(Perceptron):
    def transform_on_gpu(self, features):
        return features.detach() if self.training else features


class WrongReplayGradient(Perceptron):
    def transform_on_gpu(self, features):
        return features if self.training else features.detach()


class Nondeterministic(Perceptron):
    """Differs between calls by no more than the order of atomic additions would cause."""

    call_count = 0

    def transform_on_gpu(self, features):
        Nondeterministic.call_count += 1
        return features * (1 + 2e-7 * Nondeterministic.call_count)
