"""A GRU and what its gradient says about the steps that it ran.

The entry and the recurrence share the errors of the reset and update gates. Side by side, their
gradients are therefore `errors^T rows`, where a step's row is [input, 1, previous state, 1]. With
few enough steps, every true row lies in that matrix's row space and hardly any other does.
"""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np

from fedmm_audit.attacks.reconstruction.evidence import GradientBounds, affine_bounds
from fedmm_audit.attacks.reconstruction.span import least_squares
from fedmm_audit.tracing.specs import GruSpec, Weights

_ROUNDING = 1.5e-7
"""Of a float32 sum, relative to a typical entry of its row and column."""
_MODEL_ERROR = 0.03
"""No entry is trusted more than this share of the mean variance allows."""
_CLEAR_OF_NOISE = 2.5
_TINY = 1e-100


@dataclass(frozen=True)
class Gru:
    """Each field has a row for each gate's unit, with a bias after each layer's weights."""

    entry: np.ndarray
    recurrence: np.ndarray
    gradient: np.ndarray
    """The entry's, and beside it the recurrence's."""
    variance: np.ndarray
    has_bias: bool

    @classmethod
    def read(cls, spec: GruSpec, weights: Weights, evidence: GradientBounds) -> Gru:
        layers = spec.input, spec.hidden
        entry, recurrence = (layer.build_matrix(weights).double().numpy() for layer in layers)
        bounds = [
            affine_bounds([evidence], layer).map_fields(lambda x: x[0].double()) for layer in layers
        ]
        gradient = np.hstack([layer_bounds.estimate.numpy() for layer_bounds in bounds])
        squares = np.square(gradient)
        typical = np.outer(squares.mean(1), squares.mean(0)) / (squares.mean() + _TINY)
        variance = (
            np.hstack([layer_bounds.variance.numpy() for layer_bounds in bounds])
            + _ROUNDING**2 * typical
        )
        variance = variance + 1e-6 * variance.mean() + _TINY
        return cls(entry, recurrence, gradient, variance, bool(spec.input.bias))

    def append_bias(self, values: np.ndarray) -> np.ndarray:
        """With the constant that multiplies the bias, which is 0 if the GRU has none."""
        constant = np.full((*values.shape[:-1], 1), float(self.has_bias))
        return np.concatenate((values, constant), axis=-1)

    @property
    def width(self) -> int:
        return self.entry.shape[1] - 1

    @property
    def hidden(self) -> int:
        return self.recurrence.shape[1] - 1

    def project_inputs(self, basis: np.ndarray) -> Gru:
        """The same GRU, for inputs given as weights on the orthonormal rows of `basis`."""

        def change_basis(matrix: np.ndarray, by: np.ndarray) -> np.ndarray:
            return np.hstack((matrix[:, : self.width] @ by.T, matrix[:, self.width :]))

        return replace(
            self,
            entry=change_basis(self.entry, basis),
            gradient=change_basis(self.gradient, basis),
            variance=change_basis(self.variance, np.square(basis)),
        )

    def step(self, inputs: np.ndarray, states: np.ndarray) -> np.ndarray:
        _, update, candidate, _ = self._compute_gates(inputs, states)
        return candidate + update * (states - candidate)

    def compute_jacobians(
        self, inputs: np.ndarray, state: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """How one next state moves with the input, and with the state."""
        reset, update, candidate, gated = self._compute_gates(inputs, state)
        to_candidate = (1 - update) * (1 - candidate**2)
        to_reset = to_candidate * gated * reset * (1 - reset)
        to_update = (state - candidate) * update * (1 - update)

        def chain_through_gates(layer: np.ndarray, last: np.ndarray) -> np.ndarray:
            gates = layer[:, :-1].reshape(3, self.hidden, -1)
            return np.einsum("gh,ghi->hi", np.stack((to_reset, to_update, last)), gates)

        by_state = chain_through_gates(self.recurrence, to_candidate * reset) + np.diag(update)
        return chain_through_gates(self.entry, to_candidate), by_state

    def compute_states(self, inputs: np.ndarray, starts: np.ndarray) -> np.ndarray:
        """The state that each step starts from. Records lie end to end along the last axis of
        `starts`, which marks their first steps."""
        states = np.zeros((*starts.shape, self.hidden))
        for step in range(1, starts.shape[-1]):
            following = self.step(inputs[..., step - 1, :], states[..., step - 1, :])
            states[..., step, :] = following * ~starts[..., step, None]
        return states

    def fit(
        self, inputs: np.ndarray, states: np.ndarray, units: np.ndarray | slice = slice(None)
    ) -> tuple[np.ndarray, np.ndarray]:
        """The entry's errors, as (units, steps), that best explain those units' gradient by
        these steps, and the weighted share of it that they leave unexplained."""
        shape, numbers = inputs.shape[:-1], np.arange(len(self.gradient))[units]
        gradient, variance = self.gradient[units], self.variance[units]
        trust = 1 / (variance + _MODEL_ERROR * variance.mean(1, keepdims=True))
        # The candidate's errors reach the recurrence through the reset gate.
        gated = numbers >= 2 * self.hidden
        gates, resets = (
            np.ones((*shape[:-1], len(numbers), shape[-1])),
            numbers[gated] % self.hidden,
        )
        gates[..., gated, :] = _sigmoid(
            self.entry[resets] @ self.append_bias(inputs).mT
            + self.recurrence[resets] @ self.append_bias(states).mT
        )

        def build_normal_equations(
            values: np.ndarray, columns: slice
        ) -> tuple[np.ndarray, np.ndarray]:
            rows = self.append_bias(values)
            pairs = (rows[..., None, :] * rows[..., None, :, :]).reshape(-1, rows.shape[-1])
            normal = (trust[:, columns] @ pairs.T).reshape(-1, *shape, shape[-1])
            return np.moveaxis(normal, 0, -3), (trust * gradient)[:, columns] @ rows.mT

        normal, right = build_normal_equations(inputs, slice(self.width + 1))
        more_normal, more_right = build_normal_equations(states, slice(self.width + 1, None))
        normal = normal + more_normal * gates[..., None] * gates[..., None, :]
        right = right + more_right * gates
        errors = least_squares(normal, right[..., None], 1e-13)[..., 0]
        explained = (errors * right).sum((-2, -1)) / ((trust * gradient**2).sum() + _TINY)
        return errors, np.maximum(1 - explained, 0)

    def fit_records(self, records: list[np.ndarray]) -> tuple[list[np.ndarray], float]:
        """The gradient of each record's inputs, and the matching loss."""
        inputs = np.concatenate(records)
        starts = np.concatenate([np.arange(len(record)) == 0 for record in records])
        errors, matching_loss = self.fit(inputs, self.compute_states(inputs, starts))
        return np.split(errors.T @ self.entry[:, :-1], np.flatnonzero(starts)[1:]), float(
            matching_loss
        )

    @property
    def outside(self) -> np.ndarray:
        """A matrix that takes a true step's row to little more than noise, and others far."""
        strengths, directions, scales = self._spectrum
        return directions / np.sqrt(1 + strengths**2)[:, None] / scales

    @cached_property
    def equations(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """`outside` as its factors on the input and on the state, and a constant."""
        on_input, first, on_state, second = np.split(
            self.outside, [self.width, self.width + 1, -1], 1
        )
        return on_input, on_state, (first + second)[:, 0] * self.has_bias

    @property
    def rank(self) -> int:
        """How many distinct steps stand out from the noise."""
        return int((self._spectrum[0] > _CLEAR_OF_NOISE).sum())

    @cached_property
    def _spectrum(self) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        """The shared rows' singular values, in units of the largest that noise would have, their
        directions, and the columns' scales that made the noise even."""
        gradient, variance = self.gradient[: 2 * self.hidden], self.variance[: 2 * self.hidden]
        by_row = variance.mean(1, keepdims=True)
        scales = np.sqrt((variance / by_row).mean(0))
        _, strengths, directions = np.linalg.svd(gradient / np.sqrt(by_row) / scales)
        strengths = np.pad(strengths, (0, len(directions) - len(strengths)))
        return strengths / np.sqrt(gradient.shape).sum(), directions, scales

    def _compute_gates(self, inputs: np.ndarray, states: np.ndarray) -> tuple[np.ndarray, ...]:
        entered = inputs @ self.entry[:, :-1].T + self.entry[:, -1]
        recurred = states @ self.recurrence[:, :-1].T + self.recurrence[:, -1]
        shared = 2 * self.hidden
        gates = _sigmoid(entered[..., :shared] + recurred[..., :shared])
        reset, update = gates[..., : self.hidden], gates[..., self.hidden :]
        gated = recurred[..., shared:]
        return reset, update, np.tanh(entered[..., shared:] + reset * gated), gated


def _sigmoid(values: np.ndarray) -> np.ndarray:
    """NumPy's tanh is several times faster than SciPy's expit."""
    return 0.5 + 0.5 * np.tanh(0.5 * values)
