"""Rules of the published protocols that several datasets share."""

from collections.abc import Iterable, Sequence

import numpy as np
import pandas as pd

SUBJECT_FOLDS = 5
MAX_TOKENS = 64
"""FedMultimodal sets no limit, but records are stored padded."""


def select_fold_subjects(subjects: Iterable[str], fold: int) -> set[str]:
    """The test subjects of a fold, counted from 1: a run of the sorted subjects, unshuffled."""
    return set(np.array_split(np.array(sorted(set(subjects))), SUBJECT_FOLDS)[fold - 1].tolist())


def assign_splits(subjects: Iterable[str], test_subjects: set[str]) -> list[str]:
    return ["test" if subject in test_subjects else "train" for subject in subjects]


def mask_by_client_size(clients: pd.Series, splits: pd.Series, min_records: int) -> np.ndarray:
    """Mask out the training records of clients with fewer than `min_records`."""
    training = splits == "train"
    return (~training | (training.groupby(clients).transform("sum") >= min_records)).to_numpy()


def wrap_single_labels(labels: pd.Series | Sequence[str]) -> list[tuple[str]]:
    return [(label,) for label in labels]
