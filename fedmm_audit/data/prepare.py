"""Building a `Dataset` from data settings."""

from collections.abc import Callable, Collection, Iterable
from dataclasses import asdict, replace
from typing import TYPE_CHECKING

import numpy as np

from fedmm_audit.cache import Cache, compute_digest
from fedmm_audit.config.data import DataSettings, PartitionSettings
from fedmm_audit.config.speech import SpeechSettings
from fedmm_audit.data import clipart, transcripts
from fedmm_audit.data.captured import split_by_captured_clients
from fedmm_audit.data.corpus import Corpus
from fedmm_audit.data.fine_tuning import PretrainedModel
from fedmm_audit.data.fingerprints import array_digest, compute_fingerprints
from fedmm_audit.data.free_text import index_short_names
from fedmm_audit.data.partitions import partition_rows
from fedmm_audit.data.readers import choose_reader
from fedmm_audit.data.records import REGRESSION_METRIC, SPEECH_METRIC, Dataset, Schema
from fedmm_audit.data.selection import select_records
from fedmm_audit.data.speech import drop_unlabelled_eval_rows, make_speech_reader, select_speech
from fedmm_audit.data.speech_model import speech_model
from fedmm_audit.data.splits import DECOY_SPLIT, encode_names, merge_linked, split_corpus
from fedmm_audit.data.store import store_corpus
from fedmm_audit.data.summary import collect_warnings, summarize_dataset
from fedmm_audit.data.targets import bin_targets
from fedmm_audit.errors import InputError

if TYPE_CHECKING:
    import pandas as pd


def discard_message(message: str) -> None:
    """A `log` callback that does nothing."""


def prepare(
    settings: DataSettings,
    cache: Cache,
    log: Callable[[str], None] = discard_message,
    table: pd.DataFrame | Corpus | None = None,
    captured: Collection[str] | None = None,
    speech: SpeechSettings | None = None,
    pretrained: str | None = None,
) -> Dataset:
    """Load the data that `settings` name, or those in `table`. `log` receives progress.

    `captured` names the clients whose updates were saved elsewhere, and decides the splits.
    With `speech`, the labels are transcripts. The model `pretrained` preprocesses the items.
    """
    corpus = (
        table
        if isinstance(table, Corpus)
        else _load_corpus(settings, cache, log, table, bool(speech))
    )
    if captured is not None:
        corpus = split_by_captured_clients(select_records(corpus, settings, log), captured)
        settings = settings.model_copy(
            update={"partition": PartitionSettings(), "dev_fraction": 0, "modalities": None}
        )
    return prepare_corpus(corpus, settings, cache, log, speech, pretrained)


def prepare_corpus(
    corpus: Corpus,
    settings: DataSettings,
    cache: Cache,
    log: Callable[[str], None] = discard_message,
    speech: SpeechSettings | None = None,
    pretrained: str | None = None,
) -> Dataset:
    corpus = (
        select_speech(corpus, settings, speech, log)
        if speech
        else select_records(corpus, settings, log)
    )
    if model := PretrainedModel(pretrained) if pretrained else None:
        model.check_modalities({name: source.medium for name, source in corpus.sources.items()})
    corpus, settings = _reserve_aux_rows(corpus, settings)
    classes = labels = _encode_labels(corpus)
    rows = split_corpus(corpus, settings)
    if speech:
        classes, rows = (
            transcripts.encode_symbol_presence(labels, len(corpus.classes)),
            drop_unlabelled_eval_rows(rows, labels),
        )
    strata = classes
    if corpus.metric == REGRESSION_METRIC:
        strata = bin_targets(labels)
        classes = np.zeros_like(strata)
    owners = _encode_client_ids(corpus, settings.partition.by)
    subjects = None if corpus.subjects is None else encode_names(corpus.subjects)
    clients, aux_clients = partition_rows(
        rows["train"], rows["aux"], strata, owners, settings.partition, settings.seed
    )

    readers = {
        name: make_speech_reader(corpus, settings, speech)
        if speech
        else choose_reader(corpus, name, rows["aux"], settings, model)
        for name in corpus.sources
    }
    fingerprints = {name: compute_fingerprints(source) for name, source in corpus.sources.items()}
    stored = store_corpus(corpus, labels, readers, fingerprints, cache, log)

    class_names = corpus.class_identifiers or corpus.classes
    schema = Schema(stored.modalities, class_names, corpus.multi_label, corpus.metric)
    attributes = {name: np.array(values, str) for name, values in corpus.attributes.items()}
    content_ids = encode_names(list(zip(*fingerprints.values(), strict=True)))
    blocks = (
        content_ids
        if corpus.blocks is None
        else merge_linked(encode_names(corpus.blocks), content_ids)
    )
    groups: list[Iterable[np.ndarray | None]] = [
        clients,
        aux_clients,
        [rows["dev"], rows["test"]],
        [subjects],
        [blocks],
        attributes.values(),
    ]
    group_digests = [[array_digest(a) for a in group if a is not None] for group in groups]
    if speech:
        # Training starts from the model's weights, which fine-tuning's waveforms do not cover.
        group_digests.append([speech_model(speech.name).digest])
    dataset = Dataset(
        schema=schema,
        directory=stored.directory,
        clients=clients,
        dev=rows["dev"],
        test=rows["test"],
        aux_clients=aux_clients,
        subjects=subjects,
        digest=compute_digest(
            stored.digest, _describe_schema(schema), list(attributes), group_digests
        ),
        public=corpus.public,
        credit=corpus.credit,
        attributes=attributes,
        blocks=blocks,
        decoys=np.flatnonzero([name == DECOY_SPLIT for name in corpus.splits or ()]),
        class_indices=index_short_names(corpus.classes) if corpus.class_identifiers else {},
    )
    dataset = replace(
        dataset, cautions=tuple(collect_warnings(dataset, corpus, classes, content_ids))
    )
    for line in (*summarize_dataset(dataset, rows["train"]), *dataset.cautions):
        log(line)
    return dataset


def _reserve_aux_rows(corpus: Corpus, settings: DataSettings) -> tuple[Corpus, DataSettings]:
    """Scenarios without attacks ask for no aux rows, but a table cannot be encoded without any."""
    has_table = any(source.columns for source in corpus.sources.values())
    if settings.aux_fraction or not has_table or "aux" in (corpus.splits or ()):
        return corpus, settings
    fraction = DataSettings().aux_fraction
    caution = f"Tabular data are scaled by aux rows, so data.aux_fraction is {fraction} and not 0."
    return (
        replace(corpus, cautions=(*corpus.cautions, caution)),
        settings.model_copy(update={"aux_fraction": fraction}),
    )


def _describe_schema(schema: Schema) -> dict:
    """A gate matches its stored baseline by the data's digest, so unused fields are left out."""
    unused = (("columns", ()), ("tokenizer", None))
    return asdict(schema, dict_factory=lambda pairs: dict(p for p in pairs if p not in unused))


def _load_corpus(
    settings: DataSettings,
    cache: Cache,
    log: Callable[[str], None],
    table: pd.DataFrame | None,
    speech: bool,
) -> Corpus:
    is_named = table is None and not (settings.is_manifest or settings.is_directory)
    if is_named and settings.tabular not in ("auto", ()):
        raise InputError(f"data.tabular chooses a manifest's columns, not {settings.name}'s.")
    if settings.task == "regression" and (is_named or speech):
        raise InputError("data.task=regression needs a manifest with numeric labels.")
    if is_named and settings.name == "clipart":
        return clipart.load_corpus()
    from fedmm_audit.data import loaders, manifest  # Clip art needs no pandas, which they import.

    if not is_named:
        return manifest.load_corpus(settings, log, table, speech)
    return loaders.load_corpus(settings, cache)


def _encode_client_ids(corpus: Corpus, attribute: str | None) -> np.ndarray | None:
    if attribute is None:
        return None if corpus.clients is None else encode_names(corpus.clients)
    if corpus.clients is None or attribute not in corpus.attributes:
        raise InputError(
            f"data.partition.by={attribute} needs data with clients and that attribute. These have "
            f"{', '.join(corpus.attributes) or 'no attribute'}. Set data.partition.by=null."
        )
    return encode_names(list(zip(corpus.clients, corpus.attributes[attribute], strict=True)))


def _encode_labels(corpus: Corpus) -> np.ndarray:
    if corpus.metric == REGRESSION_METRIC:
        return np.array([float(text) for (text,) in corpus.labels], np.float32)
    if corpus.metric == SPEECH_METRIC:
        return transcripts.encode_transcripts([text for (text,) in corpus.labels], corpus.classes)
    positions = {name: position for position, name in enumerate(corpus.classes)}
    if not corpus.multi_label:
        return np.array([positions[name] for (name,) in corpus.labels], np.int64)
    labels = np.zeros((len(corpus.labels), len(positions)), np.float32)
    for row, names in zip(labels, corpus.labels, strict=True):
        row[[positions[name] for name in names]] = 1
    return labels
