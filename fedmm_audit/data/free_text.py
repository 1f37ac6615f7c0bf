"""Keeping free text in label and attribute columns out of every output."""

import re
from collections.abc import Sequence

from fedmm_audit.cache import compute_digest
from fedmm_audit.data.tokens import split_words

_MAX_WORDS = 3
_MAX_CHARACTERS = 40
_MAX_TOKENS = 8
"""Bounds scripts without spaces, where each character is a token."""
_SHORT_SENTENCE = re.compile(r".*\s.*[.!?]|.*[。\uff01\uff1f]", re.DOTALL)
_DIGEST_LENGTH = 4


def is_free_text(value: str) -> bool:
    """Whether `value` is long enough to be a record's content rather than a category's name."""
    return (
        len(value) > _MAX_CHARACTERS
        or len(value.split()) > _MAX_WORDS
        or len(split_words(value)) > _MAX_TOKENS
        or bool(_SHORT_SENTENCE.fullmatch(value))
    )


def make_class_identifiers(classes: Sequence[str]) -> tuple[str, ...]:
    """A neutral name for each class, in the same order."""
    # Reports compare variants with equal class names, so the suffix depends on `classes`.
    suffix = compute_digest(classes)[:_DIGEST_LENGTH]
    return tuple(f"class_{index}_{suffix}" for index in range(len(classes)))


def index_short_names(classes: Sequence[str]) -> dict[str, int]:
    """The index of each class that settings, which outputs repeat, may refer to by name."""
    return {name: index for index, name in enumerate(classes) if not is_free_text(name)}


def redact_values(values: Sequence[str]) -> Sequence[str]:
    """If any value is free text, an identifier for each that sorts the same. Blanks stay."""
    distinct = sorted(set(values) - {""})
    if not any(map(is_free_text, distinct)):
        return values
    width = len(str(len(distinct) - 1))
    identifiers = {value: f"value_{index:0{width}}" for index, value in enumerate(distinct)}
    return [identifiers.get(value, "") for value in values]
