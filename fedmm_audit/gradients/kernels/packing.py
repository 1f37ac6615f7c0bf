"""Records of unequal length as the rows of one matrix, record after record."""

import numpy as np


class Packing:
    def __init__(self, lengths: np.ndarray) -> None:
        self.lengths = lengths
        """Each record's number of rows."""
        self.bounds = np.zeros(len(lengths) + 1, np.int64)
        """Each record's first row, and then the number of rows."""
        np.add.accumulate(lengths, out=self.bounds[1:])

    def pack_rows(self, padded: np.ndarray) -> np.ndarray:
        """The rows that records have, out of (records, steps, ...)."""
        if self.bounds[-1] == len(padded) * padded.shape[1]:
            return padded.reshape(-1, *padded.shape[2:])
        return padded[self._build_mask(padded.shape[1])]

    def pad_rows(self, rows: np.ndarray) -> np.ndarray:
        """As (records, steps, ...), with zeros past a record's end."""
        mask = self._build_mask(max(1, self.lengths.max()))
        padded = np.zeros((*mask.shape, *rows.shape[1:]), rows.dtype)
        padded[mask] = rows
        return padded

    def _build_mask(self, step_count: int) -> np.ndarray:
        return np.arange(step_count) < self.lengths[:, None]
