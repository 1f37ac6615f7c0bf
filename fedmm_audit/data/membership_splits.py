"""Membership splits: a random mask selects the candidates that a federation trains on."""

from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from fedmm_audit.cache import compute_digest
from fedmm_audit.data.fingerprints import array_digest
from fedmm_audit.data.records import Dataset
from fedmm_audit.data.splits import merge_linked
from fedmm_audit.errors import InputError
from fedmm_audit.streams import derive_rng

Unit = Literal["record", "client", "subject"]

_MIN_CANDIDATES = 4


@dataclass(frozen=True)
class Candidates:
    """The targets of membership inference, without their membership labels."""

    rows: np.ndarray
    """The records of all candidates."""
    candidate_indices: np.ndarray
    """The candidate index of each of `rows`."""
    client_indices: np.ndarray
    """The client index of each of `rows`."""

    def __len__(self) -> int:
        return int(self.candidate_indices.max()) + 1

    def average_by_candidate(self, scores: np.ndarray) -> np.ndarray:
        """Average per-record `scores` by candidate."""
        return np.bincount(self.candidate_indices, scores) / np.bincount(self.candidate_indices)

    def select_first_by_candidate(self, values: np.ndarray) -> np.ndarray:
        """Select the entry of `values` for each candidate's first record."""
        return values[np.unique(self.candidate_indices, return_index=True)[1]]


def build_candidates(data: Dataset, unit: Unit) -> Candidates:
    """Group training records by `unit`. Duplicates and overlapping windows share a candidate."""
    if unit == "subject" and data.subjects is None:
        raise InputError("membership=subject needs data with a subject column.")
    rows = np.concatenate(data.clients)
    client_indices = np.repeat(
        np.arange(len(data.clients)), [len(client_groups) for client_groups in data.clients]
    )
    groups = blocks = rows if data.blocks is None else data.blocks[rows]
    if unit != "record":
        unit_ids = (
            client_indices if unit == "client" or data.subjects is None else data.subjects[rows]
        )
        groups = merge_linked(unit_ids, blocks)
    is_candidate = (
        ~_select_anchor_rows(groups, client_indices)
        if unit == "record"
        else np.ones(len(rows), bool)
    )
    group_ids, candidate_indices = np.unique(groups[is_candidate], return_inverse=True)
    if len(group_ids) < _MIN_CANDIDATES:
        hint = {"record": "Each client keeps one record, so try membership=client."}.get(
            unit, "Those that share a recording or a copy count as one."
        )
        raise InputError(
            f"membership={unit} needs {_MIN_CANDIDATES} candidates to flip a coin for, and "
            f"these data have {len(group_ids)}. {hint}"
        )
    return Candidates(rows[is_candidate], candidate_indices, client_indices[is_candidate])


def _select_anchor_rows(groups: np.ndarray, client_indices: np.ndarray) -> np.ndarray:
    """Mask one block per client as a fixed member, so participation reveals no membership."""
    anchor_groups: set[int] = set()
    for client_groups in np.split(groups, np.flatnonzero(np.diff(client_indices)) + 1):
        if anchor_groups.isdisjoint(client_groups.tolist()):
            anchor_groups.add(
                int(derive_rng(0, "anchor", int(client_groups[0])).choice(client_groups))
            )
    return np.isin(groups, list(anchor_groups))


def draw_membership_mask(candidates: Candidates, seed: int) -> np.ndarray:
    """Draw the membership mask of the run with `seed`."""
    return _draw_mixed_mask(derive_rng(seed, "membership"), len(candidates))


def draw_shadow_membership_mask(candidates: Candidates, shadow_index: int) -> np.ndarray:
    """Draw masks in complementary pairs, so each candidate is in half of the shadow runs."""
    return _draw_mixed_mask(
        derive_rng(0, "shadow membership", shadow_index // 2), len(candidates)
    ) ^ bool(shadow_index % 2)


def _draw_mixed_mask(rng: np.random.Generator, count: int) -> np.ndarray:
    """Draw a Bernoulli(0.5) mask, resampling until it has both values."""
    while (membership_mask := rng.random(count) < 0.5).sum() in (0, count):
        pass
    return membership_mask


def select_members(
    data: Dataset, candidates: Candidates, membership_mask: np.ndarray
) -> tuple[Dataset, np.ndarray]:
    """Return `data` without the non-members, and each remaining client's original index."""
    excluded_rows = candidates.rows[~membership_mask[candidates.candidate_indices]]
    is_excluded = np.zeros(max(int(rows.max()) for rows in data.clients) + 1, bool)
    is_excluded[excluded_rows] = True
    clients = [rows[~is_excluded[rows]] for rows in data.clients]
    remaining = np.flatnonzero([len(rows) for rows in clients])
    membership_split = replace(
        data,
        clients=tuple(clients[index] for index in remaining),
        original_clients=data.clients,
        malicious=frozenset(np.flatnonzero(np.isin(remaining, list(data.malicious))).tolist()),
        digest=compute_digest(data.digest, array_digest(excluded_rows)),
    )
    return membership_split, remaining
