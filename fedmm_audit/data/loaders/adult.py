"""Adult: 14 columns of the 1994 US census, and whether a person earns over $50,000."""

from pathlib import Path

import numpy as np
import pandas as pd

from fedmm_audit.data.corpus import Corpus, FeatureColumn, Source
from fedmm_audit.data.loaders.files import Download, Files, list_files
from fedmm_audit.data.loaders.protocol import wrap_single_labels
from fedmm_audit.data.loaders.tables import map_keys, wrap_read_errors
from fedmm_audit.data.records import TABULAR

DOWNLOAD = Download(
    title="Adult",
    url="https://archive.ics.uci.edu/dataset/2/adult",
    layout="adult.data and adult.test, plain or .gz",
    archives=r"adult|census",
)
CREDIT = (
    "Adult: Becker and Kohavi, UCI Machine Learning Repository, DOI 10.24432/C5XW20. CC BY 4.0."
)
_PATTERNS = {"train": "adult.data*", "test": "adult.test*"}
_CLASSES = ("<=50K", ">50K")
_IS_NUMBER = {
    "age": True,
    "workclass": False,
    "fnlwgt": True,
    "education": False,
    "education-num": True,
    "marital-status": False,
    "occupation": False,
    "relationship": False,
    "race": False,
    "sex": False,
    "capital-gain": True,
    "capital-loss": True,
    "hours-per-week": True,
    "native-country": False,
}


def read_corpus(files: Files, fold: int) -> Corpus:
    directory = files.find_directory(*_PATTERNS.values())
    table = pd.concat(
        _read_split(list_files(directory, pattern)[0]).assign(split=split)
        for split, pattern in _PATTERNS.items()
    )
    columns = tuple(_convert_column(name, table[name]) for name in _IS_NUMBER)
    return Corpus(
        sources={TABULAR: Source(TABULAR, range(len(table)), columns=columns)},
        labels=wrap_single_labels(table["income"]),
        classes=_CLASSES,
        splits=table["split"].tolist(),
        attributes={name: table[name].fillna("").tolist() for name in ("sex", "race")},
        credit=CREDIT,
    )


def _read_split(path: Path) -> pd.DataFrame:
    with wrap_read_errors(path):
        # The test file starts with a comment, and ends each label with a full stop.
        table = pd.read_csv(
            path, header=None, comment="|", skipinitialspace=True, na_values="?", dtype=str
        )
        if table.shape[1] != len(_IS_NUMBER) + 1:
            raise ValueError(f"expected {len(_IS_NUMBER) + 1} columns, found {table.shape[1]}")
        table.columns = [*_IS_NUMBER, "income"]
        labels = table["income"].str.removesuffix(".")
        table["income"] = map_keys(labels, {name: name for name in _CLASSES}, "label")
        return table.astype({name: float for name, is_number in _IS_NUMBER.items() if is_number})


def _convert_column(name: str, cells: pd.Series) -> FeatureColumn:
    if _IS_NUMBER[name]:
        return FeatureColumn(name, "number", cells.to_numpy())
    codes, categories = pd.factorize(cells, sort=True)
    return FeatureColumn(name, "category", np.where(codes < 0, np.nan, codes), tuple(categories))
