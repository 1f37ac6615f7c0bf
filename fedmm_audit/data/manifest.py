"""Manifests: user-supplied tables with one row per record."""

import unicodedata
from collections import Counter
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from pathlib import Path
from typing import Any

import numpy as np
import pandas as pd

from fedmm_audit.config.data import DataSettings
from fedmm_audit.data.class_directories import list_class_directories
from fedmm_audit.data.column_types import holds_numbers, parse_feature_columns
from fedmm_audit.data.corpus import Corpus, FeatureColumn, Item, Source
from fedmm_audit.data.free_text import is_free_text, make_class_identifiers, redact_values
from fedmm_audit.data.header_row import require_header
from fedmm_audit.data.numeric_names import find_spelling_conflicts
from fedmm_audit.data.records import REGRESSION_CLASSES, REGRESSION_METRIC, TABULAR
from fedmm_audit.data.roles import (
    ATTRIBUTE_PREFIX,
    TRANSCRIPT,
    assign_roles,
    find_column_index,
    get_label_header,
    get_medium,
    has_prefix,
    normalize_header,
)
from fedmm_audit.data.splits import SPLITS, normalize_split_name
from fedmm_audit.data.tables import Table, convert_frame, format_cell, read_delimited, read_parquet
from fedmm_audit.data.targets import parse_targets
from fedmm_audit.data.validation import raise_if_errors
from fedmm_audit.errors import InputError

_MAX_CLASSES_SHOWN = 12
_ALWAYS_ALLOWED_CLASSES = 30
_MAX_CLASSES_PER_ROW = 0.9


def load_corpus(
    settings: DataSettings,
    log: Callable[[str], None],
    frame: pd.DataFrame | None = None,
    speech: bool = False,
) -> Corpus:
    """The manifest that `settings` name, or `frame`, whose paths start at the working directory."""
    path = Path(settings.name).expanduser()
    if frame is not None:
        table, directory = convert_frame(frame), Path()
    elif settings.is_directory:
        table, directory = list_class_directories(path, log), path
    else:
        table, directory = _read_file(path, settings, speech), path.parent
    table = _resolve_unnamed_columns(table)
    require_header(table, settings, speech)
    roles, feature_indices = _assign_columns(table, settings, speech)
    if not (locations := table.locations):
        raise InputError("The manifest has a header but no rows.")
    cells = {role: table.get_cells(column_index) for role, column_index in roles.items()}
    _check_cell_types(cells, locations)

    def read_names(role: str) -> list[str] | None:
        return [_normalize_name(cell) for cell in cells[role]] if role in cells else None

    parse_text_labels = cache(partial(_parse_labels, separator=settings.label_separator))
    labels = [
        parse_text_labels(cell) if isinstance(cell, str) else _parse_labels(cell, None)
        for cell in cells.get("label", [""] * len(locations))
    ]
    is_regression = settings.task == "regression"
    if is_regression:
        labels = parse_targets(labels, locations, settings.decimal_mark)
    multi_label = any(len(label) > 1 for label in labels)
    splits = read_names("split")
    sources = {
        role: Source(medium, [_parse_item(cell, role, directory) for cell in column])
        for role, column in cells.items()
        if (medium := get_medium(role))
    }
    # A row without data, such as a total or a note, adds no class.
    has_data = [list(map(len, cells[role])) for role in sources]
    features: dict[int, FeatureColumn] = {}
    omitted: dict[int, str] = {}
    if settings.tabular:
        features, omitted = parse_feature_columns(table, feature_indices, settings)
        sources[TABULAR] = _build_tabular_source(tuple(features.values()))
        has_data.append([item is not None for item in sources[TABULAR].items])
    nonempty_rows = np.flatnonzero(np.any(has_data, axis=0)).tolist()
    corpus = Corpus(
        sources=sources,
        labels=labels,
        classes=tuple(
            sorted({name for row in nonempty_rows for name in labels[row]}, key=_get_class_sort_key)
        ),
        multi_label=multi_label,
        metric="macro_f1" if multi_label else "accuracy",
        clients=read_names("client"),
        subjects=read_names("subject"),
        splits=splits and list(map(cache(normalize_split_name), splits)),
        attributes={
            role.removeprefix(ATTRIBUTE_PREFIX): [_normalize_name(cell) for cell in column]
            for role, column in cells.items()
            if role.startswith(ATTRIBUTE_PREFIX)
        },
        transcripts=read_names(TRANSCRIPT),
        locations=locations,
        cautions=tuple(
            f"The column {table.headers[index]!r} is left out of data.tabular: {reason}."
            for index, reason in omitted.items()
        ),
    )
    if is_regression:
        corpus = replace(corpus, classes=REGRESSION_CLASSES, metric=REGRESSION_METRIC)
    _check_class_count(corpus)
    _check_numeric_spellings(corpus, {row: locations[row] for row in nonempty_rows})
    if not settings.public_labels:
        corpus = _redact_free_text(corpus)
    for position, header in enumerate(table.headers):
        descriptions = [
            _describe_role(role, corpus)
            for role, column_index in roles.items()
            if column_index == position
        ]
        if position in features:
            descriptions.append(_describe_feature(features[position]))
        log(f"Column {header!r}: {'; '.join(descriptions) or 'ignored'}.")
    _check_row_assignments(
        corpus, {row: locations[row] for row in nonempty_rows if speech or labels[row]}
    )
    return corpus


def _read_file(path: Path, settings: DataSettings, speech: bool) -> Table:
    label_header = get_label_header(settings, speech)
    try:
        match path.suffix.lower():
            case ".parquet":
                return read_parquet(path)
            case ".xlsx":
                from fedmm_audit.data.workbooks import read_workbook  # A slow import.

                return read_workbook(path, label_header, settings.sheet)
        return read_delimited(path, label_header)
    except InputError:
        raise
    except Exception as error:  # Parsers raise errors of every type on damaged files.
        cause = getattr(error, "strerror", None) or error
        raise InputError(f"Cannot read the manifest {path}: {cause}") from None


def _resolve_unnamed_columns(table: Table) -> Table:
    """Drop a nameless column if it is empty; otherwise name it, so that settings can."""
    headers_by_index = {
        position: header or f"column {position + 1}"
        for position, header in enumerate(table.headers)
        if header or any(map(len, table.get_cells(position)))
    }
    columns = [table.columns[position] for position in headers_by_index]
    return replace(table, headers=list(headers_by_index.values()), columns=columns)


def _assign_columns(
    table: Table, settings: DataSettings, speech: bool
) -> tuple[dict[str, int], list[int]]:
    """The index of each role's column, and those of the feature columns."""
    headers = table.headers
    ignored = {find_column_index(header, headers, "data.ignore") for header in settings.ignore}
    if settings.tabular == "auto":
        numeric = [
            index
            for index, header in enumerate(headers)
            if get_medium(normalize_header(header)) and holds_numbers(table, index)
        ]
        roles = assign_roles(headers, settings, speech, numeric)
        features = set(range(len(headers))) - set(roles.values())
    else:
        features = {find_column_index(name, headers, "data.tabular") for name in settings.tabular}
        roles = assign_roles(headers, settings, speech, features)
        if roles.get("label") in features:
            raise InputError(f"data.tabular lists {headers[roles['label']]!r}, which is the label.")
    indices = sorted(features - ignored)
    if repeated := [h for h, count in Counter(headers[i] for i in indices).items() if count > 1]:
        raise InputError(f"data.tabular: the manifest has several columns named {repeated[0]!r}.")
    return roles, indices


def _build_tabular_source(columns: tuple[FeatureColumn, ...]) -> Source:
    """A row without any cell lacks the modality."""
    is_filled = np.any([~np.isnan(column.values) for column in columns], axis=0).tolist()
    items = [row if filled else None for row, filled in enumerate(is_filled)]
    return Source(TABULAR, items, columns=columns)


def _describe_feature(column: FeatureColumn) -> str:
    kind = f"{len(column.categories):,} categories" if column.categories else f"{column.kind}s"
    filled_count = (~np.isnan(column.values)).sum()
    return f"tabular, {kind} in {filled_count:,} of {len(column.values):,} rows"


def _normalize_name(cell: Any) -> str:
    return unicodedata.normalize("NFC", format_cell(cell))


def _parse_labels(cell: Any, separator: str | None) -> tuple[str, ...]:
    if isinstance(cell, str):
        cell = cell.split(separator) if separator else [cell]
    return tuple(dict.fromkeys(filter(None, map(_normalize_name, cell))))


def _get_class_sort_key(name: str) -> tuple[int, str]:
    """Sort decimal names numerically, so that class 10 follows class 9."""
    return len(name) if name.isdecimal() else 0, name


def _parse_item(cell: Any, role: str, directory: Path) -> Item:
    if not isinstance(cell, str):
        return _convert_to_array(cell)
    if not cell:
        return None
    if get_medium(role) == "text" and not has_prefix(role, "text_file"):
        return cell
    return directory / cell.replace("\\", "/")


def _convert_to_array(cell: Any) -> np.ndarray:
    try:
        # Parquet gives a matrix as an array of arrays.
        return np.asarray(cell.tolist() if getattr(cell, "dtype", None) == np.object_ else cell)
    except ValueError:  # Ragged rows, which the reader then rejects with the location.
        return np.empty(len(cell), object)


def _check_class_count(corpus: Corpus) -> None:
    """Class names are printed and reported, so they must not be records or identifiers."""
    classes, labelled = len(corpus.classes), sum(map(bool, corpus.labels))
    if not corpus.multi_label and classes > max(
        _ALWAYS_ALLOWED_CLASSES, _MAX_CLASSES_PER_ROW * labelled
    ):
        raise InputError(
            f"The label column has {classes:,} different values in {labelled:,} rows, so it holds "
            "no classes. Name the right column with data.columns.label=HEADER, group the values, "
            "or set data.task=regression."
        )


def _check_numeric_spellings(corpus: Corpus, row_names: dict[int, str]) -> None:
    """One subject counted as two would invalidate a subject-level or client-level epsilon."""
    columns = {
        "subject": [(name,) for name in corpus.subjects or ()],
        "client": [(name,) for name in corpus.clients or ()],
        "label": corpus.labels,
    }
    errors = [
        f"{role}: {' and '.join(rows)}"
        for role, column in columns.items()
        if column
        for rows in find_spelling_conflicts(
            (name, row_name) for row, row_name in row_names.items() for name in column[row]
        )
    ]
    raise_if_errors(
        "These rows of the manifest spell one number in different ways, such as 3 and 3.0. Use "
        "one spelling throughout the column, or add a letter to values that are distinct",
        errors,
    )


def _redact_free_text(corpus: Corpus) -> Corpus:
    """The short values in a column of free text are as private as the long ones."""
    has_free_text = any(map(is_free_text, corpus.classes))
    return replace(
        corpus,
        class_identifiers=make_class_identifiers(corpus.classes) if has_free_text else None,
        attributes={name: redact_values(values) for name, values in corpus.attributes.items()},
    )


def _check_cell_types(cells: dict[str, list[Any]], locations: list[str]) -> None:
    """Allow lists and arrays only as labels, pixels or signals."""
    errors = []
    for role, column in cells.items():
        allows_arrays = role == "label" or get_medium(role) in ("image", "signal")
        allowed_types = (str, list, tuple, np.ndarray) if allows_arrays else (str,)
        errors += [
            f"{location}, {role}: {type(cell).__name__}"
            for location, cell in zip(locations, column, strict=True)
            if not isinstance(cell, allowed_types)
        ]
    raise_if_errors("These cells should hold text or a path", errors)


def _check_row_assignments(corpus: Corpus, locations: dict[int, str]) -> None:
    """Require an explicit split, client and subject: defaults would change the audit's result."""
    errors = []
    for row, location in locations.items():
        split = corpus.splits[row] if corpus.splits else "train"
        if split not in SPLITS:
            errors.append(f"{location}: the split is none of {', '.join(SPLITS)}")
        if corpus.clients and split == "train" and not corpus.clients[row]:
            errors.append(f"{location}: a training record needs a client")
        if corpus.subjects and not corpus.subjects[row]:
            errors.append(f"{location}: the subject is empty")
    raise_if_errors("These rows of the manifest cannot be used", errors)


def _describe_role(role: str, corpus: Corpus) -> str:
    if role in corpus.sources:
        source = corpus.sources[role]
        present_items = [item for item in source.items if item is not None]
        kind = (
            f"{source.medium} files"
            if present_items and isinstance(present_items[0], Path)
            else source.medium
        )
        return f"modality {role}, {kind} in {len(present_items):,} of {len(source.items):,} rows"
    if role == "label" and corpus.metric == REGRESSION_METRIC:
        return "label, a number"
    if role == "label":
        class_names = corpus.class_identifiers or corpus.classes
        shown = [repr(name) for name in class_names[:_MAX_CLASSES_SHOWN]]
        ellipsis = ", ..." if len(corpus.classes) > len(shown) else ""
        kind = "several labels a row" if corpus.multi_label else "label"
        return f"{kind}, {len(corpus.classes):,} classes ({', '.join(shown)}{ellipsis})"
    if role == TRANSCRIPT:
        return f"transcript in {sum(map(bool, corpus.transcripts or ())):,} rows"
    if role == "split":
        return "split"
    if role.startswith(ATTRIBUTE_PREFIX):
        kind, values = "attribute", corpus.attributes[role.removeprefix(ATTRIBUTE_PREFIX)]
    else:
        kind, values = role, (corpus.clients if role == "client" else corpus.subjects) or ()
    return f"{kind}, {len(set(values) - {''}):,} distinct"
