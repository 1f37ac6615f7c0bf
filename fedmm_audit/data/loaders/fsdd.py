"""The Free Spoken Digit Dataset."""

import re

import pandas as pd

from fedmm_audit.data.corpus import Corpus, Source
from fedmm_audit.data.loaders.files import Download, Files, list_files
from fedmm_audit.data.loaders.protocol import wrap_single_labels
from fedmm_audit.data.loaders.tables import map_keys, read_table, wrap_read_errors

DOWNLOAD = Download(
    title="the Free Spoken Digit Dataset",
    url="https://github.com/Jakobovski/free-spoken-digit-dataset",
    layout="recordings/DIGIT_SPEAKER_INDEX.wav",
    archives=r"fsdd|spoken.digit|recordings",
)
CREDIT = "Free Spoken Digit Dataset: Jackson et al. CC BY-SA 4.0."
_CLIPS = "[0-9]_*_*.wav"
_TEST_TAKES = 5
_MAX_FRAMES = 100
_WORDS = ("zero", "one", "two", "three", "four", "five", "six", "seven", "eight", "nine")
_SPEAKERS = "speakers.csv"


def read_corpus(files: Files, fold: int) -> Corpus:
    clips = list_files(files.find_directory(_CLIPS), _CLIPS)
    rows = []
    for clip in clips:
        with wrap_read_errors(clip):
            if not (name := re.fullmatch(r"(\d)_(.+)_(\d+)", clip.stem)):
                raise ValueError("its name is not DIGIT_SPEAKER_INDEX.wav")
        rows.append((name[1], name[2], "test" if int(name[3]) < _TEST_TAKES else "train"))
    table = pd.DataFrame(rows, columns=["digit", "speaker", "split"])
    return Corpus(
        sources={"audio": Source("audio", clips, max_length=_MAX_FRAMES)},
        labels=wrap_single_labels(table["digit"]),
        classes=tuple("0123456789"),
        transcripts=[_WORDS[int(digit)] for digit in table["digit"]],
        clients=table["speaker"].tolist(),
        subjects=table["speaker"].tolist(),
        splits=table["split"].tolist(),
        attributes={"accent": accents}
        if (accents := _read_accents(files, table["speaker"]))
        else {},
        locations=[clip.name for clip in clips],
        credit=CREDIT,
    )


def _read_accents(files: Files, speakers: pd.Series) -> list[str] | None:
    if not (directory := files.search_unpacked(_SPEAKERS)):
        return None
    with wrap_read_errors(directory / _SPEAKERS):
        metadata = read_table(directory / _SPEAKERS, ["speaker", "accent"])
        accents = dict(zip(metadata["speaker"], metadata["accent"], strict=True))
        return map_keys(speakers, accents, "speaker")
