"""Raw datasets as loaders return them, before features, splits and partitions."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path

import numpy as np

from fedmm_audit.data.records import ColumnKind, Medium, Metric, Modality

Item = Path | str | np.ndarray | int | None


@dataclass(frozen=True)
class FeatureColumn:
    """A table's column in all rows, private ones included."""

    name: str
    kind: ColumnKind
    values: np.ndarray
    """Float64 numbers, days since 1970, or indices into `categories`; NaN where missing."""
    categories: tuple[str, ...] = ()


@dataclass(frozen=True)
class Source:
    """One modality's raw items, one per record. `None` is a missing item.

    image   a file, or uint8 pixels as (height, width) or (height, width, 3)
    text    the text itself, or a file
    audio   a sound file, or a video file with a sound track
    video   a video file, or a directory of frames
    signal  an NPY, CSV or WFDB file, or an array of (steps, channels)
    tabular a row index into `columns`
    """

    medium: Medium
    items: Sequence[Item] | np.ndarray
    max_length: int | None = None
    """The published limit on steps; `data.max_length` overrides it."""
    window_ms: tuple[int, int] = (25, 10)
    """Audio: the length and the hop of a log-mel frame."""
    frame_stride: int | None = None
    """Video: keep every nth frame, rather than one a second."""
    vocabulary: tuple[str, ...] | None = None
    """Text: a published word list."""
    columns: tuple[FeatureColumn, ...] = ()
    encoded_as: Modality | None = None
    """Set if the items are already arrays in this modality's form."""


@dataclass(frozen=True)
class Corpus:
    """Every sequence here has one entry per record."""

    sources: dict[str, Source]
    labels: Sequence[Sequence[str]]
    """Each record's classes; empty where the label is missing."""
    classes: tuple[str, ...]
    multi_label: bool = False
    metric: Metric = "accuracy"
    clients: Sequence[str] | None = None
    subjects: Sequence[str] | None = None
    """Each record's subject ID. A subject's records stay in one split."""
    blocks: Sequence[str] | None = None
    """Records that share signal, such as overlapping windows, share a block and so a split."""
    splits: Sequence[str] | None = None
    """`train`, `dev`, `test` or `aux`. Splits that never appear are drawn from `train`."""
    attributes: dict[str, Sequence[str]] = field(default_factory=dict)
    transcripts: Sequence[str] | None = None
    """Each clip's transcript, for speech recognition; empty if missing."""
    locations: Sequence[str] | None = None
    """Each record's source location, such as `row 7`, for error messages."""
    public: bool = False
    credit: str = ""
    class_identifiers: tuple[str, ...] | None = None
    """The identifiers that replace class names in outputs, if the names are free text."""
    is_fully_labelled: bool = False
    """Whether an empty label means that no class applies, rather than a missing label."""
    cautions: tuple[str, ...] = ()
    """Warnings from reading the data, which the report repeats."""
