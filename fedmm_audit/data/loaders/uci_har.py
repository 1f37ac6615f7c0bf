"""UCI-HAR: six activities, already filtered and cut into half-overlapping windows."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedmm_audit.data.corpus import Corpus
from fedmm_audit.data.loaders.files import Download, Files
from fedmm_audit.data.loaders.motion import WINDOW, build_motion_corpus
from fedmm_audit.data.loaders.tables import map_keys, read_integers, read_numbers, wrap_read_errors

DOWNLOAD = Download(
    title="UCI-HAR",
    url="https://doi.org/10.24432/C54S4K",
    layout="train/ and test/, each with subject_SPLIT.txt, y_SPLIT.txt and "
    "Inertial Signals/body_{acc,gyro}_{x,y,z}_SPLIT.txt",
    archives=r"uci.?har|human.activity.recognition",
)
CREDIT = "UCI-HAR: Anguita et al., DOI 10.24432/C54S4K. Not for commercial use."
ACTIVITIES = {
    "1": "walking",
    "2": "walking_upstairs",
    "3": "walking_downstairs",
    "4": "sitting",
    "5": "standing",
    "6": "laying",
}
_SPLITS = ("train", "test")


def read_corpus(files: Files, fold: int) -> Corpus:
    directory = files.find_directory(
        *(name for split in _SPLITS for name in _list_signal_files(split))
    )
    tables = [_read_labels(directory, split) for split in _SPLITS]
    windows = [
        np.stack(
            [_read_rows(directory / name, len(table)) for name in _list_signal_files(split)],
            axis=-1,
        )
        for split, table in zip(_SPLITS, tables, strict=True)
    ]
    table = pd.concat(tables, ignore_index=True)
    # Rows are in time order, so a run of one subject and activity holds all that overlap.
    bouts = table[["subject", "label"]]
    table["block"] = (bouts != bouts.shift()).any(axis=1).cumsum().astype(str)
    return build_motion_corpus(np.concatenate(windows), table, list(ACTIVITIES.values()), CREDIT)


def _list_signal_files(split: str) -> list[str]:
    return [
        f"{split}/Inertial Signals/body_{sensor}_{axis}_{split}.txt"
        for sensor in ("acc", "gyro")
        for axis in "xyz"
    ]


def _read_labels(directory: Path, split: str) -> pd.DataFrame:
    subjects = read_integers(directory / split / f"subject_{split}.txt", 1)[:, 0]
    path = directory / split / f"y_{split}.txt"
    with wrap_read_errors(path):
        labels = map_keys(read_integers(path, 1)[:, 0].tolist(), ACTIVITIES, "activity")
        _check_row_count(len(labels), len(subjects))
    locations = [f"{split}/Inertial Signals, row {row + 1}" for row in range(len(labels))]
    return pd.DataFrame(
        {"label": labels, "subject": subjects.astype(str), "split": split, "location": locations}
    )


def _read_rows(path: Path, count: int) -> np.ndarray:
    with wrap_read_errors(path):
        rows = read_numbers(path, WINDOW)
        _check_row_count(len(rows), count)
        if not np.isfinite(rows).all():
            raise ValueError("a value is missing or not finite")
    return rows


def _check_row_count(actual: int, expected: int) -> None:
    if actual != expected:
        raise ValueError(f"it has {actual} rows, but the list of subjects has {expected}")
