"""What inference attacks receive. None of it holds a victim's membership, attribute or words."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np
from torch import Tensor

from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.config.training import TrainSettings
from fedmm_audit.data.records import Records
from fedmm_audit.limitations import Limitations
from fedmm_audit.protocols import Observation, Upload
from fedmm_audit.target.audit_target import AuditTarget


@dataclass(frozen=True)
class MembershipObservation:
    weights: Tensor | None = None
    """The released model's. They and `confidences` are None if the attack reads uploads."""
    confidences: np.ndarray | None = None
    """The released model's log odds of each record's label."""
    rounds: Iterable[Observation] = ()
    """Every round in turn, if the attack reads uploads. It can be iterated once."""


@dataclass(frozen=True)
class MembershipKnowledge:
    build_model: Callable[[], AuditTarget]
    train: TrainSettings
    unit: str
    records: Records
    """All records, with their labels. The next three hold indices into them."""
    candidate_rows: np.ndarray
    client_rows: Sequence[np.ndarray]
    """The records that each client may or may not train on."""
    aux_rows: np.ndarray
    shadow_confidences: np.ndarray
    """(shadow models, records)"""
    shadow_masks: np.ndarray
    """(shadow models, records), true for the candidates that a shadow model trained on."""
    defenses: tuple[Defense, ...] = ()
    """Given only with uploads, as is `fixed_steps`."""
    fixed_steps: int | None = None

    @cached_property
    def model(self) -> AuditTarget:
        return self.build_model()


class MembershipScores(NamedTuple):
    values: np.ndarray
    """One for each of `candidate_rows`; higher means member."""
    limitations: Limitations = ()


@dataclass(frozen=True)
class ProbeObservation:
    """Uploads replayed from one round's saved state. Each iterable can be iterated once."""

    weights: Tensor
    victims: Sequence[int]
    uploads: Iterable[Upload]
    """Together they hold every one of `victims`."""
    shadow_uploads: Iterable[Upload]
    """Of the attacker's own clients, under the same defenses."""


class UnusableUploadError(Exception):
    """A probe's round aborted, or an upload is not finite. That round gives no samples."""


@dataclass(frozen=True)
class ShadowClients:
    """The attacker's own clients, which hold auxiliary records. Arrays have a row for each."""

    model: AuditTarget
    origins: np.ndarray
    """The auxiliary subject or client that it was sampled from."""
    label_shares: np.ndarray
    attributes: dict[str, np.ndarray]
    """For each attribute 1, 0, or NaN where unknown."""


@dataclass(frozen=True)
class ShadowClips:
    """The attacker's own uploads, which hold auxiliary clips."""

    model: AuditTarget
    words: list[frozenset[str]]
    undefended_uploads: Iterable[Upload]
