"""One round: `(state, cohort) -> (state, Observation)`."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from functools import cached_property, partial
from pathlib import Path
from time import process_time

import numpy as np
import torch
from torch import Tensor

from fedmm_audit import devices
from fedmm_audit.config.defense_interface import call_hook
from fedmm_audit.config.training import TrainSettings
from fedmm_audit.data.records import Records
from fedmm_audit.federation.aggregators import PlainSum
from fedmm_audit.federation.algorithms import build_algorithm
from fedmm_audit.federation.client_states import ClientStates, StateKey
from fedmm_audit.federation.defense_pipeline import DefensePipeline
from fedmm_audit.federation.fedavg import FedAvg, Message
from fedmm_audit.federation.groups import group_clients
from fedmm_audit.federation.local import Minibatches, train_locally
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.federation.sharing import FullSharing, build_sharing
from fedmm_audit.federation.state import State
from fedmm_audit.federation.update_accumulator import UpdateAccumulator
from fedmm_audit.protocols import Aggregate, Assignment, Context, Observation, Upload, UploadMonitor
from fedmm_audit.streams import derive_rng, standard_normal
from fedmm_audit.target.audit_target import AuditTarget

_SERVER = -1


@dataclass(frozen=True)
class Outcome:
    state: State
    observation: Observation
    costs: dict[str, float]
    """Bytes and seconds, per client or for the server, and counts of failures."""


@dataclass(frozen=True)
class Federation:
    model: AuditTarget
    records: Records
    clients: tuple[np.ndarray, ...]
    settings: TrainSettings
    pipeline: DefensePipeline
    seed: int
    sums_only: bool = False
    """Whether the observer sees only sums even where the server could see more."""
    poisoners: Callable[[Tensor, tuple[int, ...]], None] | None = None
    """Changes the rows of malicious clients among a cohort's updates."""
    scratch: Path | None = None
    """The directory to which client state spills."""
    observed: bool = True
    """If not, observations hold no uploads, and nothing else changes."""
    monitor: UploadMonitor | None = None

    def __post_init__(self) -> None:
        # Both raise on an unsupported model, so build them before the first round.
        _ = self.algorithm, self.sharing

    @cached_property
    def algorithm(self) -> FedAvg:
        return build_algorithm(self.settings, self.model, self.pipeline.label_counts, self.seed)

    @cached_property
    def sharing(self) -> FullSharing:
        return build_sharing(self.model, self.settings)

    @property
    def hides_updates(self) -> bool:
        return self.sums_only or self.pipeline.aggregator.hides_updates

    def initial_state(self) -> State:
        ledger = torch.zeros(len(self.clients), dtype=torch.int64)
        return State(self.model.initial_weights, ledger, clients=ClientStates(self.scratch))

    def run_round(
        self, state: State, cohort: Cohort, forged: Mapping[int, Tensor] | None = None
    ) -> Outcome:
        """`forged` has the weights that a malicious server sends some clients instead."""
        next_state = replace(state, round=state.round + 1)
        empty_observation = Observation(
            state.round, state.weights, (), self.algorithm.build_broadcast(state)
        )
        if not cohort.clients:
            return Outcome(next_state, empty_observation, {"aborted_rounds": 1})
        started = process_time()
        received = [(forged or {}).get(client, state.weights) for client in cohort.clients]
        weights, aggregator = self._get_client_weights(cohort.clients), self.pipeline.aggregator
        keeps_sums = type(aggregator) is PlainSum and not self.poisoners
        needs_uploads = self.observed or self.algorithm.reads_uploads
        accumulator = UpdateAccumulator(
            weights, keeps_sums, keeps_rows=needs_uploads or not keeps_sums
        )
        client_states = self._collect_updates(state, cohort.clients, received, accumulator)
        message, upload_bytes = accumulator.rows, accumulator.byte_count / len(weights)
        if self.poisoners:
            self.poisoners(message["update"], cohort.clients)
        collected = process_time() - accumulator.seconds
        aggregate = (
            Aggregate(accumulator.sums)
            if keeps_sums
            else aggregator.combine(message, weights, cohort.absent, received)
        )
        combined = process_time()
        if self.monitor:
            sent = (aggregate.total["update"] / weights.sum()).numpy() if aggregate.total else None
            self.monitor.record_aggregate(state.round, cohort.clients, sent)
        monitored = process_time()

        ledger = state.ledger.clone()
        ledger[list(cohort.clients)] += 1
        next_state, observation = replace(next_state, ledger=ledger), empty_observation
        if aggregate.total is not None:
            mean = self._apply_server_defenses(
                state,
                self._compute_mean(aggregate.total, weights, cohort, state.round),
                client_states,
            )
            mean["update"] = self.sharing.expand_update(mean["update"])
            uploads: tuple[Upload, ...] = ()
            if needs_uploads:
                uploads = self._build_uploads(
                    state, cohort.clients, message, aggregate.total, weights
                )
            server = state.server | self.algorithm.learn_from_uploads(state, uploads)
            next_state = replace(next_state, server=server, clients=state.clients | client_states)
            next_state = self.algorithm.server_step(
                next_state, mean, len(weights) / len(self.clients)
            )
            # Buffers are averaged, without the server optimizer's momentum.
            buffers = slice(self.model.layout.parameter_count, None)
            next_state.weights[buffers] = state.weights[buffers] + mean["update"][buffers]
            observation = replace(empty_observation, uploads=uploads)
            if uploads and (counts := uploads[0].label_counts):
                upload_bytes += counts.values.nbytes

        costs = {"upload_bytes": upload_bytes, "server_seconds": combined - collected}
        costs |= aggregate.costs
        for name, amount in {
            "download_bytes": 4
            * sum((self.sharing.layout.size, *map(len, empty_observation.broadcast.values()))),
            "client_seconds": (collected - started - accumulator.monitor_seconds) / len(weights),
            "server_seconds": process_time() - monitored,
            "aborted_rounds": float(aggregate.total is None),
        }.items():
            costs[name] = costs.get(name, 0) + amount
        return Outcome(next_state, observation, costs)

    def _collect_updates(
        self,
        state: State,
        clients: tuple[int, ...],
        received: list[Tensor],
        accumulator: UpdateAccumulator,
    ) -> dict[StateKey, Message]:
        """Train `clients`, add their messages to `accumulator`, and return their new state."""
        # Only dropout in a user's module draws from the global generator.
        torch.manual_seed(derive_rng(self.seed, "modules", state.round).integers(2**63))
        assignments = [self._build_assignment(client, state) for client in clients]
        client_states: dict[StateKey, Message] = {}
        shares = (accumulator.weights / accumulator.weights.sum()).tolist()
        for group in group_clients(assignments, received, self.model.group_limits):
            members, weights = [clients[index] for index in group], received[group[0]]
            started = process_time()
            counterparts = self._train_counterparts(state, members, weights)
            accumulator.monitor_seconds += process_time() - started
            trained = self._train_group(state, members, [assignments[i] for i in group], weights)
            for index, (shared, body) in zip(group, trained, strict=True):
                client, assignment = clients[index], assignments[index]
                # A defense may work in place.
                undefended = counterparts.get(client, shared).clone() if self.monitor else shared
                sent, size = self._apply_client_defenses(shared, assignment.contexts, client_states)
                if self.monitor:
                    started, pair = process_time(), (undefended.numpy(), sent.numpy())
                    self.monitor.record_update(state.round, clients, client, shares[index], *pair)
                    accumulator.monitor_seconds += process_time() - started
                message, client_states[client, "algorithm"] = self.algorithm.build_message(
                    state, client, sent, len(assignment.batches)
                )
                client_states[client, "body"] = body
                accumulator.add_message(index, message, size)
        return client_states

    def _train_group(
        self, state: State, clients: list[int], assignments: list[Assignment], received: Tensor
    ) -> Iterator[tuple[Tensor, Message]]:
        """Yield each client's shared update, and its local backbone weights."""
        device, steps = devices.current(), [len(assignment.batches) for assignment in assignments]
        corrections = [self.algorithm.compute_correction(state, client) for client in clients]
        present = [correction for correction in corrections if correction is not None]
        on_records = partial(self.pipeline.procedure.gradient, assignments)
        gradient = self.algorithm.wrap_gradient(state, clients, on_records)
        correction = torch.stack(present).to(device) if present else None
        starts = self.sharing.starts(state, clients, received)
        count = self.model.layout.parameter_count
        updates = train_locally(
            starts.to(device), steps, gradient, self.settings, correction, count
        )
        return map(self.sharing.split_update, starts.expand_as(updates), updates.cpu(), strict=True)

    def _train_counterparts(
        self, state: State, clients: list[int], received: Tensor
    ) -> dict[int, Tensor]:
        """The monitor's undefended updates by client, where a defense acts in training."""
        if not (self.monitor and self.pipeline.changes_training):
            return {}
        procedure = Minibatches(self.model, self.records, self.settings)
        plain = replace(self, pipeline=DefensePipeline(procedure))
        assignments = [plain._build_assignment(client, state) for client in clients]
        counterparts: dict[int, Tensor] = {}
        with torch.random.fork_rng(devices=[0] if devices.current().type == "cuda" else []):
            for group in group_clients(
                assignments, [received] * len(clients), self.model.group_limits
            ):
                members = [clients[i] for i in group]
                group_assignments = [assignments[i] for i in group]
                trained = plain._train_group(state, members, group_assignments, received)
                counterparts |= {c: update for c, (update, _) in zip(members, trained, strict=True)}
        return counterparts

    def _build_assignment(self, client: int, state: State) -> Assignment:
        rows, position = self.clients[client], (state.round, client)
        batches = self.pipeline.procedure.batches(rows, derive_rng(self.seed, "batches", *position))
        scale = self.algorithm.logit_scale(self.model.schema.targets(self.records.labels[rows]))
        return Assignment(
            batches,
            derive_rng(self.seed, "training", *position),
            scale,
            self._build_contexts(state, client),
        )

    def _build_contexts(self, state: State, client: int) -> tuple[Context, ...]:
        purpose = "server defense" if client == _SERVER else "defense"
        return tuple(
            Context(
                self.sharing.layout,
                state.round,
                client,
                derive_rng(self.seed, purpose, state.round, abs(client), index),
                # Copies, so that a defense that works in place cannot alter an earlier state.
                {
                    k: v.clone()
                    for k, v in state.clients.get(_get_state_key(client, index), {}).items()
                },
            )
            for index in range(len(self.pipeline.defenses))
        )

    def _apply_client_defenses(
        self, update: Tensor, contexts: tuple[Context, ...], client_states: dict
    ) -> tuple[Tensor, int]:
        """Return the defended update and its byte count. Defense state goes to `client_states`."""
        if not contexts:
            return update, 4 * len(update)
        for index, (defense, context) in enumerate(
            zip(self.pipeline.defenses, contexts, strict=True)
        ):
            update = call_hook(defense, "client_update", update, context)
            client_states[_get_state_key(context.client, index)] = context.state
        return update, defense.upload_bytes(update, context)

    def _apply_server_defenses(self, state: State, mean: Message, client_states: dict) -> Message:
        """Apply the defenses' `server_aggregate` hooks to `mean`, in reverse order."""
        for index, context in reversed(list(enumerate(self._build_contexts(state, _SERVER)))):
            if "server_aggregate" in (defense := self.pipeline.defenses[index]).hooks():
                mean = mean | {
                    "update": call_hook(defense, "server_aggregate", mean["update"], context)
                }
                client_states[_get_state_key(_SERVER, index)] = context.state
        return mean

    def _get_client_weights(self, clients: tuple[int, ...]) -> Tensor:
        if self.pipeline.accountants:
            return torch.ones(len(clients))
        return torch.tensor(
            [self.algorithm.get_client_weight(len(self.clients[c])) for c in clients]
        )

    def _compute_mean(
        self, total: Message, weights: Tensor, cohort: Cohort, round_number: int
    ) -> Message:
        if deviation := self.pipeline.server_noise:
            randomness = derive_rng(self.seed, "server noise", round_number)
            noise = standard_normal(randomness, self.sharing.layout.size)
            total = total | {"update": total["update"] + deviation * noise}
        denominator = cohort.chosen if self.pipeline.accountants else weights.sum()
        return {name: vector / denominator for name, vector in total.items()}

    def _build_uploads(
        self,
        state: State,
        clients: tuple[int, ...],
        message: Message,
        total: Message,
        weights: Tensor,
    ) -> tuple[Upload, ...]:
        sizes = tuple(len(self.clients[client]) for client in clients)
        if self.hides_updates:
            shares = tuple((weights / weights.sum()).tolist())
            return (
                Upload(
                    self.sharing.expand_update(total["update"] / weights.sum()),
                    clients,
                    sizes,
                    shares,
                ),
            )
        return tuple(
            Upload(
                update,
                (client,),
                (size,),
                (1.0,),
                self.algorithm.compute_correction(state, client),
                label_counts=self.algorithm.label_counts(
                    self.records.labels, self.clients[client], client
                ),
            )
            for update, client, size in zip(
                self.sharing.expand_update(message["update"]), clients, sizes, strict=True
            )
        )


def _get_state_key(client: int, index: int) -> StateKey:
    return client, f"defense{index}"
