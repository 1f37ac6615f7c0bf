"""Prepared datasets and their schema, as models consume them."""

from dataclasses import dataclass, field
from itertools import accumulate
from pathlib import Path
from typing import Any, Literal

import numpy as np

from fedmm_audit.data.transcripts import encode_symbol_presence
from fedmm_audit.data.triggers import apply_tabular_trigger, apply_trigger
from fedmm_audit.errors import InputError

Medium = Literal["image", "text", "audio", "video", "signal", "tabular"]
Form = Literal["pixels", "tokens", "signal", "sequence", "vector"]
ColumnKind = Literal["number", "date", "category"]
Metric = Literal["accuracy", "macro_f1", "uar", "auc", "wer", "rmse"]

SPEECH_METRIC: Metric = "wer"
REGRESSION_METRIC: Metric = "rmse"
REGRESSION_CLASSES = ("target",)
"""A regression has one output, as a task with one class would."""
TABULAR: Medium = "tabular"
"""Both the medium and the name of a table's modality."""
LABELS = "label"
"""The pseudo-modality name under which labels are inferred and scored."""
STEP_FORMS = ("tokens", "signal", "sequence")


@dataclass(frozen=True)
class TabularColumn:
    """One column's adjacent features in a tabular record. It describes auxiliary rows only.

    number, date  the standardized value (0 if missing), then a missing flag if `has_missing`
    category      one-hot: `categories`, then missing if `has_missing`, then all other values
    """

    name: str
    kind: ColumnKind
    has_missing: bool = False
    categories: tuple[str, ...] = ()
    mean: float = 0.0
    """For a date, in days since 1970."""
    scale: float = 1.0

    @property
    def width(self) -> int:
        return len(self.categories) + self.has_missing + 1


@dataclass(frozen=True)
class TokenizerSpec:
    """What attacks and scores need of a tokenizer. The ids are the tokenizer's."""

    padding_id: int
    special_ids: tuple[int, ...]
    decoder_json: str
    """Its serialized decoder, which joins subwords; empty if it has none."""


@dataclass(frozen=True)
class Modality:
    """One input. Its form decides the encoder, the attack's prior and the score.

    form      one record's shape       values
    pixels    channels, height, width  float32 in 0-1
    tokens    steps                    int64 positions in `vocabulary`; 0 pads
    signal    steps, channels          float32, each channel standardized over its own steps
    sequence  steps, width             float32 features of a frozen model, by token or frame
    vector    width                    float32 features of a frozen model, or a table's `columns`
    """

    name: str
    medium: Medium
    form: Form
    shape: tuple[int, ...]
    vocabulary: tuple[str, ...] = ()
    columns: tuple[TabularColumn, ...] = ()
    tokenizer: TokenizerSpec | None = None

    @property
    def padding_id(self) -> int:
        """The id that a module receives for padding."""
        return self.tokenizer.padding_id if self.tokenizer else 0

    def swap_padding(self, tokens: Any) -> Any:
        """From stored tokens to the ids that a module receives, or back, for an array or tensor.

        Stored tokens pad with 0, which is a real token in some tokenizers, so 0 and `padding_id`
        are exchanged.
        """
        if not (padding_id := self.padding_id):
            return tokens
        return tokens + padding_id * (tokens == 0) - padding_id * (tokens == padding_id)

    def mask_special_tokens(self, tokens: np.ndarray) -> np.ndarray:
        """Stored tokens with 0 for each special one, such as `[CLS]`, which every text has."""
        if not self.tokenizer:
            return tokens
        return np.where(np.isin(self.swap_padding(tokens), self.tokenizer.special_ids), 0, tokens)

    def drop_special_tokens(self, tokens: np.ndarray) -> np.ndarray:
        return tokens[self.mask_special_tokens(tokens) > 0] if self.tokenizer else tokens

    @property
    def column_slices(self) -> list[tuple[TabularColumn, slice]]:
        """Each of `columns` with the indices of its features."""
        ends = accumulate(column.width for column in self.columns)
        return [(c, slice(end - c.width, end)) for c, end in zip(self.columns, ends, strict=True)]

    @property
    def has_steps(self) -> bool:
        return self.form in STEP_FORMS


@dataclass(frozen=True)
class Schema:
    """The public description of the task, which attackers know too."""

    modalities: tuple[Modality, ...]
    classes: tuple[str, ...]
    multi_label: bool = False
    metric: Metric = "accuracy"
    """Selects the checkpoint, and is the report's primary metric."""

    @property
    def is_speech(self) -> bool:
        """Whether labels are transcripts, and `classes` their alphabet."""
        return self.metric == SPEECH_METRIC

    @property
    def is_regression(self) -> bool:
        return self.metric == REGRESSION_METRIC

    def targets(self, labels: np.ndarray) -> np.ndarray:
        """Labels as float32 rows with a 1 for each class that applies, or with the number."""
        if self.is_regression:
            return labels[..., None]
        if self.is_speech:
            return encode_symbol_presence(labels, len(self.classes))
        if self.multi_label:
            return labels
        return (labels[..., None] == np.arange(len(self.classes))).astype(np.float32)


@dataclass(frozen=True)
class Records:
    """Arrays with one row per record."""

    values: dict[str, np.ndarray]
    """By modality, with zeros beyond each record's length."""
    lengths: dict[str, np.ndarray]
    """By modality, int64: the steps in use, 1 for a form without steps, 0 where missing."""
    labels: np.ndarray
    """An int64 class, a float32 row of zeros and ones in a multi-label task, a float32 number,
    or transcripts."""

    def __len__(self) -> int:
        return len(self.labels)

    def take(self, rows: np.ndarray) -> Records:
        """A copy of the given rows, which may have any shape."""
        return Records(
            {name: np.asarray(values[rows]) for name, values in self.values.items()},
            {name: np.asarray(lengths[rows]) for name, lengths in self.lengths.items()},
            np.asarray(self.labels[rows]),
        )

    def present(self, name: str) -> tuple[np.ndarray, np.ndarray]:
        """The values and lengths of the records that have a modality."""
        is_present = self.lengths[name] > 0
        return self.values[name][is_present], self.lengths[name][is_present]

    def apply_trigger(self, modality: Modality, rows: np.ndarray) -> None:
        """Put a backdoor's trigger on these rows."""
        name = modality.name
        values = self.values[name]
        if modality.columns:
            spans = [(span, column.kind == "category") for column, span in modality.column_slices]
            apply_tabular_trigger(spans, values, self.lengths[name], rows)
        else:
            token = len(modality.vocabulary) - 1
            apply_trigger(modality.form, values, self.lengths[name], rows, token)

    def save(self, directory: Path) -> None:
        np.save(directory / "labels.npy", self.labels)
        for index, name in enumerate(self.values):
            np.save(directory / f"values-{index}.npy", self.values[name])
            np.save(directory / f"lengths-{index}.npy", self.lengths[name])

    @classmethod
    def open(cls, directory: Path, schema: Schema, mode: Literal["r", "c"] = "r") -> Records:
        """Map saved records into memory, so that workers share one copy. With the mode `c`, they
        can be changed there."""

        def load_arrays(stem: str) -> dict[str, np.ndarray]:
            return {
                modality.name: np.load(directory / f"{stem}-{index}.npy", mmap_mode=mode)
                for index, modality in enumerate(schema.modalities)
            }

        return cls(load_arrays("values"), load_arrays("lengths"), np.load(directory / "labels.npy"))


@dataclass(frozen=True)
class RecordOverrides:
    """The changes that noise and poisoning apply to the stored records."""

    labels: np.ndarray
    lengths: dict[str, np.ndarray]
    triggered_rows: dict[str, np.ndarray] = field(default_factory=dict)
    """By modality, the rows that carry a trigger."""


@dataclass(frozen=True)
class Dataset:
    """Records with their splits and client partition. Small enough to pickle for a worker."""

    schema: Schema
    directory: Path
    """The cache entry that holds the records."""
    clients: tuple[np.ndarray, ...]
    """Each client's training rows; none is empty."""
    dev: np.ndarray
    test: np.ndarray
    aux_clients: tuple[np.ndarray, ...]
    """Public rows that no client holds, grouped as clients would hold them."""
    subjects: np.ndarray | None
    """For each row, its subject ID, if the data have subjects."""
    digest: str
    """A hash of the records' content and of every field above except `directory`."""
    public: bool = False
    """Whether a report may show records by default."""
    credit: str = ""
    attributes: dict[str, np.ndarray] = field(default_factory=dict)
    """By name, each row's value as text, empty where it is unknown. `digest` covers them."""
    blocks: np.ndarray | None = None
    """For each row, a block ID that it shares with its duplicates and with overlapping windows."""
    cautions: tuple[str, ...] = ()
    """Warnings about properties of the data that could make results misleading."""
    class_indices: dict[str, int] = field(default_factory=dict)
    """Where `schema.classes` are identifiers, each short class name's index. Never for output."""
    decoys: np.ndarray = field(default_factory=lambda: np.empty(0, np.int64))
    """Rows that no client and no attacker holds."""
    edits: RecordOverrides | None = None
    malicious: frozenset[int] = frozenset()
    realised: dict[str, float] = field(default_factory=dict)
    """The rates of noise and of malicious clients that were drawn."""
    original_clients: tuple[np.ndarray, ...] = ()
    """The federation's clients, where a membership split or tuning has replaced `clients`."""

    def count_units(self, unit: Literal["record", "subject", "client"]) -> int:
        """In the whole federation, so that the count is independent of any membership split."""
        clients = self.original_clients or self.clients
        if unit == "client":
            return len(clients)
        rows = np.concatenate(clients)
        if unit == "record":
            return len(rows)
        if self.subjects is None:
            raise InputError("unit: subject needs data with a subject column.")
        return len(np.unique(self.subjects[rows]))

    @property
    def honest_client_sizes(self) -> list[int]:
        """Each client's record count. A malicious client is no victim, and has 0."""
        return [len(rows) * (c not in self.malicious) for c, rows in enumerate(self.clients)]

    @property
    def aux(self) -> np.ndarray:
        return np.concatenate([np.empty(0, np.int64), *self.aux_clients])

    def open(self) -> Records:
        if self.edits is None:
            return Records.open(self.directory, self.schema)
        stored = Records.open(
            self.directory, self.schema, "c" if self.edits.triggered_rows else "r"
        )
        lengths = {name: np.array(values) for name, values in self.edits.lengths.items()}
        records = Records(stored.values, lengths, self.edits.labels)
        for modality in self.schema.modalities:
            if modality.name in self.edits.triggered_rows:
                records.apply_trigger(modality, self.edits.triggered_rows[modality.name])
        return records
