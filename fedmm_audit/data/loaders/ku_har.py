"""KU-HAR: the eight of its eighteen activities that FedMultimodal uses."""

import pandas as pd

from fedmm_audit.data.corpus import Corpus
from fedmm_audit.data.loaders.files import Download, Files, list_files
from fedmm_audit.data.loaders.motion import WINDOW, build_motion_corpus, cut_windows
from fedmm_audit.data.loaders.protocol import (
    assign_splits,
    mask_by_client_size,
    select_fold_subjects,
)
from fedmm_audit.data.loaders.tables import read_numbers

DOWNLOAD = Download(
    title="KU-HAR",
    url="https://data.mendeley.com/datasets/45f952y38r/5",
    layout="2.Trimmed_interpolated_data.zip, or its folders such as 0.Stand/SUBJECT_*.csv",
    archives=r"45f952y38r|ku.?har|trimmed",
    excluded_names=r"raw_time",
)
CREDIT = "KU-HAR: Sikder and Nahid, DOI 10.17632/45f952y38r.5. CC BY 4.0."
_ACTIVITIES = {
    "0.Stand": "stand",
    "1.Sit": "sit",
    "11.Walk": "walk",
    "5.Lay": "lay",
    "8.Jump": "jump",
    "14.Run": "run",
    "15.Stair-up": "stair_up",
    "16.Stair-down": "stair_down",
}
_EXCLUDED_SUBJECT = "1101"
_MIN_WINDOWS = 10
_SENSOR_COLUMNS = [1, 2, 3, 5, 6, 7]  # Columns 0 and 4 are each sensor's timestamps.


def read_corpus(files: Files, fold: int) -> Corpus:
    directory = files.find_directory(*(f"{name}/*_*.csv" for name in _ACTIVITIES))
    signals, recordings = [], []
    for name, activity in _ACTIVITIES.items():
        for path in list_files(directory / name, "*_*.csv"):
            subject = path.name.partition("_")[0]
            if subject != _EXCLUDED_SUBJECT:
                # Every second row, so that a window of 128 samples spans 256 rows.
                signals.append(read_numbers(path, 8, ",")[::2, _SENSOR_COLUMNS])
                recordings.append((activity, subject, f"{name}/{path.name}"))
    table = pd.DataFrame(recordings, columns=["label", "subject", "location"])
    table["split"] = assign_splits(table["subject"], select_fold_subjects(table["subject"], fold))
    windows, table = cut_windows(signals, table, WINDOW)
    kept = mask_by_client_size(table["subject"], table["split"], _MIN_WINDOWS)
    return build_motion_corpus(windows[kept], table[kept], list(_ACTIVITIES.values()), CREDIT)
