"""CREMA-D: four emotions in acted sentences, labelled by what raters saw and heard."""

from pathlib import Path

import pandas as pd

from fedmm_audit.data.corpus import Corpus, Source
from fedmm_audit.data.loaders.files import Download, Files, list_files
from fedmm_audit.data.loaders.protocol import (
    assign_splits,
    select_fold_subjects,
    wrap_single_labels,
)
from fedmm_audit.data.loaders.tables import map_keys, read_table, wrap_read_errors

DOWNLOAD = Download(
    title="CREMA-D",
    url="https://github.com/CheyneyComputerScience/CREMA-D (clone it with git-lfs)",
    layout="AudioWAV/*.wav, VideoFlash/*.flv, VideoDemographics.csv and "
    "processedResults/summaryTable.csv",
    archives=r"crema",
)
CREDIT = "CREMA-D: Cao et al., 2014. ODbL 1.0."
_EMOTIONS = {"A": "anger", "S": "sadness", "H": "happiness", "N": "neutral"}
_EXCLUDED_CLIP = "1076_MTI_SAD_XX"
_VOTES = "processedResults/summaryTable.csv"
_ACTORS = "VideoDemographics.csv"
_ATTRIBUTES = ("Sex", "Race", "Ethnicity")
_MAX_AUDIO_FRAMES = 600
_MAX_VIDEO_FRAMES = 10


def read_corpus(files: Files, fold: int) -> Corpus:
    directory = files.find_directory(_VOTES, _ACTORS, "AudioWAV/*.wav")
    table = read_table(directory / _VOTES, ["FileName", "MultiModalVote"])
    table = table.assign(actor=[name.partition("_")[0] for name in table["FileName"]])
    # Folds come from the whole table, so that a partial copy has the published ones.
    test_actors = select_fold_subjects(table["actor"], fold)
    present = {path.stem for path in list_files(directory, "AudioWAV/*.wav")} - {_EXCLUDED_CLIP}
    # A tied vote, such as `H:N`, is none of the four emotions.
    table = table[table["FileName"].isin(present) & table["MultiModalVote"].isin(_EMOTIONS)]
    names, actors = table["FileName"].tolist(), table["actor"].tolist()
    audio_paths = [directory / "AudioWAV" / f"{name}.wav" for name in names]
    videos = [directory / "VideoFlash" / f"{name}.flv" for name in names]
    return Corpus(
        sources={
            "audio": Source("audio", audio_paths, max_length=_MAX_AUDIO_FRAMES),
            "video": Source("video", videos, max_length=_MAX_VIDEO_FRAMES),
        },
        labels=wrap_single_labels(map_keys(table["MultiModalVote"], _EMOTIONS, "vote")),
        classes=tuple(_EMOTIONS.values()),
        metric="uar",
        clients=actors,
        subjects=actors,
        splits=assign_splits(actors, test_actors),
        attributes={**_read_attributes(directory / _ACTORS, table["actor"])},
        locations=names,
        credit=CREDIT,
    )


def _read_attributes(path: Path, actors: pd.Series) -> dict[str, list[str]]:
    metadata = read_table(path, ["ActorID", *_ATTRIBUTES]).set_index("ActorID")
    with wrap_read_errors(path):
        return {
            name.lower(): map_keys(actors, metadata[name].str.lower().to_dict(), "actor")
            for name in _ATTRIBUTES
        }
