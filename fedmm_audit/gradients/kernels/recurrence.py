"""The GRU's loop over time. Each step works on the records that have not ended yet."""

import numpy as np
from numpy.polynomial import Polynomial

from fedmm_audit.gradients.kernels.compilation import kernel, transpose_aligned
from fedmm_audit.gradients.kernels.layers import Result, Tape
from fedmm_audit.gradients.kernels.packing import Packing
from fedmm_audit.tracing.specs import AffineSpec

_ONE, _HALF = np.float32(1), np.float32(0.5)
_SATURATED = np.float32(9)
"""Where tanh is 1 in single precision."""


def apply_gru(hidden: AffineSpec, tape: Tape, projected: np.ndarray, packing: Packing) -> Result:
    """After its input weights, which are a dense layer of three times the width."""
    weight, bias = tape.get_affine(hidden)
    order = (-packing.lengths).argsort(stable=True)
    lengths, starts = packing.lengths[order], packing.bounds[order]
    by_input = transpose_aligned(weight)
    states, previous, gates = _run_forward(projected, by_input, bias, starts, lengths)

    def run_backward(grad: np.ndarray) -> np.ndarray:
        recurrent = _run_backward(grad, weight, previous, gates, starts, lengths, projected)
        tape.add_affine_gradients(hidden, recurrent, previous, packing)
        return projected

    return states, packing, run_backward


def _expand_lambert_fraction(depth: int) -> tuple[tuple[np.float32, ...], ...]:
    """Lambert's continued fraction for tanh(x) / x, as polynomials in x², highest power first."""
    above, below = Polynomial([1.0]), Polynomial([2.0 * depth + 1])
    for odd in range(2 * depth - 1, 0, -2):
        above, below = below, odd * below + Polynomial([0, 1]) * above
    return tuple(
        tuple((part.coef[::-1] / below.coef[0]).astype(np.float32)) for part in (above, below)
    )


_ABOVE, _BELOW = _expand_lambert_fraction(14)


@kernel
def tanh(x: np.float32) -> np.float32:
    """Unlike the C library's, this runs in vector registers."""
    x = _SATURATED if x > _SATURATED else -_SATURATED if x < -_SATURATED else x
    above, below = _ABOVE[0], _BELOW[0]
    for power in range(1, len(_ABOVE)):
        above, below = above * (x * x) + _ABOVE[power], below * (x * x) + _BELOW[power]
    return x * above / below


@kernel
def _sigmoid(x: np.float32) -> np.float32:
    return _HALF + _HALF * tanh(_HALF * x)


@kernel
def _run_forward(
    projected: np.ndarray,
    by_input: np.ndarray,
    bias: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """`gates` holds the reset and update gates, the candidate, and what the reset gate scales."""
    rows, width = len(projected), len(by_input)
    states, previous = np.empty((rows, width), np.float32), np.empty((rows, width), np.float32)
    gates = np.empty((rows, 4 * width), np.float32)
    state = np.zeros((len(lengths), width), np.float32)
    hidden = np.zeros((len(lengths), 3 * width), np.float32)
    active, last, scaled = len(lengths), np.uintp(2 * width), np.uintp(3 * width)
    for step in range(lengths[0]):
        while lengths[active - 1] <= step:
            active -= 1
        if step:
            np.dot(state[:active], by_input, hidden[:active])
        for record in range(active):
            row = np.uintp(starts[record] + step)
            for i in range(last):
                gates[row, i] = _sigmoid(projected[row, i] + hidden[record, i] + bias[i])
            for i in range(np.uintp(width)):
                gates[row, scaled + i] = hidden[record, last + i] + bias[last + i]
                previous[row, i] = state[record, i]
            for i in range(np.uintp(width)):
                through = gates[row, i] * gates[row, scaled + i]
                gates[row, last + i] = tanh(projected[row, last + i] + through)
            for i in range(np.uintp(width)):
                candidate, update = gates[row, last + i], gates[row, np.uintp(width) + i]
                states[row, i] = candidate + update * (previous[row, i] - candidate)
                state[record, i] = states[row, i]
    return states, previous, gates


@kernel
def _run_backward(
    grad: np.ndarray,
    weight: np.ndarray,
    previous: np.ndarray,
    gates: np.ndarray,
    starts: np.ndarray,
    lengths: np.ndarray,
    projected: np.ndarray,
) -> np.ndarray:
    """The gradient of the hidden products. That of `projected` overwrites it."""
    width = weight.shape[1]
    recurrent = np.empty((len(grad), 3 * width), np.float32)
    hidden = np.empty((len(lengths), 3 * width), np.float32)
    carried = np.zeros((len(lengths), width), np.float32)
    active, second, last, scaled = 0, np.uintp(width), np.uintp(2 * width), np.uintp(3 * width)
    for step in range(lengths[0] - 1, -1, -1):
        while active < len(lengths) and lengths[active] > step:
            active += 1
        for record in range(active):
            row = np.uintp(starts[record] + step)
            for i in range(second):
                grad[row, i] += carried[record, i]
            for i in range(second):
                kept, candidate = _ONE - gates[row, second + i], gates[row, last + i]
                projected[row, last + i] = grad[row, i] * kept * (_ONE - candidate * candidate)
            for i in range(second):
                update, moved = gates[row, second + i], previous[row, i] - gates[row, last + i]
                hidden[record, second + i] = grad[row, i] * moved * update * (_ONE - update)
            for i in range(second):
                hidden[record, last + i] = projected[row, last + i] * gates[row, i]
            for i in range(second):
                closed = _ONE - gates[row, i]
                hidden[record, i] = hidden[record, last + i] * gates[row, scaled + i] * closed
            for i in range(last):
                projected[row, i] = hidden[record, i]
            for i in range(scaled):
                recurrent[row, i] = hidden[record, i]
            if step:
                for i in range(second):
                    grad[row - np.uintp(1), i] += grad[row, i] * gates[row, second + i]
        if step:
            np.dot(hidden[:active], weight, carried[:active])
    return recurrent
