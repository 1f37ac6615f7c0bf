"""Assigning roles to the columns of a manifest."""

import re
from collections.abc import Collection
from typing import get_args

from fedmm_audit.config.data import DataSettings
from fedmm_audit.data.records import TABULAR, Medium
from fedmm_audit.data.tables import fold_case
from fedmm_audit.errors import InputError, suggest

_PLAIN_ROLES = ("label", "client", "subject", "split")
ATTRIBUTE_PREFIX = "attr_"
TRANSCRIPT = "transcript"
_MEDIA: tuple[Medium, ...] = tuple(medium for medium in get_args(Medium) if medium != TABULAR)
BASE_ROLES = (*_PLAIN_ROLES, TRANSCRIPT, *_MEDIA, "text_file")


def has_prefix(role: str, prefix: str) -> bool:
    return f"{role}_".startswith(f"{prefix}_")


def get_medium(role: str) -> Medium | None:
    return next((medium for medium in _MEDIA if has_prefix(role, medium)), None)


def normalize_header(header: str) -> str:
    """`Signal Acc` and `signal-acc` are both `signal_acc`."""
    return re.sub(r"[\s-]+", "_", fold_case(header))


def _is_role(name: str) -> bool:
    """`transcript` is one too, but only in speech recognition."""
    return name in _PLAIN_ROLES or name.startswith(ATTRIBUTE_PREFIX) or bool(get_medium(name))


def get_suffixed_roles(headers: list[str]) -> set[str]:
    """The headers that are spelled exactly as a role with a suffix, such as `signal_acc`."""
    return {
        name
        for name in map(fold_case, headers)
        if re.fullmatch(r"[a-z]+(_[a-z]+)+", name) and _is_role(name)
    }


def get_label_role(speech: bool) -> str:
    return TRANSCRIPT if speech else "label"


def get_label_header(settings: DataSettings, speech: bool = False) -> str:
    label_role = get_label_role(speech)
    return next(
        (h for role, h in settings.columns.items() if normalize_header(role) == label_role),
        label_role,
    )


def assign_roles(
    headers: list[str], settings: DataSettings, speech: bool = False, features: Collection[int] = ()
) -> dict[str, int]:
    """The position of each role's column, from left to right. A column may serve two roles.

    A column among `features` is no modality of its own, even with a header such as `text_length`.
    """
    mapped = {
        _parse_role(role): find_column_index(header, headers, f"data.columns.{role}")
        for role, header in settings.columns.items()
    }
    ignored = {find_column_index(header, headers, "data.ignore") for header in settings.ignore}
    named = {
        name: find_column_index(name, headers, "Roles must be unique")
        for position, name in enumerate(map(normalize_header, headers))
        if (_is_role(name) or name == get_label_role(speech))
        and position not in ignored
        and not (position in features and get_medium(name))
        and (name in _PLAIN_ROLES or position not in mapped.values())
    }
    roles = dict(sorted((named | mapped).items(), key=lambda item: item[1]))
    column_list = f"Its columns: {', '.join(map(repr, headers))}."
    if (label := get_label_role(speech)) not in roles:
        transcribed = TRANSCRIPT in (*mapped, *map(normalize_header, headers))
        raise InputError(
            f"The manifest has no {label} column; data.columns.{label}=HEADER names one. "
            + column_list
            + " To train on its transcripts, set model.speech." * (transcribed and not speech)
        )
    if settings.tabular:
        return roles
    if not any(map(get_medium, roles)):
        raise InputError(
            f"The manifest has no {', '.join(_MEDIA)} or text_file column; "
            f"data.columns.image=HEADER, for example, names one. For a table of features, set "
            f"data.tabular=auto or list its columns there. {column_list}"
        )
    assigned_indices = {*roles.values(), *ignored}
    unknown = [
        header for position, header in enumerate(headers) if position not in assigned_indices
    ]
    if unknown and "client" not in roles:
        raise InputError(
            f"The manifest has no client column, and one of {', '.join(map(repr, unknown))} may be "
            f"the real client. Name it with data.columns.client=HEADER, or pass over them with "
            f'"data.ignore={unknown}". If they are features, set data.tabular=auto.'
        )
    return roles


def _parse_role(role: str) -> str:
    if not _is_role(normalize_header(role)) and normalize_header(role) != TRANSCRIPT:
        choices = (*BASE_ROLES, f"{ATTRIBUTE_PREFIX}NAME")
        raise InputError(f"data.columns: {role!r} is not a role. {suggest(role, choices)}")
    return normalize_header(role)


def find_column_index(header: str, headers: list[str], key: str) -> int:
    matches = [
        position
        for position, candidate in enumerate(headers)
        if normalize_header(candidate) == normalize_header(header)
    ]
    if not matches:
        hint = suggest(header, headers)
        raise InputError(f"{key}: the manifest has no column {header!r}. {hint}")
    if len(matches) > 1:
        raise InputError(f"{key}: the manifest has {len(matches)} columns named {header!r}.")
    return matches[0]
