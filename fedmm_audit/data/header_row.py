"""Distinguishing a manifest's header from a record, since messages print headers."""

import re
from collections.abc import Collection

from fedmm_audit.config.data import DataSettings
from fedmm_audit.data.free_text import is_free_text
from fedmm_audit.data.roles import (
    BASE_ROLES,
    get_label_header,
    get_suffixed_roles,
    normalize_header,
)
from fedmm_audit.data.tables import Table
from fedmm_audit.errors import InputError

# A number or a date, a file name, an e-mail address or a path.
_DATA_CELL = re.compile(r"[\W\d]*\d[\W\d]*|.*\.[A-Za-z]\w{1,3}|.*[@/\\].*")


def require_header(table: Table, settings: DataSettings, speech: bool) -> None:
    """Reject a table whose first row may be a record, without printing that row."""
    names = set(map(normalize_header, table.headers))
    features = () if settings.tabular == "auto" else settings.tabular
    configured = map(normalize_header, (*settings.columns.values(), *settings.ignore, *features))
    # A cell such as `image 1.png` or `Text me later` would match a role with a suffix.
    role_names = names & {*BASE_ROLES, *configured}
    label = normalize_header(get_label_header(settings, speech))
    # A feature's header may well be long, or hold a unit such as mg/dL.
    if settings.tabular and label in role_names and not label.isdecimal():
        label_index = list(map(normalize_header, table.headers)).index(label)
        if not _repeats_header(table, label_index):
            return
    if role_names and (
        _is_certain_header(table, role_names, label) or not _resembles_record(table)
    ):
        return
    role = "transcript" if speech else "label"
    cause = "looks like a record" if role_names else "holds no known header"
    raise InputError(
        f"The manifest has no {role} column or no modality column, and its first row {cause}. "
        "That row must name the columns, as in label,client,image,text. "
        f"data.columns.{role}=HEADER and data.columns.text=HEADER, for example, map other names. "
        "For a table of features, also set data.tabular=auto."
    )


def _is_certain_header(table: Table, role_names: Collection[str], label: str) -> bool:
    """One cell of a record can equal a header by chance, as a class named `text` does."""
    if table.headers == [str(index) for index in range(len(table.headers))]:
        return True  # The default of pandas.
    evidence = {name for name in role_names if not name.isdecimal()} | get_suffixed_roles(
        table.headers
    )
    return label in role_names and bool(evidence - {label})


def _repeats_header(table: Table, index: int) -> bool:
    header = table.headers[index]
    return any(isinstance(cell, str) and cell == header for cell in table.get_cells(index))


def _resembles_record(table: Table) -> bool:
    return any(
        is_free_text(header) or _DATA_CELL.fullmatch(header) or _repeats_header(table, index)
        for index, header in enumerate(table.headers)
    )
