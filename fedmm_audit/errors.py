"""User-facing exceptions, and suggestions for misspelt names."""

from collections.abc import Iterable
from difflib import get_close_matches


class InputError(ValueError):
    """The settings or the data cannot be used. The command exits with 2."""


class RunError(RuntimeError):
    """Training or an attack crashed. The command exits with 4."""


def suggest(value: object, choices: Iterable[str]) -> str:
    """Name the choice nearest to `value`, then all of them."""
    names = sorted(choices)
    by_folded = {name.casefold(): name for name in names}
    nearest = get_close_matches(str(value).casefold(), by_folded, n=1, cutoff=0)
    if not nearest:
        return "There is nothing to choose from."
    return f"Did you mean {by_folded[nearest[0]]!r}? Choices: {', '.join(names)}."
