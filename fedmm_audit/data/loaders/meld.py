"""MELD: four emotions in lines from the series Friends, as sound and text."""

import pandas as pd

from fedmm_audit.data.corpus import Corpus, Source
from fedmm_audit.data.loaders.archives import resolve_inside
from fedmm_audit.data.loaders.files import Download, Files
from fedmm_audit.data.loaders.protocol import MAX_TOKENS, mask_by_client_size, wrap_single_labels
from fedmm_audit.data.loaders.tables import format_row_locations, read_table, wrap_read_errors

DOWNLOAD = Download(
    title="MELD",
    url="https://affective-meld.github.io/",
    layout="{train,dev,test}_sent_emo.csv, and diaD_uttU.mp4 in train_splits/, "
    "dev_splits_complete/ and output_repeated_splits_test/",
    archives=r"meld|^(train|dev|test)\.tar",
)
CREDIT = "MELD: Poria et al., ACL 2019. GPL-3.0."
_EMOTIONS = ("neutral", "sadness", "joy", "anger")
_CLIP_DIRECTORIES = {
    "train": "train_splits",
    "dev": "dev_splits_complete",
    "test": "output_repeated_splits_test",
}
# The publisher's archive holds a corrupt file for the first, and none for the second.
_BROKEN_CLIPS = {"train": ["dia125_utt3.mp4"], "dev": ["dia110_utt7.mp4"], "test": []}
# FedMultimodal's list of speakers who make no client, most being crowds or unnamed extras.
_GENERIC_SPEAKERS = ("All", "Man", "Policeman", "Tag", "Woman")
_MIN_UTTERANCES = 11
_MAX_FRAMES = 1000


def read_corpus(files: Files, fold: int) -> Corpus:
    table = pd.concat([_read_split(files, split) for split in _CLIP_DIRECTORIES], ignore_index=True)
    table = table[(table["split"] != "train") | ~table["Speaker"].isin(_GENERIC_SPEAKERS)]
    table = table[mask_by_client_size(table["client"], table["split"], _MIN_UTTERANCES)]
    return Corpus(
        sources={
            "audio": Source("audio", table["clip"].tolist(), max_length=_MAX_FRAMES),
            "text": Source("text", table["Utterance"].tolist(), max_length=MAX_TOKENS),
        },
        labels=wrap_single_labels(table["Emotion"]),
        classes=_EMOTIONS,
        metric="uar",
        clients=table["client"].tolist(),
        subjects=table["Speaker"].tolist(),
        splits=table["split"].tolist(),
        locations=table["location"].tolist(),
        credit=CREDIT,
    )


def _read_split(files: Files, split: str) -> pd.DataFrame:
    path = files.find_file(f"{split}_sent_emo.csv")
    columns = ["Utterance", "Speaker", "Emotion", "Dialogue_ID", "Utterance_ID", "Season"]
    table = read_table(path, columns)
    names = "dia" + table["Dialogue_ID"] + "_utt" + table["Utterance_ID"] + ".mp4"
    # A run on text alone needs no clips, so their absence is not an error yet.
    clips = (files.search_directory(_CLIP_DIRECTORIES[split]) or path.parent) / _CLIP_DIRECTORIES[
        split
    ]
    with wrap_read_errors(path):
        table = table.assign(
            clip=[resolve_inside(clips, name) for name in names],
            client=table["Speaker"] + ", season " + table["Season"],
            split=split,
            location=format_row_locations(path, table),
        )
    return table[table["Emotion"].isin(_EMOTIONS) & ~names.isin(_BROKEN_CLIPS[split])]
