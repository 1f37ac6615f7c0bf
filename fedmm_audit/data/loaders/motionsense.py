"""MotionSense: six activities, recorded by a phone in a trouser pocket."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedmm_audit.data.corpus import Corpus
from fedmm_audit.data.loaders.files import Download, Files, list_files
from fedmm_audit.data.loaders.motion import HALF_OVERLAP, build_motion_corpus, cut_windows
from fedmm_audit.data.loaders.tables import map_keys, read_table, select_columns, wrap_read_errors

DOWNLOAD = Download(
    title="MotionSense",
    url="https://github.com/mmalekzadeh/motion-sense",
    layout="A_DeviceMotion_data/{dws,ups,wlk,jog,sit,std}_TRIAL/sub_N.csv, "
    "and data_subjects_info.csv for the subjects' gender",
    archives=r"motion.?sense|devicemotion",
    excluded_names=r"^(B_Accelerometer|C_Gyroscope)_data",
)
CREDIT = "MotionSense: Malekzadeh et al., IoTDI 2019. MIT licence."
_ACTIVITIES = {
    "dws": "downstairs",
    "ups": "upstairs",
    "wlk": "walking",
    "jog": "jogging",
    "sit": "sitting",
    "std": "standing",
}
_SUBJECTS = "data_subjects_info.csv"


def read_corpus(files: Files, fold: int) -> Corpus:
    patterns = {f"{code}_*/sub_*.csv": activity for code, activity in _ACTIVITIES.items()}
    directory = files.find_directory(*patterns)
    signals, recordings = [], []
    for pattern, activity in patterns.items():
        for path in list_files(directory, pattern):
            signals.append(_read_trial(path))
            location = path.relative_to(directory).as_posix()
            recordings.append((activity, path.stem.removeprefix("sub_"), location))
    table = pd.DataFrame(recordings, columns=["label", "subject", "location"])
    attributes = []
    if metadata_directory := files.search_unpacked(_SUBJECTS):
        table["gender"] = _read_genders(metadata_directory / _SUBJECTS, table["subject"])
        attributes.append("gender")
    windows, table = cut_windows(signals, table, HALF_OVERLAP)
    return build_motion_corpus(windows, table, list(_ACTIVITIES.values()), CREDIT, attributes)


def _read_trial(path: Path) -> np.ndarray:
    with wrap_read_errors(path):
        table = pd.read_csv(path, dtype=np.float32)
        user, gravity, rotation = (
            select_columns(table, [f"{name}.{axis}" for axis in "xyz"]).to_numpy()
            for name in ("userAcceleration", "gravity", "rotationRate")
        )
    # The phone reports acceleration as separate user and gravity components.
    return np.hstack([user + gravity, rotation])


def _read_genders(path: Path, subjects: pd.Series) -> list[str]:
    with wrap_read_errors(path):
        metadata = read_table(path, ["code", "gender"])
        genders = map_keys(metadata["gender"], {"0": "female", "1": "male"}, "gender")
        return map_keys(subjects, dict(zip(metadata["code"], genders, strict=True)), "subject")
