"""Decoy records and clients, among which a reconstruction must identify its victim."""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from fedmm_audit.data.records import Dataset, Records
from fedmm_audit.data.targets import bin_targets
from fedmm_audit.streams import derive_rng

MAX_DECOYS = 999
_MIN_DECOYS = 99
_MAX_SIZE_DISTANCE = np.log(2) + 1e-9
_MAX_DECOY_LABELS = 2**18


@dataclass(frozen=True)
class Decoys:
    """Clients of about the victim's size come first, since their records are most like its own.
    Others, and then `data.decoys`, only make up a shortfall."""

    data: Dataset
    records: Records
    victim: int
    senders: tuple[int, ...]

    @cached_property
    def _size_distances(self) -> np.ndarray:
        sizes = np.array([len(rows) for rows in self.data.clients])
        return np.abs(np.log(sizes / sizes[self.victim]))

    @cached_property
    def _classes(self) -> np.ndarray:
        labels = self.records.labels
        classes = bin_targets(labels) if self.data.schema.is_regression else labels
        return classes.reshape(len(labels), -1)

    def find_outside_rows(
        self, modality: str, rng: np.random.Generator
    ) -> tuple[np.ndarray, np.ndarray]:
        """The rows with this modality outside the upload, and which are of like-sized clients."""
        sizes = [len(rows) for rows in self.data.clients]
        distances = np.repeat(self._size_distances, sizes)
        order = np.lexsort((rng.random(len(distances)), distances))
        rows = np.concatenate(self.data.clients)[order]
        is_outside = ~np.isin(np.repeat(np.arange(len(sizes)), sizes)[order], self.senders)
        like_sized = distances[order][is_outside] <= _MAX_SIZE_DISTANCE
        rows = np.concatenate([rows[is_outside], self.data.decoys])
        usable = self.records.lengths[modality][rows] > 0
        return rows[usable], np.pad(like_sized, (0, len(self.data.decoys)))[usable]

    def select_same_class(self, row: int, rows: np.ndarray, like_sized: np.ndarray) -> np.ndarray:
        matches = (self._classes[rows] == self._classes[row]).all(1)
        return rows[matches][: np.clip(like_sized[matches].sum(), _MIN_DECOYS, MAX_DECOYS)]

    def count_decoy_labels(self) -> np.ndarray:
        """Label counts with other clients in the senders' positions, a row for each cohort.

        Whole clients are permuted, because the labels within one are not independent.
        """
        rng, population = derive_rng(0, "label decoys", self.victim), len(self.data.clients)
        others = np.setdiff1d(np.arange(population), self.senders)
        if len(self.senders) == 1:
            like_sized = rng.permutation(others[self._size_distances[others] <= _MAX_SIZE_DISTANCE])
            cohorts = like_sized[:MAX_DECOYS, None]
        else:
            # The senders are a random cohort too, so a decoy may share clients with them.
            size = len(self.senders)
            cohorts = np.array(
                [rng.choice(population, size, replace=False) for _ in range(_MIN_DECOYS)]
            )
        label_count = sum(len(self.data.clients[client]) for client in self.senders)
        cohorts = cohorts[: max(_MIN_DECOYS, _MAX_DECOY_LABELS // label_count)]
        counts = np.zeros((len(cohorts), len(self.data.schema.classes)))
        for total, cohort in zip(counts, cohorts, strict=True):
            rows = np.concatenate([self.data.clients[client] for client in cohort])
            total += self.data.schema.targets(self.records.labels[rows]).mean(0) * label_count
        return counts
