"""HAPT: the raw recordings behind UCI-HAR, cut into the same windows."""

from functools import cache
from pathlib import Path

import numpy as np
import pandas as pd

from fedmm_audit.data.corpus import Corpus
from fedmm_audit.data.loaders.files import Download, Files
from fedmm_audit.data.loaders.motion import HALF_OVERLAP, build_motion_corpus, cut_windows
from fedmm_audit.data.loaders.protocol import assign_splits
from fedmm_audit.data.loaders.tables import read_integers, read_numbers, wrap_read_errors
from fedmm_audit.data.loaders.uci_har import ACTIVITIES

DOWNLOAD = Download(
    title="HAPT",
    url="https://doi.org/10.24432/C54G7M",
    layout="RawData/labels.txt beside RawData/{acc,gyro}_expXX_userYY.txt",
    archives=r"hapt|postural.transitions",
)
CREDIT = "HAPT: Reyes-Ortiz et al., DOI 10.24432/C54G7M. Not for commercial use."
TEST_SUBJECTS = {"2", "4", "9", "10", "12", "13", "18", "20", "24"}


def read_corpus(files: Files, fold: int) -> Corpus:
    directory = files.find_directory("labels.txt", "acc_exp*_user*.txt", "gyro_exp*_user*.txt")

    @cache
    def read_recording(path: Path) -> np.ndarray:
        DOWNLOAD.require_paths([path])
        return read_numbers(path, 3)

    def read_segment(path: Path, first: int, last: int) -> np.ndarray:
        with wrap_read_errors(path):
            rows = read_recording(path)
            if not 1 <= first <= last <= len(rows):
                raise ValueError(f"labels.txt names rows {first}-{last}, but it has {len(rows)}")
        return rows[first - 1 : last]

    signals, recordings = [], []
    for experiment, user, activity, first, last in read_integers(directory / "labels.txt", 5):
        # Activities 7-12 are transitions between postures, which UCI-HAR lacks.
        if str(activity) in ACTIVITIES:
            stem = f"exp{experiment:02}_user{user:02}.txt"
            sensors = [
                read_segment(directory / f"{name}_{stem}", first, last) for name in ("acc", "gyro")
            ]
            signals.append(np.hstack(sensors))
            location = f"{{acc,gyro}}_{stem}, rows {first}-{last}"
            recordings.append((ACTIVITIES[str(activity)], str(user), location))
    table = pd.DataFrame(recordings, columns=["label", "subject", "location"])
    table["split"] = assign_splits(table["subject"], TEST_SUBJECTS)
    windows, table = cut_windows(signals, table, HALF_OVERLAP)
    return build_motion_corpus(windows, table, list(ACTIVITIES.values()), CREDIT)
