"""Comparing every upload with its undefended counterpart, while a training runs."""

from collections.abc import Sequence

import numpy as np
from numba import njit

from fedmm_audit.layout import Layout
from fedmm_audit.limitations import Cause
from fedmm_audit.scoring.exposure import Census
from fedmm_audit.streams import derive_rng

_MIN_COLUMN_SIZE = 256
"""Smaller tensors share a column, since chance alone would move their measures."""
_SIGNATURE_LENGTH = 64
_MAX_TIES = 16
_TIE_WIDTH = 1e-6


class UploadScreen:
    """The `UploadMonitor` of a training. With `aggregates`, it screens sums and not updates."""

    def __init__(
        self,
        layout: Layout,
        victim_sizes: Sequence[float],
        aggregates: bool,
        checks_noise: bool = True,
    ) -> None:
        """`victim_sizes` has each client's record count, and infinity for a malicious one.
        `checks_noise` requires that an upload minus its counterpart is the noise."""
        self.victim_sizes, self.aggregates = victim_sizes, aggregates
        self.checks_noise = checks_noise
        sizes = np.array(layout.sizes)
        self.tensor_ends = np.cumsum(sizes)
        is_large = sizes >= _MIN_COLUMN_SIZE
        self.columns = np.where(is_large, np.cumsum(is_large) - 1, is_large.sum())
        self.column_sizes = np.bincount(self.columns, sizes)
        rng = derive_rng(0, "noise signatures")
        self.signature_indices = np.array(
            [
                end - size + rng.choice(size, _SIGNATURE_LENGTH, replace=False)
                for end, size in zip(self.tensor_ends[is_large], sizes[is_large], strict=True)
            ],
            np.int64,
        ).reshape(-1, _SIGNATURE_LENGTH)
        self.noise_faults: set[Cause] = set()
        self._signatures: set[bytes] = set()
        self._undefended_sum: np.ndarray | float = 0.0
        self._senders: list[tuple[int, int, int]] = []
        self._measures: list[np.ndarray] = []

    def record_update(
        self,
        round_number: int,
        cohort: Sequence[int],
        client: int,
        share: float,
        undefended: np.ndarray,
        sent: np.ndarray,
    ) -> None:
        if self.aggregates:
            self._undefended_sum += share * undefended
        else:
            self._measure_upload((round_number, client, len(cohort)), undefended, sent)

    def record_aggregate(
        self, round_number: int, cohort: Sequence[int], mean: np.ndarray | None
    ) -> None:
        if self.aggregates and mean is not None:
            client = min(cohort, key=self.victim_sizes.__getitem__)
            undefended = np.asarray(self._undefended_sum, np.float32)
            self._measure_upload((round_number, client, len(cohort)), undefended, mean)
        self._undefended_sum = 0.0

    def pop_census(self) -> Census:
        """Of the uploads since the last call."""
        senders = np.array(self._senders, np.int64).reshape(-1, 3)
        measures = np.array(self._measures, np.float32).reshape(-1, 3, len(self.column_sizes))
        self._senders, self._measures = [], []
        return Census(*senders.T, *measures.transpose(1, 0, 2), self.column_sizes)  # type: ignore[call-arg]

    def _measure_upload(
        self, sender: tuple[int, int, int], undefended: np.ndarray, sent: np.ndarray
    ) -> None:
        measures = np.zeros((3, len(self.column_sizes)), np.float32)
        _sum_columns(undefended, sent, self.tensor_ends, self.columns, measures)
        if np.isfinite(measures).all() and np.isfinite(self.victim_sizes[sender[1]]):
            self._senders.append(sender)
            self._measures.append(measures)
            if self.checks_noise:
                self._check_noise(undefended[self.signature_indices], sent[self.signature_indices])

    def _check_noise(self, undefended: np.ndarray, sent: np.ndarray) -> None:
        """On a sample of each tensor, in the rows where the error exceeds the update."""
        errors = sent - undefended
        dominated_share = (np.abs(errors) > np.abs(undefended)).mean(1)
        if not (is_noisy := dominated_share > 0.15).any():
            return
        # Rounding the noised update is harmless, and repeats values in `sent` as well.
        if (_count_ties(errors[is_noisy]) > _count_ties(sent[is_noisy]) + _MAX_TIES).any():
            self.noise_faults.add(Cause.NOISE_SHAPE)
        # Equal noise has equal signs. A deterministic defense's error can repeat too, but it is
        # smaller than the update, or follows the update's signs.
        signs = errors > errors.mean(1, keepdims=True)
        follows_update = np.abs((np.sign(errors) * np.sign(undefended)).mean(1)) > 0.5
        is_noise = (np.abs(signs.mean(1) - 0.5) < 0.25) & (dominated_share > 0.75) & ~follows_update
        signatures = {row.tobytes() for row in np.packbits(signs[is_noise], axis=1)}
        if not self._signatures.isdisjoint(signatures):
            self.noise_faults.add(Cause.NOISE_REUSE)
        self._signatures |= signatures


def _count_ties(rows: np.ndarray) -> np.ndarray:
    ordered = np.sort(rows, axis=1)
    return (np.diff(ordered) <= _TIE_WIDTH * (ordered[:, -1:] - ordered[:, :1])).sum(1)


@njit(cache=True, fastmath={"reassoc", "contract", "nsz"})
def _sum_columns(
    undefended: np.ndarray,
    sent: np.ndarray,
    tensor_ends: np.ndarray,
    columns: np.ndarray,
    measures: np.ndarray,
) -> None:
    """One pass in place of NumPy's six, which would cost as much as a client's training."""
    start, zero, one = 0, np.float32(0), np.float32(1)
    for tensor, end in enumerate(tensor_ends):
        before, after = undefended[start:end], sent[start:end]
        signal, error, agreement = zero, zero, zero
        for index in range(len(before)):
            x, y = before[index], after[index]
            signal += x * x
            error += (y - x) * (y - x)
            sign = one if x > zero else -one if x < zero else zero
            agreement += sign if y > zero else -sign if y < zero else zero
        measures[0, columns[tensor]] += signal
        measures[1, columns[tensor]] += error
        measures[2, columns[tensor]] += agreement
        start = end
