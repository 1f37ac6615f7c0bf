"""CrisisMMD: tweets with images from disasters, in eight humanitarian categories."""

from pathlib import Path

import pandas as pd

from fedmm_audit.data.corpus import Corpus, Source
from fedmm_audit.data.loaders.archives import resolve_inside
from fedmm_audit.data.loaders.files import Download, Files
from fedmm_audit.data.loaders.protocol import MAX_TOKENS, wrap_single_labels
from fedmm_audit.data.loaders.tables import (
    format_row_locations,
    map_keys,
    read_table,
    wrap_read_errors,
)

DOWNLOAD = Download(
    title="CrisisMMD v2.0",
    url="https://crisisnlp.qcri.org/crisismmd",
    layout="crisismmd_datasplit_all/task_humanitarian_text_img_{train,dev,test}.tsv, "
    "zipped or not, and the images in data_image/",
    archives=r"crisis.?mmd",
    excluded_names=r"agreed_label",
)
CREDIT = "CrisisMMD: Alam, Ofli and Imran, ICWSM 2018."
_CLASSES = (
    "not_humanitarian",
    "infrastructure_and_utility_damage",
    "vehicle_damage",
    "rescue_volunteering_or_donation_effort",
    "other_relevant_information",
    "affected_individuals",
    "injured_or_dead_people",
    "missing_or_found_people",
)
_LISTS = {split: f"task_humanitarian_text_img_{split}.tsv" for split in ("train", "dev", "test")}


def read_corpus(files: Files, fold: int) -> Corpus:
    directory = files.find_directory(*_LISTS.values())
    # A run on text alone needs no images, so their absence is not an error yet.
    images = files.search_directory("data_image") or directory.parent
    table = pd.concat(
        _read_list(directory / name, images).assign(split=split) for split, name in _LISTS.items()
    )
    texts = table["tweet_text"].str.replace(r"http\S+", "", regex=True).str.strip()
    return Corpus(
        sources={
            "image": Source("image", table["image"].tolist()),
            "text": Source("text", texts.tolist(), max_length=MAX_TOKENS),
        },
        labels=wrap_single_labels(table["label_image"]),
        classes=_CLASSES,
        metric="macro_f1",
        # A tweet with several images repeats its text. The published split stands as it is.
        blocks=(table["split"] + " " + table["tweet_id"]).tolist(),
        splits=table["split"].tolist(),
        attributes={"event": table["event_name"].tolist()},
        locations=table["location"].tolist(),
        credit=CREDIT,
    )


def _read_list(path: Path, images: Path) -> pd.DataFrame:
    columns = ["event_name", "tweet_id", "tweet_text", "image", "label_image"]
    table = read_table(path, columns, tabs=True)
    with wrap_read_errors(path):
        return table.assign(
            image=[resolve_inside(images, name) for name in table["image"]],
            label_image=map_keys(table["label_image"], {c: c for c in _CLASSES}, "label_image"),
            location=format_row_locations(path, table),
        )
