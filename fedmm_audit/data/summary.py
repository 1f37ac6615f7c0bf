"""Dataset summaries, and warnings that affect the interpretation of results."""

from collections.abc import Iterable, Iterator

import numpy as np

from fedmm_audit.data.corpus import Corpus
from fedmm_audit.data.records import Dataset
from fedmm_audit.data.tables import fold_case

_MAX_LISTED_CLASSES = 5


def summarize_dataset(dataset: Dataset, train: np.ndarray) -> Iterator[str]:
    client_rows = np.concatenate(dataset.clients)
    if dropped := len(train) - len(client_rows):
        yield f"Records left out for a client below data.partition.min_records: {dropped:,}."
    yield (
        f"Records: {len(client_rows):,} train, {len(dataset.dev):,} dev, "
        f"{len(dataset.test):,} test, "
        f"{len(dataset.aux):,} aux. Clients: {len(dataset.clients):,}."
    )
    if len(dataset.schema.classes) == 1 and not dataset.schema.is_regression:
        yield "Every record has the same class, so accuracy means nothing."


def collect_warnings(
    dataset: Dataset, corpus: Corpus, labels: np.ndarray, content_ids: np.ndarray
) -> Iterator[str]:
    """Yield warnings about the data. Duplicate records have equal `content_ids`."""
    client_rows, classes = np.concatenate(dataset.clients), dataset.schema.classes
    yield from corpus.cautions
    if dataset.schema.is_regression:
        yield "The leakage of regression targets is not scored, though an update reveals them too."
    named = {"classes": corpus.classes, "clients": corpus.clients, "subjects": corpus.subjects}
    for kind, column in named.items():
        if difference := _find_trivial_difference(column or ()):
            yield f"Some {kind} differ only in {difference}. They count as separate {kind}."
    for feature in (column for source in corpus.sources.values() for column in source.columns):
        if difference := _find_trivial_difference(feature.categories):
            yield f"Some categories of {feature.name!r} differ only in {difference}."
    if corpus.class_identifiers:
        yield (
            "Some labels are as long as a sentence, so the classes are numbered in sorted order. "
            "Set data.public_labels=true to show their names."
        )
    if unseen := sorted(_find_classes(labels[dataset.test]) - _find_classes(labels[client_rows])):
        names = ", ".join(repr(classes[position]) for position in unseen[:_MAX_LISTED_CLASSES])
        suffix = f" and {len(unseen) - _MAX_LISTED_CLASSES:,} more" * (
            len(unseen) > _MAX_LISTED_CLASSES
        )
        yield f"Classes in the test split that no client holds: {names}{suffix}."

    for name, rows in (("Test", dataset.test), ("Aux", dataset.aux)):
        if duplicate_count := np.isin(content_ids[rows], content_ids[client_rows]).sum():
            yield f"{name} records that are copies of a training record: {duplicate_count:,}."
        if dataset.subjects is not None:
            shared = np.intersect1d(dataset.subjects[rows], dataset.subjects[client_rows])
            if len(shared):
                yield f"{name} subjects that also have training records: {len(shared):,}."


def _find_trivial_difference(names: Iterable[str]) -> str:
    distinct = set(names)
    folded = set(map(fold_case, distinct))
    if len(folded) < len(distinct):
        return "case"
    return "a final full stop" * any(f"{name}." in folded for name in folded)


def _find_classes(labels: np.ndarray) -> set[int]:
    return set((labels if labels.ndim == 1 else np.flatnonzero(labels.any(axis=0))).tolist())
