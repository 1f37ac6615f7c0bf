"""Conversion of one modality's items to a padded array, with one record in memory at a time."""

import time
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from math import prod
from pathlib import Path
from typing import IO, Any

import numpy as np

from fedmm_audit.cache import Cache
from fedmm_audit.data.corpus import Source
from fedmm_audit.data.fingerprints import UNREADABLE
from fedmm_audit.data.readers import DEFAULT_MAX_LENGTH, Reader
from fedmm_audit.data.records import STEP_FORMS
from fedmm_audit.errors import InputError, RunError

_SECONDS_BETWEEN_REPORTS = 10
_FEATURE_NAMESPACE = "features"
_MIN_STANDARDIZED_PEAK = 1e-3
_VALUES_PER_BATCH = 2**23


@dataclass
class TableColumn:
    """As `Column`, for a table, whose rows are already validated and are encoded in batches."""

    source: Source
    reader: Reader

    def save_arrays(self, values_file: Path, lengths_file: Path) -> tuple[int, ...]:
        rows = np.array([-1 if item is None else item for item in self.source.items])
        width = sum(column.width for column in self.reader.columns)
        header = {"descr": "<f4", "fortran_order": False, "shape": (len(rows), width)}
        with values_file.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for batch in np.array_split(rows, 1 + len(rows) * width // _VALUES_PER_BATCH):
                values = np.zeros((len(batch), width), "<f4")
                values[batch >= 0] = self.reader.read(batch[batch >= 0])
                file.write(values.tobytes())
        np.save(lengths_file, (rows >= 0).astype(np.int64))
        return (width,)


@dataclass
class Column:
    """Call `validate`, `compute_features` and `save_arrays` in order, while `errors` is empty."""

    name: str
    source: Source
    fingerprints: list[str]
    reader: Reader
    spool: IO[bytes]
    """Holds the arrays until their padded shape is known."""
    cache: Cache
    log: Callable[[str], None]
    errors: dict[int, str] = field(default_factory=dict)
    _shapes: dict[int, tuple[int, ...]] = field(default_factory=dict)
    _has_variation: bool = False

    def validate(self) -> None:
        """Record invalid items in `errors`. Without `reader.validate`, read each item in full."""
        validate_item = self.reader.validate
        if validate_item is None:
            self._spool_rows(
                self._list_present_rows(), lambda row: self.reader.read(self.source.items[row])
            )
        else:
            rows, items = self._list_uncached_rows(), self.source.items
            for _ in self._map_rows("Checking", rows, lambda row: validate_item(items[row])):
                pass
        # The retained prefix may be readable, but the cache could not detect changes to the item.
        for row in self._list_present_rows():
            if self.fingerprints[row] == UNREADABLE:
                self.errors.setdefault(row, "has a file that is missing or cannot be read")

    def compute_features(self) -> None:
        if self.reader.validate is None:
            return
        rows, new_rows = self._list_present_rows(), self._list_uncached_rows()
        cached_count = len(rows) - len(new_rows)
        self.log(
            f"Features of {self.name}: {len(new_rows):,} to compute, {cached_count:,} in the cache."
        )
        for _ in self._map_rows("Computing features of", new_rows, self._fetch_feature):
            pass
        self._spool_rows([row for row in rows if row not in self.errors], self._fetch_feature)

    def save_arrays(self, values_file: Path, lengths_file: Path) -> tuple[int, ...]:
        """Write the padded arrays, and return one record's shape."""
        step_count, *other_dimensions = (
            max(sizes) for sizes in zip(*self._shapes.values(), strict=True)
        )
        if self.reader.form == "signal" and not self._has_variation:
            raise InputError(
                f"Standardization turns every record of {self.name} into zeros: each has one time "
                "step, or channels that are constant or vary by less than about 1e-8. Use longer "
                "recordings or a smaller unit, or leave it out with data.modalities."
            )
        if self.reader.form == "signal" and not self.reader.steps:
            self._log_truncation(step_count)
        shape = (self.reader.steps or step_count, *other_dimensions)
        count = len(self.source.items)
        lengths = np.zeros(count, np.int64)
        header = {"descr": self._dtype.str, "fortran_order": False, "shape": (count, *shape)}
        self.spool.seek(0)
        # Plain writes report a full disk, where a memory map would kill the process.
        with values_file.open("wb") as file:
            np.lib.format.write_array_header_1_0(file, header)
            for row in range(count):
                padded = np.zeros(shape, self._dtype)
                if row in self._shapes:
                    array = self._read_spooled_array(self._shapes[row])
                    if self.reader.form in STEP_FORMS:
                        padded[: len(array)], lengths[row] = array, len(array)
                    else:  # Broadcast a greyscale image over the colour channels.
                        padded[:], lengths[row] = array, 1
                file.write(padded.tobytes())
        np.save(lengths_file, lengths)
        return shape

    @property
    def _dtype(self) -> np.dtype:
        return np.dtype(np.int64 if self.reader.form == "tokens" else np.float32)

    def _list_present_rows(self) -> list[int]:
        return [row for row, item in enumerate(self.source.items) if item is not None]

    def _compute_cache_key(self, row: int) -> str:
        return self.reader.compute_feature_key(self.fingerprints[row])

    def _list_uncached_rows(self) -> list[int]:
        return [
            r
            for r in self._list_present_rows()
            if not self.cache.get_path(_FEATURE_NAMESPACE, self._compute_cache_key(r)).exists()
        ]

    def _fetch_feature(self, row: int) -> np.ndarray:
        def write_feature(directory: Path) -> None:
            np.save(directory / "feature.npy", self.reader.read(self.source.items[row]))

        return np.load(
            self.cache.get_or_build(_FEATURE_NAMESPACE, self._compute_cache_key(row), write_feature)
            / "feature.npy"
        )

    def _spool_rows(self, rows: list[int], read: Callable[[int], np.ndarray]) -> None:
        for row, array in self._map_rows("Reading", rows, read):
            self._shapes[row] = array.shape
            if self.reader.form == "signal" and not self._has_variation:
                self._has_variation = bool((np.abs(array) > _MIN_STANDARDIZED_PEAK).any())
            self.spool.write(array.astype(self._dtype, copy=False).tobytes())
        if self.reader.form == "signal" and self._shapes:
            self._compare_channels()

    def _compare_channels(self) -> None:
        ((expected_channels, _),) = Counter(
            shape[1] for shape in self._shapes.values()
        ).most_common(1)
        read_names = self.reader.read_channel_names
        orders: dict[frozenset[str], tuple[str, ...]] = {}
        for row, (_, channels) in self._shapes.items():
            names = read_names(self.source.items[row]) if read_names else ()
            if channels != expected_channels:
                self.errors[row] = f"has {channels} channels, where most have {expected_channels}"
            elif orders.setdefault(frozenset(names), names) != names:
                self.errors[row] = "has its columns in another order than an earlier file"

    def _read_spooled_array(self, shape: tuple[int, ...]) -> np.ndarray:
        stored = self.spool.read(prod(shape) * self._dtype.itemsize)
        return np.frombuffer(stored, self._dtype).reshape(shape)

    def _map_rows(
        self, action: str, rows: list[int], process_row: Callable[[int], Any]
    ) -> Iterator[tuple[int, Any]]:
        """Yield each row's result, record failures in `errors`, and log progress periodically."""
        start_time = last_log_time = time.monotonic()
        for done_count, row in enumerate(rows, start=1):
            try:
                result = process_row(row)
            except Exception as error:  # Decoders raise errors of every type on damaged files.
                if isinstance(error, InputError | RunError):
                    raise
                self.errors[row] = getattr(error, "strerror", None) or str(error) or repr(error)
            else:
                yield row, result
            if (now := time.monotonic()) - last_log_time > _SECONDS_BETWEEN_REPORTS:
                last_log_time = now
                remaining_seconds = (now - start_time) * (len(rows) / done_count - 1)
                self.log(
                    f"{action} {self.name}: {done_count:,} of {len(rows):,}, "
                    f"{remaining_seconds:,.0f} s left."
                )

    def _log_truncation(self, max_steps: int) -> None:
        if max_steps == DEFAULT_MAX_LENGTH[self.source.medium]:
            self.log(
                f"Only the first {max_steps:,} steps of {self.name} are kept. "
                f"data.max_length.{self.name} sets the limit."
            )
