"""Tokenization with a vocabulary that is independent of private text.

A table learnt from training text would publish that text's words, whatever the defense.
"""

import unicodedata
import zlib
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterable, Sequence

import numpy as np
import regex

TABLE_ROWS = 2048
MIN_BUCKETS = 128
MAX_WORDS = TABLE_ROWS - MIN_BUCKETS - 1

# These scripts put no space between words, so each character counts as one.
_UNSPACED = r"[\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}]"
_WORD = regex.compile(rf"{_UNSPACED}\p{{M}}*|[[\p{{L}}\p{{M}}\p{{N}}]--{_UNSPACED}]+", regex.V1)


def split_words(text: str) -> list[str]:
    """Lower-cased words. A text of symbols alone keeps them, so only a blank one has none."""
    text = unicodedata.normalize("NFKC", text).lower()
    return _WORD.findall(text) or text.split()


def rank_words(texts: Iterable[tuple[Hashable, str]]) -> tuple[str, ...]:
    """Rank words by their number of distinct authors, from (author, text) pairs."""
    authors: defaultdict[str, set[Hashable]] = defaultdict(set)
    counts: Counter[str] = Counter()
    for author, text in texts:
        for word in split_words(text):
            authors[word].add(author)
            counts[word] += 1
    ranked = sorted(authors, key=lambda word: (-len(authors[word]), -counts[word], word))
    return tuple(ranked[:MAX_WORDS])


def compute_bucket_share(vocabulary: Sequence[str], tokens: np.ndarray) -> float | None:
    """The share of `tokens` that are hash buckets, or None if `vocabulary` is no `WordTable`'s."""
    if "#0" not in vocabulary[1:]:
        return None
    bucket_count = int((tokens >= vocabulary.index("#0")).sum())
    return bucket_count / max(1, int((tokens > 0).sum()))


class WordTable:
    """Padding, then the listed words, then buckets that all other words share by a hash."""

    def __init__(self, words: Sequence[str]) -> None:
        self._token_ids = {word: token_id for token_id, word in enumerate(words, start=1)}
        self._first_bucket = len(words) + 1
        self._bucket_count = max(MIN_BUCKETS, TABLE_ROWS - self._first_bucket)
        self.vocabulary = ("", *words, *(f"#{bucket}" for bucket in range(self._bucket_count)))

    def encode(self, text: str) -> np.ndarray:
        return np.array([self._get_token_id(word) for word in split_words(text)], np.int64)

    def _get_token_id(self, word: str) -> int:
        if word in self._token_ids:
            return self._token_ids[word]
        return self._first_bucket + zlib.crc32(word.encode()) % self._bucket_count
