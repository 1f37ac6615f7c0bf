"""A corpus for speech recognition: clips, with transcripts instead of classes."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np

from fedmm_audit.config.data import DataSettings
from fedmm_audit.config.speech import SpeechSettings
from fedmm_audit.data.audio import read_audio
from fedmm_audit.data.corpus import Corpus, Item
from fedmm_audit.data.readers import Reader
from fedmm_audit.data.records import SPEECH_METRIC
from fedmm_audit.data.selection import select_records, take_rows
from fedmm_audit.data.speech_model import speech_model
from fedmm_audit.data.transcripts import is_transcribed, normalize_transcript
from fedmm_audit.data.validation import raise_if_errors
from fedmm_audit.errors import InputError

_DEFAULT_MAX_LENGTH = 2000
_LENGTH_UNITS_PER_SECOND = 100


def select_speech(
    corpus: Corpus, settings: DataSettings, speech: SpeechSettings, log: Callable[[str], None]
) -> Corpus:
    """Each record's one label is its transcript, which is empty for an unlabelled clip."""
    if corpus.transcripts is None:
        raise InputError(
            f"model.speech needs transcripts, and {settings.name} has none. Use data=fsdd, "
            "librispeech or ljspeech, or a manifest with audio and transcript columns."
        )
    texts = [(text,) for text in corpus.transcripts]
    corpus = select_records(replace(corpus, labels=texts, transcripts=None), settings, log)
    if [source.medium for source in corpus.sources.values()] != ["audio"]:
        raise InputError(
            f"model.speech reads one audio modality, and these data have "
            f"{', '.join(corpus.sources)}. Choose with data.modalities."
        )
    ((name, source),), seconds = corpus.sources.items(), _get_max_seconds(corpus, settings)
    # Truncating a clip would leave words in its transcript that are not in its audio.
    kept = [row for row, item in enumerate(source.items) if _read_duration(item) <= seconds]
    if too_long_count := len(source.items) - len(kept):
        log(
            f"Clips left out for lasting over {seconds:g} s (data.max_length.{name}): "
            f"{too_long_count:,}."
        )
    corpus, alphabet = take_rows(corpus, kept), speech_model(speech.name).alphabet
    labels, errors = [], []
    for location, (text,) in zip(corpus.locations or (), corpus.labels, strict=True):
        try:
            labels.append((normalize_transcript(text, alphabet),))
        except ValueError as error:
            errors.append(f"{location}: {error}")
    raise_if_errors("These transcripts cannot be used; write numbers out in words", errors)
    if not any(text for (text,) in labels):
        raise InputError(f"No clip of up to {seconds:g} s has a transcript.")
    return replace(
        corpus,
        labels=labels,
        classes=alphabet,
        class_identifiers=None,
        multi_label=False,
        metric=SPEECH_METRIC,
    )


def drop_unlabelled_eval_rows(
    rows: dict[str, np.ndarray], labels: np.ndarray
) -> dict[str, np.ndarray]:
    """Each split's rows, where only training keeps its unlabelled clips."""
    kept = {
        name: split_rows[is_transcribed(labels[split_rows])] for name, split_rows in rows.items()
    }
    for name in ("train", "test"):
        if not len(kept[name]):
            raise InputError(f"No clip of the {name} split has a transcript.")
    return kept | {"train": rows["train"]}


def make_speech_reader(corpus: Corpus, settings: DataSettings, speech: SpeechSettings) -> Reader:
    model, seconds = speech_model(speech.name, speech.layers), _get_max_seconds(corpus, settings)
    if speech.finetune:
        return Reader(
            "signal", partial(model.read_waveform, max_seconds=seconds), model.cache_parameters
        )
    read = partial(model.extract_features, max_seconds=seconds)
    validate = partial(read_audio, max_seconds=seconds)
    return Reader("sequence", read, model.cache_parameters, validate=validate)


def _get_max_seconds(corpus: Corpus, settings: DataSettings) -> float:
    ((name, source),) = corpus.sources.items()
    length = settings.max_length.get(name, source.max_length) or _DEFAULT_MAX_LENGTH
    return length / _LENGTH_UNITS_PER_SECOND


def _read_duration(item: Item) -> float:
    """Read seconds from the header, or return 0 and leave the error to the decoder."""
    import soundfile

    try:
        return soundfile.info(item).duration if isinstance(item, Path) else 0
    except soundfile.LibsndfileError:
        return 0
