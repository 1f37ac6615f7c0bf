"""One record beside its reconstruction, in a form that JSON holds and a report can draw."""

from base64 import b64encode
from collections.abc import Sequence
from io import BytesIO

import numpy as np
from PIL import Image

from fedmm_audit.data.records import Modality, TabularColumn
from fedmm_audit.data.tokenizer import decode_tokens
from fedmm_audit.scoring.leakage import Truth
from fedmm_audit.scoring.tabular import decode_cells, match_cells

_MAX_WORDS = 48
_MAX_COLUMNS = 48
_MAX_CELL_CHARACTERS = 60
_MAX_DAYS = 10**6
_MAX_STEPS = 256
_MAX_CHANNELS_AS_LINES = 12


def describe_example(
    truth: Truth, guesses: np.ndarray, baseline: np.ndarray, texts: Sequence[np.ndarray] = ()
) -> dict:
    """`kind` is `words`, `row`, `picture` (base64 PNG), `lines` (a list per channel) or `none`."""
    modality = truth.modality
    if modality.columns:
        return _describe_row(truth, guesses)
    if modality.form == "tokens":
        tokens = truth.values[truth.values > 0]
        false_tokens = np.setdiff1d(guesses, tokens)
        return {
            "kind": "words",
            "original": _decode_each(modality, tokens),
            "recovered": np.isin(tokens[:_MAX_WORDS], guesses).tolist(),
            "other_words": _decode_each(modality, false_tokens),
            "other_count": len(false_tokens),
            "in_order": _order_words(truth, texts)[:_MAX_WORDS],
        }
    if modality.form not in ("pixels", "signal"):
        return {"kind": "none"}
    # The median pair, so that the example is representative of the score.
    records, chosen, decibels = truth.pair(guesses)
    middle = np.argsort(decibels)[len(decibels) // 2]
    record = records[middle]
    arrays = {
        "original": truth.values[record],
        "reconstruction": guesses[chosen[middle]],
        "blind_guess": baseline[0],
    }
    if modality.form == "pixels":
        return {"kind": "picture"} | {key: _encode_png(array) for key, array in arrays.items()}
    channels = {key: array[: truth.lengths[record]][:_MAX_STEPS].T for key, array in arrays.items()}
    if modality.shape[1] > _MAX_CHANNELS_AS_LINES:
        # A spectrogram, with low bands at the bottom and three deviations either way in view.
        return {"kind": "picture"} | {
            key: _encode_png(0.5 - x[None, ::-1] / 6) for key, x in channels.items()
        }
    return {"kind": "lines"} | {
        key: x.astype(float).round(2).tolist() for key, x in channels.items()
    }


def describe_unscored(modality: Modality, guesses: np.ndarray) -> dict:
    """The first guess, where there is no truth to set beside it."""
    columns: dict = {"modality": modality.name, "metric": "", "value": np.nan, "baseline": np.nan}
    if modality.form == "tokens":
        words = _decode_each(modality, modality.drop_special_tokens(guesses))
        return columns | {
            "kind": "words",
            "original": words,
            "recovered": [True] * len(words),
            "other_count": 0,
        }
    first_guess = guesses[:1]
    example = describe_example(
        Truth(modality, first_guess, np.array(modality.shape[:1])), first_guess, first_guess
    )
    return columns | {
        key: value
        for key, value in example.items()
        if key not in ("original", "blind_guess", "matches")
    }


def _describe_row(truth: Truth, guesses: np.ndarray) -> dict:
    """The median pair, as text."""
    columns = truth.modality.columns[:_MAX_COLUMNS]
    records, chosen, matches = match_cells(truth.modality, truth.values, guesses)
    middle = np.argsort(matches.sum(1), stable=True)[len(matches) // 2]
    pair = np.stack([truth.values[records[middle]], guesses[chosen[middle]]])
    original, reconstruction = decode_cells(truth.modality, pair)[:, :_MAX_COLUMNS]
    return {
        "kind": "row",
        "columns": [column.name for column in columns],
        "original": list(map(_format_cell, columns, original, strict=True)),
        "reconstruction": list(map(_format_cell, columns, reconstruction, strict=True)),
        "matches": matches[middle, :_MAX_COLUMNS].tolist(),
    }


def _format_cell(column: TabularColumn, cell: float) -> str:
    if column.kind == "category":
        names = [*column.categories, *["(missing)"] * column.has_missing, "(other)"]
        return names[int(cell)][:_MAX_CELL_CHARACTERS]
    if not np.isfinite(cell):
        return "(missing)"
    value = column.mean + column.scale * cell
    if column.kind == "date":
        return str(np.datetime64(int(np.clip(value + 0.01, -_MAX_DAYS, _MAX_DAYS) // 1), "D"))
    # To a thousandth of a standard deviation, which hides the rounding error of float32.
    decimals = max(0, 3 - int(np.floor(np.log10(column.scale))))
    return np.format_float_positional(round(value, decimals) + 0.0, trim="-")


def _decode_each(modality: Modality, tokens: np.ndarray) -> list[str]:
    return [decode_tokens(modality, token) for token in tokens[:_MAX_WORDS, None]]


def _order_words(truth: Truth, texts: Sequence[np.ndarray]) -> list[str]:
    """The guessed texts that were paired with the victim's, in the order of those."""
    decoded = (decode_tokens(truth.modality, texts[index]) for index in truth.pair_texts(texts)[0])
    return [word for text in decoded for word in text.split()]


def _encode_png(pixels: np.ndarray) -> str:
    levels = np.rint(255 * pixels.clip(0, 1)).astype(np.uint8)
    file = BytesIO()
    Image.fromarray(levels[0] if len(levels) != 3 else levels.transpose(1, 2, 0)).save(file, "PNG")
    return b64encode(file.getvalue()).decode()
