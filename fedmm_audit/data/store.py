"""A corpus as arrays in the cache."""

import json
import re
import tempfile
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from fedmm_audit.cache import Cache, compute_digest, file_digest, source_digest
from fedmm_audit.data.columns import Column, TableColumn
from fedmm_audit.data.corpus import Corpus
from fedmm_audit.data.fingerprints import array_digest
from fedmm_audit.data.readers import Reader
from fedmm_audit.data.records import Modality
from fedmm_audit.data.validation import raise_if_errors


@dataclass(frozen=True)
class StoredRecords:
    directory: Path
    """The cache entry, which `Records.open` reads."""
    modalities: tuple[Modality, ...]
    digest: str
    """A hash of the arrays."""


def store_corpus(
    corpus: Corpus,
    labels: np.ndarray,
    readers: dict[str, Reader],
    fingerprints: dict[str, list[str]],
    cache: Cache,
    log: Callable[[str], None],
) -> StoredRecords:
    def write_entry(directory: Path) -> None:
        with ExitStack() as spools:
            columns: list[Column | TableColumn] = []
            for name, source in corpus.sources.items():
                if source.columns:
                    columns.append(TableColumn(source, readers[name]))
                    continue
                spool = spools.enter_context(tempfile.TemporaryFile(dir=directory))
                column = Column(name, source, fingerprints[name], readers[name], spool, cache, log)
                columns.append(column)
            shapes = _write_columns(corpus, columns, directory)
        np.save(directory / "labels.npy", labels)
        arrays_digest = compute_digest(
            [file_digest(file) for file in sorted(directory.glob("*.npy"))]
        )
        (directory / "index.json").write_text(
            json.dumps({"shapes": shapes, "digest": arrays_digest})
        )

    inputs = [
        (r.form, r.cache_parameters, r.steps, fingerprints[name]) for name, r in readers.items()
    ]
    key = compute_digest(inputs, array_digest(labels), source_digest("data"))
    directory = cache.get_or_build("records", key, write_entry)
    index = json.loads((directory / "index.json").read_text())
    modalities = tuple(
        corpus.sources[name].encoded_as
        or Modality(
            name,
            corpus.sources[name].medium,
            r.form,
            tuple(shape),
            r.vocabulary,
            r.columns,
            r.tokenizer,
        )
        for (name, r), shape in zip(readers.items(), index["shapes"], strict=True)
    )
    return StoredRecords(directory, modalities, index["digest"])


def _write_columns(
    corpus: Corpus, columns: list[Column | TableColumn], directory: Path
) -> list[tuple[int, ...]]:
    # Validate all modalities before computing features, so one early error lists everything.
    item_columns = [column for column in columns if isinstance(column, Column)]
    for stage in (Column.validate, Column.compute_features):
        for item_column in item_columns:
            stage(item_column)
        _raise_column_errors(corpus, item_columns)
    return [
        column.save_arrays(
            directory / f"values-{position}.npy", directory / f"lengths-{position}.npy"
        )
        for position, column in enumerate(columns)
    ]


def _raise_column_errors(corpus: Corpus, columns: list[Column]) -> None:
    assert corpus.locations is not None
    errors = []
    for column in columns:
        for row, cause in column.errors.items():
            item = column.source.items[row]
            description = f"{column.name} {str(item)!r}" if _is_file_name(item) else column.name
            errors.append((row, f"{corpus.locations[row]}, {description}: {cause}"))
    raise_if_errors("These items cannot be read", [line for _, line in sorted(errors)])


def _is_file_name(item: object) -> bool:
    """A column that was taken for paths may hold private text, which no message repeats."""
    return isinstance(item, Path) and bool(re.fullmatch(r"\.[A-Za-z]\w{1,3}", item.suffix))
