"""Reading users' text files."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TextIO

MAX_TEXT_CHARACTERS = 1_000_000


@contextmanager
def open_text(path: Path) -> Iterator[TextIO]:
    try:
        with path.open(encoding="utf-8-sig") as file:
            yield file
    except UnicodeDecodeError:
        raise ValueError("the file is not UTF-8 text; save it as UTF-8") from None


def read_text(item: str | Path) -> str:
    """The start of a record's text, which is far more than any model reads of it."""
    if isinstance(item, str):
        return item[:MAX_TEXT_CHARACTERS]
    with open_text(item) as file:
        return file.read(MAX_TEXT_CHARACTERS)
