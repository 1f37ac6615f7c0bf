"""Reporting the validation errors of many records in one exception."""

from collections.abc import Sequence

from fedmm_audit.errors import InputError

_MAX_LISTED_ERRORS = 50


def raise_if_errors(heading: str, errors: Sequence[str]) -> None:
    """Raise one `InputError` that lists `errors` under `heading`, unless `errors` is empty."""
    if not errors:
        return
    lines = list(errors[:_MAX_LISTED_ERRORS])
    if unlisted := len(errors) - len(lines):
        lines.append(f"and {unlisted:,} more")
    raise InputError("\n  ".join([f"{heading}:", *lines]))
