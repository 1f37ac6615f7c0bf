"""Telling apart the records of a batch.

All records start from a zero state, so the difference of two first rows is in the span, and can be
added to any step's input unnoticed. Only the true input gives a state that is in the span too.
In a GRU without a bias, each first row itself can be added, so its scale is free as well.
"""

import numpy as np
from scipy.optimize import least_squares
from scipy.special import logit

from fedmm_audit.attacks.reconstruction.recurrent.gru import Gru

_GAP = 5.0
"""The ratio of singular values that separates those differences from other directions."""
_STARTS_PER_RECORD = 40
_STARTS_PER_STEP = 4
_SAME = 0.02
_TRUE = 0.02
"""The most that a true input misses, as a share of what a mixture near it does."""


class Mixtures:
    def __init__(self, gru: Gru, records: int) -> None:
        self.gru, self.rng = gru, np.random.default_rng(0)
        on_input, on_state, constant = gru.equations
        images, strengths, directions = np.linalg.svd(on_input, full_matrices=False)
        gaps = (strengths[:-1] / (strengths[1:] + 1e-300))[::-1][
            : min(records - gru.has_bias, gru.hidden)
        ]
        fixed = len(strengths) - 1 - int(np.flatnonzero(gaps >= _GAP).max(initial=-1))
        self.plane = directions[fixed:]
        """The directions in which an input is free."""
        images = images[:, :fixed]
        self.centre = -(constant @ images / (strengths[:fixed] + 1e-300)) @ directions[:fixed]
        onward = np.column_stack((on_state, constant))
        self._onward = np.linalg.qr(onward - images @ (images.T @ onward), mode="r")

    def first_inputs(self) -> list[np.ndarray]:
        """Of the records that go on for a second step."""
        found: list[np.ndarray] = []
        records = len(self.plane) + self.gru.has_bias
        for _ in range(_STARTS_PER_RECORD * records):
            candidate = self._solve_from_random_start(
                self.centre, np.zeros(self.gru.hidden), self.rng.uniform(0.1, 2)
            )
            if candidate is not None:
                min_distance = _SAME * (np.linalg.norm(self.centre) or np.linalg.norm(candidate))
                if all(np.linalg.norm(candidate - other) > min_distance for other in found):
                    found.append(candidate)
            if len(found) == records:
                break
        return found

    def resolve_input(self, inputs: np.ndarray, state: np.ndarray) -> np.ndarray:
        """The input moved to where another step can follow, unless it is a record's last."""
        attempts = (
            self._solve_from_random_start(inputs, state, s)
            for s in np.linspace(0, 1, _STARTS_PER_STEP)
        )
        return next((candidate for candidate in attempts if candidate is not None), inputs)

    def resolve_last_inputs(self, records: list[np.ndarray]) -> None:
        """Moves each record's last input to match its reset gate, which is the ratio of the
        candidate's errors in the recurrence to those in the entry."""
        gru, inputs = self.gru, np.concatenate(records)
        states = np.concatenate(
            [gru.compute_states(sequence, np.arange(len(sequence)) == 0) for sequence in records]
        )
        entry, recurrence = np.split(gru.gradient[2 * gru.hidden :].T, [gru.width + 1])
        errors = np.linalg.lstsq(gru.append_bias(inputs).T, entry)[0]
        gated = np.linalg.lstsq(gru.append_bias(states).T, recurrence, rcond=1e-9)[0]
        for record, last in zip(
            records, np.cumsum([len(sequence) for sequence in records]) - 1, strict=True
        ):
            if len(record) > 1:
                reset = np.clip(gated[last] / (errors[last] + 1e-300), 1e-6, 1 - 1e-6)
                before = gru.entry @ gru.append_bias(record[-1]) + gru.recurrence @ gru.append_bias(
                    states[last]
                )
                trust = errors[last] * reset * (1 - reset)
                slopes = gru.entry[: gru.hidden, :-1] @ self.plane.T * trust[:, None]
                misses = (logit(reset) - before[: gru.hidden]) * trust
                record[-1] += np.linalg.lstsq(slopes, misses)[0] @ self.plane

    def _solve_from_random_start(
        self, inputs: np.ndarray, state: np.ndarray, spread: float
    ) -> np.ndarray | None:
        plane = self.plane * (np.linalg.norm(inputs) or 1)

        def compute_residuals(mixture: np.ndarray) -> np.ndarray:
            following = self.gru.append_bias(self.gru.step(inputs + mixture @ plane, state))
            # Without a bias, a zero input would miss by nothing.
            norm = 1 if self.gru.has_bias else np.linalg.norm(following) + 1e-300
            return self._onward @ following / norm

        start = spread * self.rng.normal(size=len(plane))
        fit = least_squares(compute_residuals, start, method="lm", max_nfev=40 * len(plane))
        is_true = np.linalg.norm(fit.fun) < _TRUE * np.linalg.norm(compute_residuals(fit.x + 0.3))
        return inputs + fit.x @ plane if is_true else None
