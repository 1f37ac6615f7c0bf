"""Noise on each entry of an update. Without clipping it carries no guarantee."""

from abc import abstractmethod

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.config.defenses import GaussianSettings, LaplaceSettings
from fedmm_audit.protocols import Context, Evidence, Upload
from fedmm_audit.streams import standard_normal


class Noise(Defense):
    deviation: float

    @abstractmethod
    def sample_noise(self, randomness: np.random.Generator, size: int) -> Tensor:
        """Sample noise with standard deviation 1."""

    def client_update(self, update: Tensor, context: Context) -> Tensor:
        return update.add(self.sample_noise(context.randomness, len(update)), alpha=self.deviation)

    def explain(self, evidence: Evidence, upload: Upload, context: Context) -> Evidence:
        return evidence.noised(self.deviation * upload.noise_factor)


class Gaussian(GaussianSettings, Noise):
    def sample_noise(self, randomness: np.random.Generator, size: int) -> Tensor:
        return standard_normal(randomness, size)


class Laplace(LaplaceSettings, Noise):
    def sample_noise(self, randomness: np.random.Generator, size: int) -> Tensor:
        # The logarithm of a ratio of two uniform numbers is Laplace noise of variance 2.
        numerator, denominator = 1 - torch.from_numpy(randomness.random((2, size), np.float32))
        return (numerator / denominator).log_().mul_(0.5**0.5)
