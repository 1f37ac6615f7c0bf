"""Corpus splits for an audit of captured updates."""

from collections.abc import Collection
from dataclasses import replace

import numpy as np

from fedmm_audit.data.corpus import Corpus
from fedmm_audit.data.records import Dataset
from fedmm_audit.errors import InputError

_CLIENT_ATTRIBUTE = "captured client"
_MIN_UNCAPTURED_RECORDS = 6


def split_by_captured_clients(corpus: Corpus, captured: Collection[str]) -> Corpus:
    """Assign all records of `captured` clients to the train split.

    Two thirds of the other records become auxiliary data, and the rest decoys.
    """
    names = np.array(corpus.clients or [""] * len(corpus.labels), str)
    is_captured = np.isin(names, [name for name in captured if name])
    uncaptured_rows = np.flatnonzero(~is_captured)
    if len(uncaptured_rows) < _MIN_UNCAPTURED_RECORDS:
        raise InputError(
            f"The attacker and the baseline need at least {_MIN_UNCAPTURED_RECORDS} records of "
            f"clients that were not captured, and the data have {len(uncaptured_rows)}. "
            "Add more like the victims'."
        )
    splits = np.where(is_captured, "train", "aux")
    splits[uncaptured_rows[2::3]], splits[uncaptured_rows[0]] = "train", "test"
    owners = np.where(is_captured, names, "")
    clients = [f"captured {name}" if name else f"decoy {row}" for row, name in enumerate(owners)]
    return replace(
        corpus,
        splits=splits.tolist(),
        clients=clients,
        attributes={_CLIENT_ATTRIBUTE: owners.tolist()},
    )


def find_client_index(data: Dataset, name: str) -> int | None:
    names = data.attributes[_CLIENT_ATTRIBUTE]
    return next(
        (index for index, rows in enumerate(data.clients) if name and names[rows[0]] == name), None
    )
