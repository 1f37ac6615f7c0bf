"""The generator of features for a given label, and how the server trains it on clients' heads.

It uses NumPy and a manual gradient, because autograd with a fused Adam takes 4 times as long.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmm_audit.config.fedgen import FedGenSettings

_BETAS = (0.9, 0.999)
_EPSILON = 1e-8


@dataclass(frozen=True)
class Teachers:
    """Heads, as weights of (heads, classes, width) and biases of (heads, classes)."""

    weights: np.ndarray
    biases: np.ndarray
    loss_weights: np.ndarray
    """For each label, the heads' weights in the loss."""

    def compute_gradient(self, features: np.ndarray, labels: np.ndarray) -> np.ndarray:
        """The gradient of the mean cross-entropy in the features, for all heads in one product."""
        stacked = self.weights.reshape(-1, features.shape[1])
        logits = (features @ stacked.T).reshape(len(labels), *self.biases.shape) + self.biases
        output_gradients = np.exp(logits - logits.max(2, keepdims=True))
        output_gradients /= output_gradients.sum(2, keepdims=True)
        output_gradients[np.arange(len(labels)), :, labels] -= 1
        output_gradients *= self.loss_weights[labels, :, None] / len(labels)
        return output_gradients.reshape(len(labels), -1) @ stacked


@dataclass(frozen=True)
class Generator:
    """Noise and a one-hot label, a hidden layer with ReLU, and a linear output."""

    settings: FedGenSettings
    classes: int
    width: int

    @cached_property
    def size(self) -> int:
        inputs = self.settings.noise + self.classes
        return (inputs + self.width) * self.settings.hidden + self.width

    def split_weights(self, flat: np.ndarray) -> tuple[np.ndarray, ...]:
        """Views of the noise's weights, the labels' rows, and the output's weights and bias."""
        noise, hidden = self.settings.noise, self.settings.hidden
        rows, cut = flat[: -self.width].reshape(-1, hidden), noise + self.classes
        return rows[:noise], rows[noise:cut], rows[cut:], flat[-self.width :]

    def initialize_weights(self, rng: np.random.Generator) -> np.ndarray:
        flat = rng.standard_normal(self.size, np.float32)
        noise_weights, label_weights, output, bias = self.split_weights(flat)
        # The label and the noise contribute equally to a hidden unit's initial variance of 1.
        noise_weights *= (2 * self.settings.noise) ** -0.5
        label_weights *= 2**-0.5
        output *= (3 * self.settings.hidden) ** -0.5
        bias *= 0
        return flat

    def sample_inputs(
        self, prior: np.ndarray, count: int, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """Noise, and labels from the prior."""
        limits = prior.cumsum(dtype=np.float64)
        labels = limits.searchsorted(rng.random(count) * limits[-1], side="right")
        return rng.standard_normal((count, self.settings.noise), np.float32), labels

    def generate_features(
        self, flat: np.ndarray, noise: np.ndarray, labels: np.ndarray
    ) -> np.ndarray:
        return self._run_layers(flat, noise, labels)[1]

    def compute_gradient(
        self, flat: np.ndarray, noise: np.ndarray, labels: np.ndarray, teachers: Teachers
    ) -> np.ndarray:
        """The gradient of the teachers' loss plus the diversity loss."""
        hidden, features = self._run_layers(flat, noise, labels)
        feature_gradient = teachers.compute_gradient(features, labels)
        feature_gradient += self.settings.diversity * _compute_diversity_gradient(noise, features)
        hidden_gradient = (feature_gradient @ self.split_weights(flat)[2]) * (hidden > 0)
        one_hot = np.eye(self.classes, dtype=np.float32)[labels]
        parts = (
            noise.T @ hidden_gradient,
            one_hot.T @ hidden_gradient,
            feature_gradient.T @ hidden,
            feature_gradient.sum(0),
        )
        return np.concatenate([part.ravel() for part in parts])

    def train_round(
        self,
        optimizer_state: np.ndarray,
        step_count: int,
        teachers: Teachers,
        prior: np.ndarray,
        rng: np.random.Generator,
    ) -> np.ndarray:
        """Return `optimizer_state` after one more round. Its rows are the weights and Adam's two
        moments after `step_count` steps."""
        flat, mean, square = optimizer_state = optimizer_state.copy()
        for step in range(step_count + 1, step_count + self.settings.steps + 1):
            gradient = self.compute_gradient(
                flat, *self.sample_inputs(prior, self.settings.samples, rng), teachers
            )
            gradient += self.settings.weight_decay * flat
            mean += (1 - _BETAS[0]) * (gradient - mean)
            square += (1 - _BETAS[1]) * (gradient * gradient - square)
            first, second = 1 - _BETAS[0] ** step, (1 - _BETAS[1] ** step) ** 0.5
            flat -= self.settings.lr * second / first * mean / (np.sqrt(square) + _EPSILON * second)
        return optimizer_state

    def _run_layers(
        self, flat: np.ndarray, noise: np.ndarray, labels: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        noise_weights, label_weights, output, bias = self.split_weights(flat)
        hidden = np.maximum(noise @ noise_weights + label_weights[labels], 0)
        return hidden, hidden @ output.T + bias


def _compute_diversity_gradient(noise: np.ndarray, features: np.ndarray) -> np.ndarray:
    """The gradient of exp(-mean over pairs of [mean squared gap in noise times mean absolute gap
    in features])."""
    lengths = np.square(noise).sum(1)
    distances = lengths[:, None] + lengths - 2 * noise @ noise.T
    distances /= distances.size * noise.shape[1] * features.shape[1]
    gradients = 2 * (distances[:, None] @ np.sign(features[:, None] - features))[:, 0]
    # The mean over pairs is homogeneous in the features, so its gradient also gives its value.
    return -np.exp(-np.vdot(gradients, features)) * gradients
