"""The modalities and records of a corpus that a run can use."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from typing import Any

from fedmm_audit.config.data import DataSettings
from fedmm_audit.data.corpus import Corpus, Item, Source
from fedmm_audit.data.text_files import read_text
from fedmm_audit.errors import InputError, suggest


def select_records(corpus: Corpus, settings: DataSettings, log: Callable[[str], None]) -> Corpus:
    """Keep the chosen modalities, and the records that have a label and one of them."""
    for name in settings.max_length:
        _require_modality(name, list(corpus.sources), "data.max_length")
    sources = {
        name: _inline_text_files(corpus.sources[name])
        for name in _resolve_modality_names(list(corpus.sources), settings.modalities)
    }
    labelled = [
        row for row, label in enumerate(corpus.labels) if len(label) or corpus.is_fully_labelled
    ]
    kept = [row for row in labelled if any(s.items[row] is not None for s in sources.values())]
    if unlabelled := len(corpus.labels) - len(labelled):
        log(f"Records left out for having no label: {unlabelled:,}.")
    if empty := len(labelled) - len(kept):
        log(f"Records left out for having no {' or '.join(sources)}: {empty:,}.")
    if not labelled and any(corpus.transcripts or ()):
        raise InputError("These data have transcripts and no classes, which needs model.speech.")
    if not kept:
        raise InputError(
            f"No record has both a label and {' or '.join(sources)}: there is nothing to train on."
        )
    for name, source in sources.items():
        if all(source.items[row] is None for row in kept):
            raise InputError(f"No labelled record has {name}. Leave it out with data.modalities.")
    return take_rows(replace(corpus, sources=sources), kept)


def _resolve_modality_names(names: list[str], requested: tuple[str | int, ...] | None) -> list[str]:
    if requested is None:
        return names
    if not requested:
        raise InputError(f"data.modalities is empty. Choose from {', '.join(names)}.")
    by_position = {str(position): name for position, name in enumerate(names)}
    chosen = [by_position.get(str(modality), str(modality)) for modality in requested]
    for name in chosen:
        _require_modality(name, names, "data.modalities")
    return [name for name in names if name in chosen]


def _require_modality(name: str, names: list[str], key: str) -> None:
    if name not in names:
        raise InputError(f"{key}: the data have no modality {name!r}. {suggest(name, names)}")


def _inline_text_files(source: Source) -> Source:
    """Read text files now, since a blank text is a missing one."""

    def read_item(item: Any) -> Item:
        try:
            return None if item is None else read_text(item).strip() or None
        except OSError, ValueError:
            return item  # It is reported later, with every other unreadable file.

    if source.medium != "text" or source.encoded_as:
        return source
    return replace(source, items=[read_item(item) for item in source.items])


def take_rows(corpus: Corpus, rows: list[int]) -> Corpus:
    def take_column(column: Any) -> Any:
        return None if column is None else [column[row] for row in rows]

    locations: Sequence[str] = (
        [f"record {row + 1}" for row in rows]
        if corpus.locations is None
        else take_column(corpus.locations)
    )
    return replace(
        corpus,
        sources={
            name: replace(s, items=take_column(s.items)) for name, s in corpus.sources.items()
        },
        labels=take_column(corpus.labels),
        clients=take_column(corpus.clients),
        subjects=take_column(corpus.subjects),
        blocks=take_column(corpus.blocks),
        splits=take_column(corpus.splits),
        transcripts=take_column(corpus.transcripts),
        attributes={name: take_column(values) for name, values in corpus.attributes.items()},
        locations=locations,
    )
