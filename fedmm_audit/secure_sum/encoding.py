"""Fixed-point numbers modulo 2^32, scaled so that a cohort's sum cannot overflow."""

import math
from dataclasses import dataclass

import numpy as np
from numpy.typing import ArrayLike, NDArray

from fedmm_audit.errors import InputError, RunError

Words = NDArray[np.uint32]

MAX_CLIENTS = 2**16 - 1  # leaves each value 16 bits, its sign included
_BLOCK_SIZE = 2**15


@dataclass(frozen=True)
class FixedPoint:
    """Encodes values in [-range, range] for a sum over at most `clients` vectors."""

    range: float
    clients: int

    def __post_init__(self) -> None:
        if not 1e-100 <= self.range <= 1e100:
            raise InputError(f"A secure sum's range must be 1e-100 to 1e100, got {self.range}.")
        if not 1 <= self.clients <= MAX_CLIENTS:
            raise InputError(
                f"A secure sum takes 1 to {MAX_CLIENTS:,} clients, so that each value keeps "
                f"16 of the 32 bits; got {self.clients:,}."
            )

    @property
    def levels(self) -> int:
        """The integer that encodes `range`."""
        return (2**31 - 1) // self.clients

    @property
    def step(self) -> float:
        """The distance between neighbouring levels. Rounding moves a value by at most half."""
        return self.range / self.levels

    def max_rounding_norm(self, size: int) -> float:
        """The maximum L2 norm of the rounding error of a vector of `size` values."""
        return self.step * math.sqrt(size) / 2

    def encode(self, values: ArrayLike) -> tuple[Words, int]:
        """Return the nearest levels, in the shape of `values`, and the count of clipped values."""
        array = np.asarray(values)
        flat = array.reshape(-1)
        encoded = np.empty(flat.size, np.int32)
        # Single precision cannot hold every level, and could round past the last one.
        scratch = np.empty(min(flat.size, _BLOCK_SIZE), np.float64)
        saturated = 0
        for start in range(0, flat.size, _BLOCK_SIZE):
            source = flat[start : start + _BLOCK_SIZE]
            block = scratch[: source.size]
            block[:] = source
            low, high = float(source.min()), float(source.max())
            if not (math.isfinite(low) and math.isfinite(high)):
                raise RunError("A secure sum was given NaN or infinity: training has diverged.")
            if max(-low, high) > self.range:
                saturated += int(np.count_nonzero(np.abs(block) > self.range))
                np.clip(block, -self.range, self.range, out=block)
            block *= self.levels / self.range
            encoded[start : start + _BLOCK_SIZE] = np.rint(block, out=block)
        return encoded.view(np.uint32).reshape(array.shape), saturated

    def decode(self, total: Words) -> NDArray[np.float64]:
        """The value of one encoded vector, or of a sum of up to `clients` of them."""
        if total.dtype != np.uint32:
            raise InputError(f"An encoded sum has type uint32, got {total.dtype}.")
        return total.view(np.int32).astype(np.float64) * self.step
