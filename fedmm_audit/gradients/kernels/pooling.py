"""Kernels that reduce a record's rows to one."""

from collections.abc import Sequence

import numpy as np

from fedmm_audit.gradients.kernels.compilation import kernel
from fedmm_audit.gradients.kernels.layers import Kernel, Result, Tape, run_kernels
from fedmm_audit.gradients.kernels.packing import Packing


def apply_mean(tape: Tape, rows: np.ndarray, packing: Packing) -> Result:
    """Zeros for a record without rows."""
    counts = np.maximum(packing.lengths, 1).astype(np.float32)[:, None]
    means = packing.pad_rows(rows).sum(1) / counts
    return means, _pack_one_each(packing), lambda grad: (grad / counts).repeat(packing.lengths, 0)


def select_last(tape: Tape, rows: np.ndarray, packing: Packing) -> Result:
    indices = packing.bounds[1:][packing.lengths > 0] - 1

    def run_backward(grad: np.ndarray) -> np.ndarray:
        input_gradient = np.zeros_like(rows)
        input_gradient[indices] = grad
        return input_gradient

    return rows[indices], Packing(packing.lengths.clip(max=1)), run_backward


def apply_flatten(
    width: int, channels_first: bool, tape: Tape, rows: np.ndarray, packing: Packing
) -> Result:
    """Into one row of `width` for each record that has any."""
    present = Packing(packing.lengths.clip(max=1))
    positions, channels = width // rows.shape[1], rows.shape[1]
    maps = rows.reshape(present.bounds[-1], positions, channels)

    def run_backward(grad: np.ndarray) -> np.ndarray:
        grad = grad.reshape(-1, channels, positions).mT if channels_first else grad
        return np.ascontiguousarray(grad).reshape(rows.shape)

    flat = np.ascontiguousarray(maps.mT if channels_first else maps)
    return flat.reshape(len(maps), width), present, run_backward


def apply_attention(
    scoring: Sequence[Kernel], tape: Tape, rows: np.ndarray, packing: Packing
) -> Result:
    """For each column of the scores, the mean of a record's rows under their softmax."""
    shares, _, score_backward = run_kernels(scoring, tape, rows, packing)
    if shares.shape[0] != len(rows):
        raise ValueError("attention needs a score for each row")
    shares = shares.copy()
    fused = _sum_by_softmax(rows, shares, packing.bounds)

    def run_backward(grad: np.ndarray) -> np.ndarray:
        grad = grad.reshape(fused.shape)
        direct, scores = _differentiate_attention(grad, fused, rows, shares, packing.bounds)
        direct += score_backward(scores)
        return direct

    return fused.reshape(len(fused), -1), _pack_one_each(packing), run_backward


def _pack_one_each(packing: Packing) -> Packing:
    return Packing(np.ones_like(packing.lengths))


@kernel
def _sum_by_softmax(rows: np.ndarray, scores: np.ndarray, bounds: np.ndarray) -> np.ndarray:
    """For each record and head. The scores become each row's share."""
    fused = np.zeros((len(bounds) - 1, scores.shape[1], rows.shape[1]), np.float32)
    for record in range(len(fused)):
        first, stop = np.uintp(bounds[record]), np.uintp(bounds[record + 1])
        for head in range(scores.shape[1]):
            top, total = np.float32(-np.inf), np.float32(0)
            for row in range(first, stop):
                top = max(top, scores[row, head])
            for row in range(first, stop):
                scores[row, head] = np.exp(scores[row, head] - top)
                total += scores[row, head]
            for row in range(first, stop):
                share = scores[row, head] = scores[row, head] / total
                for i in range(rows.shape[1]):
                    fused[record, head, i] += share * rows[row, i]
    return fused


@kernel
def _differentiate_attention(
    grad: np.ndarray, fused: np.ndarray, rows: np.ndarray, shares: np.ndarray, bounds: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """The gradients of the rows as summands, and of their scores before the softmax."""
    direct, scores = np.zeros(rows.shape, np.float32), np.empty(shares.shape, np.float32)
    for record in range(len(fused)):
        for row in range(np.uintp(bounds[record]), np.uintp(bounds[record + 1])):
            for head in range(shares.shape[1]):
                share, pull = shares[row, head], np.float32(0)
                for i in range(rows.shape[1]):
                    direct[row, i] += share * grad[record, head, i]
                    pull += grad[record, head, i] * (rows[row, i] - fused[record, head, i])
                scores[row, head] = share * pull
    return direct, scores
