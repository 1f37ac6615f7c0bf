"""The observer's view of each victim: an upload of the run, or a probe forked from it."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.attacks.reconstruction.isolation import isolate_upload
from fedmm_audit.data.records import Dataset
from fedmm_audit.federation.round import Federation
from fedmm_audit.federation.schedule import Cohort, Schedule
from fedmm_audit.federation.state import State
from fedmm_audit.protocols import Upload
from fedmm_audit.runner.victims import Victim, sample_probe_cohort
from fedmm_audit.streams import derive_rng


@dataclass(frozen=True)
class View:
    victim: Victim
    upload: Upload | None
    """None if the round aborted, or the upload is not finite."""
    probe: bool
    data: Dataset
    """What clients held when they sent it."""
    undefended: np.ndarray | None = None
    """The upload as it would be without the defenses, if there are any. No attack gets it."""


@dataclass
class _UndefendedUpdates:
    """An `UploadMonitor` that keeps the updates of the clients in the attacked uploads."""

    victims: Sequence[int] | None
    """None where each upload is a sum."""
    by_client: dict[int, np.ndarray] = field(default_factory=dict)

    def record_update(
        self,
        round_number: int,
        cohort: Sequence[int],
        client: int,
        share: float,
        undefended: np.ndarray,
        sent: np.ndarray,
    ) -> None:
        if self.victims is None or client in self.victims:
            self.by_client[client] = undefended

    def record_aggregate(
        self, round_number: int, cohort: Sequence[int], mean: np.ndarray | None
    ) -> None:
        """An upload's counterpart follows from its clients' updates."""

    def compute_counterpart(self, upload: Upload) -> np.ndarray:
        updates = [self.by_client[client] for client in upload.clients]
        return np.array(upload.shares, np.float32) @ np.array(updates)


def iter_views(
    victims: list[Victim],
    federation: Federation,
    schedule: Schedule,
    state: State,
    data: Dataset,
    silencing: bool = False,
) -> Iterator[View]:
    for record_count in dict.fromkeys(victim.records for victim in victims):
        group = [victim for victim in victims if victim.records == record_count]
        clients, client_rows = [victim.client for victim in group], list(data.clients)
        for client in clients if record_count else ():
            rng = derive_rng(federation.seed, "subset", state.round, client)
            client_rows[client] = rng.permutation(client_rows[client])[:record_count]
        subset_federation = replace(federation, clients=tuple(client_rows))
        replay = record_count is None and not silencing
        observed = observe(subset_federation, schedule, state, clients, replay, silencing)
        subset_data = replace(data, clients=subset_federation.clients)
        for victim in group:
            upload, probe, undefended = observed.get(victim.client, (None, True, None))
            yield View(victim, upload, probe, subset_data, undefended)


def observe(
    federation: Federation,
    schedule: Schedule,
    state: State,
    clients: list[int],
    replay: bool = True,
    silencing: bool = False,
) -> dict[int, tuple[Upload, bool, np.ndarray | None]]:
    """An upload for each client, whether it is a probe rather than the run's own, and its
    undefended counterpart.

    No two clients share an upload, since their scores would then not be independent. With
    `silencing`, the server sends a victim's cohort peers in a sum a model of zeros.
    """
    views: dict[int, tuple[Upload, bool, np.ndarray | None]] = {}
    monitor = None
    if federation.pipeline.defenses:
        monitor = _UndefendedUpdates(None if federation.hides_updates else clients)
        federation = replace(federation, monitor=monitor)

    def run_cohort(
        cohort: Cohort, target_clients: Sequence[int], probe: bool, forged: dict[int, Tensor]
    ) -> None:
        for upload in federation.run_round(state, cohort, forged).observation.uploads:
            senders = [client for client in target_clients if client in upload.clients]
            if senders and upload.update.isfinite().all():
                observed = isolate_upload(upload, senders[0]) if forged else upload
                undefended = monitor.compute_counterpart(observed) if monitor else None
                views[senders[0]] = observed, probe, undefended

    if replay:
        run_cohort(schedule.cohort(state.round), clients, False, {})
    missing = tuple(client for client in dict.fromkeys(clients) if client not in views)
    if not federation.hides_updates:
        run_cohort(Cohort(missing), missing, True, {})
        return views
    zero_weights = torch.zeros_like(state.weights)
    for client in missing:
        cohort = sample_probe_cohort(client, schedule, state.round)
        forged = dict.fromkeys(cohort[1:], zero_weights) if silencing else {}
        run_cohort(Cohort(cohort), [client], True, forged)
    return views
