"""How close guesses are to records. Pairwise measures return (records, guesses)."""

from collections.abc import Sequence

import numpy as np
from rapidfuzz import process
from rapidfuzz.distance import LCSseq

MAX_DECIBELS = 60.0
"""Beyond this a copy is exact for any purpose, and larger figures would swamp a mean."""

_SSIM_WINDOW = 7


def _squared_distances(records: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    left, right = (x.reshape(len(x), -1).astype(np.float64) for x in (records, guesses))
    squares = (left**2).sum(1)[:, None] + (right**2).sum(1)
    return np.maximum(squares - 2 * left @ right.T, 0)


def _to_decibels(signal: np.ndarray | float, noise: np.ndarray) -> np.ndarray:
    ratio = (signal + 1e-30) / (noise + 1e-30)
    return np.clip(10 * np.log10(ratio), -MAX_DECIBELS, MAX_DECIBELS)


def psnr(records: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """For pixels in 0-1."""
    return _to_decibels(records[0].size, _squared_distances(records, guesses))


def snr(records: np.ndarray, guesses: np.ndarray, lengths: np.ndarray | None) -> np.ndarray:
    """Over each record's own steps, so that guessing zeros scores 0 dB.

    A flat record scores 0 dB too: any guess would get the least score, and hide other leaks.
    """
    result = np.zeros((len(records), len(guesses)))
    for row, record in enumerate(records):
        end = None if lengths is None else lengths[row]
        errors = _squared_distances(record[None, :end], guesses[:, :end])[0]
        if energy := float(np.square(record[:end], dtype=np.float64).sum()):
            result[row] = _to_decibels(energy, errors)
    return result


def ssim(records: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    """Of aligned pairs of (channels, height, width) images, with a uniform 7x7 window."""
    x, y = records.astype(np.float64), guesses.astype(np.float64)
    window = min(_SSIM_WINDOW, (min(x.shape[-2:]) - 1) // 2 * 2 + 1)
    offsets = (np.arange(side) - np.arange(side - window + 1)[:, None] for side in x.shape[-2:])
    row_windows, column_windows = (((d >= 0) & (d < window)) / window for d in offsets)

    def local_mean(values: np.ndarray) -> np.ndarray:
        return row_windows @ values @ column_windows.T

    mean_x, mean_y = local_mean(x), local_mean(y)
    unbiased = window**2 / max(1, window**2 - 1)
    variances = unbiased * (local_mean(x * x + y * y) - mean_x**2 - mean_y**2)
    covariance = unbiased * (local_mean(x * y) - mean_x * mean_y)
    brightness = (2 * mean_x * mean_y + 0.01**2) / (mean_x**2 + mean_y**2 + 0.01**2)
    return (brightness * (2 * covariance + 0.03**2) / (variances + 0.03**2)).mean((1, 2, 3))


def compute_correlation(records: np.ndarray, guesses: np.ndarray) -> np.ndarray:
    def standardize_rows(values: np.ndarray) -> np.ndarray:
        flat = values.reshape(len(values), -1).astype(np.float64)
        flat -= flat.mean(1, keepdims=True)
        return flat / (np.linalg.norm(flat, axis=1, keepdims=True) + 1e-9)

    return standardize_rows(records) @ standardize_rows(guesses).T


def token_set(tokens: np.ndarray) -> np.ndarray:
    return np.unique(tokens[tokens > 0])


def token_f1(tokens: np.ndarray, predicted: np.ndarray) -> float:
    """Between the set of tokens in some records and a guessed set."""
    truth = token_set(tokens)
    return 2 * len(np.intersect1d(truth, predicted)) / max(1, len(truth) + len(predicted))


def rouge_l(texts: Sequence[np.ndarray], guesses: Sequence[np.ndarray]) -> np.ndarray:
    """The F score of each pair's longest common subsequence."""
    rows, columns = ([text.tolist() for text in side] for side in (texts, guesses))
    total_lengths = np.add.outer(list(map(len, rows)), list(map(len, columns)))
    return 2 * process.cdist(rows, columns, scorer=LCSseq.similarity) / total_lengths.clip(min=1)


def count_overlap(counts: np.ndarray, guessed: np.ndarray) -> float:
    """The share of labels that two counts by class have in common."""
    total = counts.sum() + guessed.sum()
    return float(2 * np.minimum(counts, guessed).sum() / total) if total else 1.0
