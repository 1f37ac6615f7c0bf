"""Readers that convert each medium's items to arrays."""

from collections.abc import Callable, Sequence
from dataclasses import asdict, dataclass
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np

from fedmm_audit.cache import compute_digest, file_digest
from fedmm_audit.config.data import DataSettings, DecimalMark
from fedmm_audit.data.audio import compute_span_seconds, read_audio, read_log_mel
from fedmm_audit.data.corpus import Corpus, Source
from fedmm_audit.data.fine_tuning import PretrainedModel
from fedmm_audit.data.images import open_image, read_pixels
from fedmm_audit.data.pretrained import FrozenModel, ModelFiles
from fedmm_audit.data.records import Form, TabularColumn, TokenizerSpec
from fedmm_audit.data.signals import read_channel_names, read_signal
from fedmm_audit.data.tabular import encode_rows, fit_column
from fedmm_audit.data.text_files import read_text
from fedmm_audit.data.tokenizer import build_token_modality
from fedmm_audit.data.tokens import WordTable, rank_words
from fedmm_audit.data.video import read_frames
from fedmm_audit.errors import InputError

DEFAULT_MAX_LENGTH = {"text": 32, "video": 10, "audio": 1000, "signal": 5000}
_FEATURE_MODULES = ("audio", "images", "pretrained", "readers", "signals", "text_files", "video")


@dataclass(frozen=True)
class Reader:
    """Converts one modality's items to arrays. An invalid item raises an error with the cause."""

    form: Form
    read: Callable[[Any], np.ndarray]
    cache_parameters: object
    """JSON values that, with an item's content, determine its array."""
    steps: int | None = None
    """The padded length, where it is declared rather than that of the longest record."""
    vocabulary: tuple[str, ...] = ()
    validate: Callable[[Any], object] | None = None
    """A fast check of one item. Only slow readers have one, and they are cached by item."""
    read_channel_names: Callable[[Any], tuple[str, ...]] | None = None
    columns: tuple[TabularColumn, ...] = ()
    """Only a table has them. Its `read` takes an array of many items."""
    tokenizer: TokenizerSpec | None = None

    def compute_feature_key(self, fingerprint: str) -> str:
        return compute_digest(self.form, self.cache_parameters, fingerprint, _hash_feature_code())


@cache
def _hash_feature_code() -> str:
    # Features can take hours, so changes to other modules do not invalidate them.
    return compute_digest(
        [file_digest(Path(__file__).with_stem(name)) for name in _FEATURE_MODULES]
    )


def choose_reader(
    corpus: Corpus,
    name: str,
    aux: np.ndarray,
    settings: DataSettings,
    pretrained: PretrainedModel | None = None,
) -> Reader:
    source, features = corpus.sources[name], settings.features
    if modality := source.encoded_as:
        steps = modality.shape[0] if modality.has_steps else None
        return Reader(modality.form, np.asarray, "encoded", steps)
    if source.medium == "image" and pretrained:
        return Reader("pixels", pretrained.read_pixels, pretrained.digest)
    if source.medium == "image":
        return _make_image_reader(features.image, settings.image_size)
    if source.medium == "tabular":
        return _make_tabular_reader(source, aux)
    declared_length = settings.max_length.get(name, source.max_length)
    limit = declared_length or DEFAULT_MAX_LENGTH[source.medium]
    if limit == 1 and source.medium in ("signal", "audio"):
        raise InputError(
            f"data.max_length.{name} must be at least 2, since standardization turns one time "
            "step into zeros."
        )
    if source.medium == "signal":
        return _make_signal_reader(limit, declared_length, settings.decimal_mark)
    if source.medium == "audio":
        return _make_audio_reader(source.window_ms, limit, declared_length)
    if source.medium == "video":
        return _make_video_reader(features.video, source.frame_stride, limit)
    if pretrained:
        pretrained.check_token_count(name, limit)
        return _make_tokenizer_reader(name, pretrained, limit)
    if settings.tokenizer:
        files = ModelFiles(settings.tokenizer, "data.tokenizer", weight_patterns=())
        return _make_tokenizer_reader(name, files, limit)
    if features.text != "tokens":
        return _make_text_feature_reader(features.text, limit)
    return _make_token_reader(source.vocabulary or _build_aux_vocabulary(corpus, name, aux), limit)


def _make_image_reader(model_name: str, side: int) -> Reader:
    if model_name == "pixels":
        return Reader("pixels", partial(read_pixels, side=side), side)
    model = FrozenModel(model_name, "data.features.image")

    def read_item(item: Any) -> np.ndarray:
        return model.embed_images([open_image(item)])[0]

    return Reader("vector", read_item, model.digest, validate=open_image)


def _make_tabular_reader(source: Source, aux: np.ndarray) -> Reader:
    aux_rows = np.array([source.items[row] for row in aux if source.items[row] is not None])
    if not len(aux_rows):
        raise InputError(
            "Tabular data are scaled by the aux rows, and none has a cell. Raise "
            "data.aux_fraction, or add rows whose split is aux."
        )
    columns = tuple(fit_column(column, aux_rows) for column in source.columns)
    # A row's fingerprint covers its categories' indices, so the key needs their names.
    parameters = [list(map(asdict, columns)), [column.categories for column in source.columns]]
    read_rows = partial(encode_rows, source.columns, columns)
    return Reader("vector", read_rows, parameters, columns=columns)


def _make_signal_reader(limit: int, steps: int | None, decimal_mark: DecimalMark | None) -> Reader:
    read_item = partial(read_signal, max_steps=limit, decimal_mark=decimal_mark)
    read_names = partial(read_channel_names, decimal_mark=decimal_mark)
    return Reader("signal", read_item, [limit, decimal_mark], steps, read_channel_names=read_names)


def _make_audio_reader(window_ms: tuple[int, int], limit: int, steps: int | None) -> Reader:
    read_item = partial(read_log_mel, window_ms=window_ms, max_frames=limit)
    validate = partial(read_audio, max_seconds=compute_span_seconds(window_ms, limit))
    return Reader("signal", read_item, [window_ms, limit], steps, validate=validate)


def _make_video_reader(model_name: str, stride: int | None, limit: int) -> Reader:
    model = FrozenModel(model_name, "data.features.video")

    def read_item(item: Path) -> np.ndarray:
        return model.embed_images(read_frames(item, stride, limit))

    validate = partial(read_frames, stride=stride, max_frames=1)
    return Reader("sequence", read_item, [model.digest, stride, limit], limit, validate=validate)


def _make_text_feature_reader(model_name: str, limit: int) -> Reader:
    model = FrozenModel(model_name, "data.features.text")

    def read_item(item: Any) -> np.ndarray:
        return model.embed_text(read_text(item), limit)

    return Reader("sequence", read_item, [model.digest, limit], limit, validate=read_text)


def _make_tokenizer_reader(name: str, files: ModelFiles, limit: int) -> Reader:
    tokenizer = files.tokenizer
    if limit <= (special_count := tokenizer.num_special_tokens_to_add()):
        raise InputError(
            f"data.max_length.{name} must exceed the {special_count} special tokens that "
            f"{files.error_prefix} adds to each text."
        )
    modality = build_token_modality(name, tokenizer, limit)

    def read_item(item: Any) -> np.ndarray:
        token_ids = tokenizer.encode(read_text(item), truncation=True, max_length=limit)
        return modality.swap_padding(np.array(token_ids, np.int64))

    parameters = [files.digest, limit]
    return Reader(
        "tokens", read_item, parameters, limit, modality.vocabulary, tokenizer=modality.tokenizer
    )


def _build_aux_vocabulary(corpus: Corpus, name: str, aux: np.ndarray) -> tuple[str, ...]:
    texts = corpus.sources[name].items
    authors = corpus.subjects or corpus.clients or range(len(texts))
    return rank_words((authors[row], text) for row in aux if isinstance(text := texts[row], str))


def _make_token_reader(words: Sequence[str], limit: int) -> Reader:
    table = WordTable(words)

    def read_item(item: Any) -> np.ndarray:
        return table.encode(read_text(item))[:limit]

    return Reader("tokens", read_item, [words, limit], limit, table.vocabulary)
