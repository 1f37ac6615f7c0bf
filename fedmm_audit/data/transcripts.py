"""Transcripts as labels.

They are float32 as (records, transcripts, 1 + symbols): a transcript's weight in the record's loss,
then its positions in the alphabet, padded with 0, the blank. A labelled clip has one of weight 1,
an unlabelled clip none, and a relabelled clip several.
"""

import unicodedata
from collections.abc import Sequence

import numpy as np

BLANK = "<blank>"
ENGLISH = (BLANK, *" 'abcdefghijklmnopqrstuvwxyz")
LABELLED, UNLABELLED = "labelled", "unlabelled"

WeightedTranscript = tuple[float, Sequence[int]]


def pack(records: Sequence[Sequence[WeightedTranscript]]) -> np.ndarray:
    max_length = max(
        (len(symbols) for transcripts in records for _, symbols in transcripts), default=1
    )
    labels = np.zeros((len(records), max(1, *map(len, records)), 1 + max_length), np.float32)
    for rows, transcripts in zip(labels, records, strict=True):
        for row, (weight, symbols) in zip(rows, transcripts, strict=False):
            row[: 1 + len(symbols)] = weight, *symbols
    return labels


def encode_transcripts(texts: Sequence[str], alphabet: Sequence[str]) -> np.ndarray:
    """An empty text is a missing label."""
    positions = {symbol: position for position, symbol in enumerate(alphabet)}
    return pack([[(1, [positions[c] for c in text])] if text else [] for text in texts])


def replace_rows(labels: np.ndarray, rows: np.ndarray, replacements: np.ndarray) -> np.ndarray:
    """A copy, widened where the replacements need it."""
    shape = np.maximum(labels.shape[1:], replacements.shape[1:])
    result, padded_replacements = (
        np.pad(array, [(0, 0), *((0, padding) for padding in shape - array.shape[1:])])
        for array in (labels, replacements)
    )
    result[rows] = padded_replacements
    return result


def is_transcribed(labels: np.ndarray) -> np.ndarray:
    return labels[..., 0, 0] > 0


def encode_symbol_presence(labels: np.ndarray, count: int) -> np.ndarray:
    """For each record, a 1 for each of `count` symbols that it holds. None holds the blank."""
    presence = np.zeros((*labels.shape[:-2], count), np.float32)
    symbols = labels[..., 1:].reshape(
        *labels.shape[:-2], labels[..., 1:].shape[-1] * labels.shape[-2]
    )
    np.put_along_axis(presence, symbols.astype(np.int64), 1, axis=-1)
    presence[..., 0] = 0
    return presence


def decode_transcripts(labels: np.ndarray, alphabet: Sequence[str]) -> list[str]:
    """Each record's first transcript, with single spaces between its words."""
    rows = labels[:, 0, 1:].astype(np.int64).tolist()
    return [" ".join("".join(alphabet[symbol] for symbol in row if symbol).split()) for row in rows]


def normalize_transcript(text: str, alphabet: Sequence[str]) -> str:
    """In lower case, without the accents and punctuation that the alphabet lacks. A letter or a
    digit that it lacks is an error, since dropping one would change what was said."""
    characters = []
    for character in unicodedata.normalize("NFC", text.lower().replace("’", "'")):
        for part in (
            character if character in alphabet else unicodedata.normalize("NFKD", character)
        ):
            if part in alphabet:
                characters.append(part)
            elif part.isalnum():
                raise ValueError(f"the model's alphabet has no {character!r}")
            elif not unicodedata.combining(part) and part != "'":
                characters.append(" ")
    return " ".join("".join(characters).split())
