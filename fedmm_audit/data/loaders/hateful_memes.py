"""Hateful Memes: an image and its caption, hateful or not."""

import json
from pathlib import Path

import pandas as pd

from fedmm_audit.data.corpus import Corpus, Source
from fedmm_audit.data.loaders.archives import resolve_inside
from fedmm_audit.data.loaders.files import Download, Files
from fedmm_audit.data.loaders.protocol import MAX_TOKENS, wrap_single_labels
from fedmm_audit.data.loaders.tables import map_keys, wrap_read_errors

DOWNLOAD = Download(
    title="Hateful Memes",
    url="https://hatefulmemeschallenge.com/",
    layout="train.jsonl, dev_seen.jsonl and test_seen.jsonl beside img/",
    archives=r"hateful|memes",
)
CREDIT = "Hateful Memes: Kiela et al., 2020. Used under its publisher's licence agreement."
_CLASSES = {"0": "not_hateful", "1": "hateful"}
_LISTS = {"train": "train.jsonl", "dev": "dev_seen.jsonl", "test": "test_seen.jsonl"}


def read_corpus(files: Files, fold: int) -> Corpus:
    directory = files.find_directory(*_LISTS.values())
    table = pd.concat(_read_list(directory / name).assign(split=s) for s, name in _LISTS.items())
    return Corpus(
        sources={
            "image": Source("image", table["image"].tolist()),
            "text": Source("text", table["text"].tolist(), max_length=MAX_TOKENS),
        },
        labels=wrap_single_labels(table["label"]),
        classes=tuple(_CLASSES.values()),
        metric="auc",
        splits=table["split"].tolist(),
        locations=table["location"].tolist(),
        credit=CREDIT,
    )


def _read_list(path: Path) -> pd.DataFrame:
    with wrap_read_errors(path):
        rows = [
            (*_parse_meme(line, number, path.parent), f"{path.name}, line {number}")
            for number, line in enumerate(path.read_text("utf-8").split("\n"), start=1)
            if line.strip()
        ]
        if not rows:
            raise ValueError("it is empty")
        table = pd.DataFrame(rows, columns=["image", "text", "label", "location"])
        return table.assign(label=map_keys(table["label"], _CLASSES, "label"))


def _parse_meme(line: str, number: int, directory: Path) -> tuple[Path, str, str]:
    try:
        meme = json.loads(line)
        image, text, label = (str(meme[key]) for key in ("img", "text", "label"))
    except (ValueError, KeyError, TypeError) as error:
        raise ValueError(f"line {number} is not a JSON object with img, text and label") from error
    return resolve_inside(directory, image), text, label
