"""Where a backward pass leaves the gradients of weights."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import pairwise, starmap

import numpy as np

from fedmm_audit.gradients.kernels.compilation import kernel
from fedmm_audit.gradients.kernels.packing import Packing

Restore = Callable[[np.ndarray], np.ndarray]
"""From the order that a kernel computes gradients in to that of their weight."""


@dataclass(frozen=True)
class SumAccumulator:
    """Sums over each client's records."""

    gradients: dict[str, np.ndarray]
    """To be filled, with a first axis of clients. What it holds beforehand does not matter."""
    bounds: np.ndarray
    """Each client's first record, and then the number of records. `add_explicit` takes a gradient
    for each of these parts."""

    def add_weight(
        self, name: str, outputs: np.ndarray, inputs: np.ndarray, packing: Packing
    ) -> None:
        for gradient, rows in zip(self.gradients[name], self._slice_clients(packing), strict=True):
            # BLAS is slow at the outer product of a single row.
            multiply = np.multiply if rows.stop - rows.start == 1 else np.dot
            multiply(outputs[rows].T, inputs[rows], out=gradient)

    def add_bias(self, name: str, outputs: np.ndarray, packing: Packing) -> None:
        self.gradients[name][:] = _sum_parts(outputs, packing.bounds[self.bounds])

    def add_table(
        self, name: str, outputs: np.ndarray, tokens: np.ndarray, packing: Packing
    ) -> None:
        clients = np.arange(len(self.bounds) - 1).repeat(np.diff(packing.bounds[self.bounds]))
        self.gradients[name][:] = 0
        np.add.at(self.gradients[name], (clients, tokens), outputs)

    def add_explicit(self, name: str, gradients: np.ndarray, restore: Restore) -> None:
        self.gradients[name][:] = restore(gradients)

    def _slice_clients(self, packing: Packing) -> Iterator[slice]:
        return starmap(slice, pairwise(packing.bounds[self.bounds].tolist()))


@dataclass
class ClippingAccumulator:
    """Computes per-sample gradient norms from activations, and defers the sums until then."""

    sums: SumAccumulator
    _deferred: list[Callable[[np.ndarray], None]] = field(default_factory=list)

    def __post_init__(self) -> None:
        self.bounds = np.arange(self.sums.bounds[-1] + 1)
        self._squares = np.zeros(self.sums.bounds[-1])

    def add_weight(
        self, name: str, outputs: np.ndarray, inputs: np.ndarray, packing: Packing
    ) -> None:
        self._squares += _compute_squared_norms(outputs, inputs, packing.bounds)
        self._defer_sum(
            outputs, packing, lambda scaled: self.sums.add_weight(name, scaled, inputs, packing)
        )

    def add_bias(self, name: str, outputs: np.ndarray, packing: Packing) -> None:
        self.add_explicit(name, _sum_parts(outputs, packing.bounds), lambda sums: sums)

    def add_table(
        self, name: str, outputs: np.ndarray, tokens: np.ndarray, packing: Packing
    ) -> None:
        added, indices = packing.pad_rows(outputs), packing.pad_rows(tokens)
        same_row = indices[:, :, None] == indices[:, None]
        self._squares += ((added @ added.mT) * same_row).sum((1, 2))
        self._defer_sum(
            outputs, packing, lambda scaled: self.sums.add_table(name, scaled, tokens, packing)
        )

    def add_explicit(self, name: str, gradients: np.ndarray, restore: Restore) -> None:
        flat = gradients.reshape(len(gradients), -1)
        self._squares += np.vecdot(flat, flat)

        def add_scaled(factors: np.ndarray) -> None:
            sums = [factors[a:b] @ flat[a:b] for a, b in pairwise(self.sums.bounds.tolist())]
            self.sums.add_explicit(name, np.reshape(sums, (-1, *gradients.shape[1:])), restore)

        self._deferred.append(add_scaled)

    def apply_clipping(self, clip: float) -> None:
        factors = clip / np.sqrt(self._squares.clip(min=0)).clip(min=clip)
        while self._deferred:
            self._deferred.pop()(factors.astype(np.float32))

    def _defer_sum(
        self, outputs: np.ndarray, packing: Packing, add: Callable[[np.ndarray], None]
    ) -> None:
        self._deferred.append(
            lambda factors: add(outputs * factors.repeat(packing.lengths)[:, None])
        )


GradientAccumulator = SumAccumulator | ClippingAccumulator


@kernel
def _sum_parts(rows: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    sums = np.zeros((len(bounds) - 1, rows.shape[1]), np.float32)
    for part in range(len(sums)):
        for row in range(np.uintp(bounds[part]), np.uintp(bounds[part + 1])):
            for i in range(rows.shape[1]):
                sums[part, i] += rows[row, i]
    return sums


@kernel
def _compute_squared_norms(
    outputs: np.ndarray, inputs: np.ndarray, bounds: np.ndarray
) -> np.ndarray:
    """Of each record's sum of outer products, from the inner products of its rows."""
    squares = np.zeros(len(bounds) - 1)
    for record in range(len(squares)):
        left, right = (
            outputs[bounds[record] : bounds[record + 1]],
            inputs[bounds[record] : bounds[record + 1]],
        )
        first, second = np.dot(left, left.T), np.dot(right, right.T)
        for i in range(len(first)):
            for j in range(len(first)):
                squares[record] += first[i, j] * second[i, j]
    return squares
