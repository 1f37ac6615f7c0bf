"""The shipped image and text sample: public-domain clip art, with its creators as clients."""

import csv
from pathlib import Path

import numpy as np

from fedmm_audit.data.corpus import Corpus, Source

SAMPLE_DIRECTORY = Path(__file__).parent / "samples" / "clipart"
MAX_WORDS_PER_TEXT = 16


def load_corpus() -> Corpus:
    with np.load(SAMPLE_DIRECTORY / "images.npz") as archive:
        images = archive["images"]
    with (SAMPLE_DIRECTORY / "records.csv").open(encoding="utf-8", newline="") as file:
        records = list(csv.DictReader(file))
    words = tuple((SAMPLE_DIRECTORY / "words.txt").read_text(encoding="utf-8").split())
    texts = [record["text"] for record in records]
    return Corpus(
        sources={
            "image": Source("image", images),
            "text": Source("text", texts, max_length=MAX_WORDS_PER_TEXT, vocabulary=words),
        },
        labels=[(record["label"],) for record in records],
        classes=tuple(sorted({record["label"] for record in records})),
        clients=[record["creator"] for record in records],
        public=True,
        credit="Open Clip Art Library 0.18, public domain",
    )
