"""The membership game: insert canaries at random, run the real round, and score the
observations."""

from collections.abc import Iterator
from contextlib import ExitStack
from dataclasses import dataclass, replace
from math import inf

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.adversaries.canaries import build_canary_target, canary_records, shrink_layout
from fedmm_audit.adversaries.claims import Claim
from fedmm_audit.config.attacks import MIN_CANARIES, CanaryAttack
from fedmm_audit.config.defenses import SecAggSettings
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.config.training import TrainSettings
from fedmm_audit.data.records import Dataset, Records
from fedmm_audit.defenses.dp_sgd import PrivateTraining
from fedmm_audit.defenses.secagg import SecureAggregator
from fedmm_audit.defenses.stack import build_defense_pipeline
from fedmm_audit.federation.defense_pipeline import DefensePipeline
from fedmm_audit.federation.local import Minibatches
from fedmm_audit.federation.round import Federation
from fedmm_audit.federation.schedule import Cohort, Schedule
from fedmm_audit.layout import Layout
from fedmm_audit.protocols import ProgressCallback
from fedmm_audit.streams import derive_rng
from fedmm_audit.target.audit_target import AuditTarget

_CLIP_MULTIPLE = 100
_SECURE_UPLOAD_COST = 20
_CANARIES_WITHOUT_A_CLAIM = 2000
# How many canary clients or subjects run together where the observer tells them apart anyway.
_GROUP_SIZE = 128
# Two, so that clipping each record in place of the subject would show.
_RECORDS_PER_SUBJECT = 2


def strip_post_processing(train: TrainSettings) -> TrainSettings:
    """Disable post-processing, so that a client with no records has a zero update."""
    plain = {"optimizer": "fedavg", "weight_decay": 0.0, "weighting": "uniform", "sharing": "full"}
    return train.linearize().model_copy(update=plain)


def observe_rounds(
    federation: Federation, cohort: Cohort, rounds: int, observer: str
) -> Iterator[Tensor]:
    """Yield each round's observation: a row per client, or one row for their mean."""
    state = federation.initial_state()
    for _ in range(rounds):
        outcome = federation.run_round(state, cohort)
        if observer == "model":
            yield (outcome.state.weights - state.weights)[None]
        else:
            yield torch.stack([upload.update for upload in outcome.observation.uploads])
        state = outcome.state


def count_canaries(settings: CanaryAttack, claim: Claim, setup: ExperimentConfig) -> int:
    if claim.unit == "record":
        return settings.canaries
    secure = any(isinstance(part, SecAggSettings) for part in setup.defense)
    uploads = max(1, claim.rounds) * (_SECURE_UPLOAD_COST if secure else 1)
    requested = settings.canaries if claim.epsilon < inf else _CANARIES_WITHOUT_A_CLAIM
    return max(MIN_CANARIES, min(settings.canaries, requested, settings.max_uploads // uploads))


@dataclass(frozen=True)
class CanaryGame:
    """Canaries run in groups, within which each has a distinct weight index."""

    setup: ExperimentConfig
    data: Dataset
    schedule: Schedule
    real_layout: Layout
    claim: Claim

    def compute_scores(self, members: np.ndarray, report_progress: ProgressCallback) -> np.ndarray:
        """The observed change in each canary's weight, summed over rounds."""
        claim, scores = self.claim, np.zeros(len(members))
        model = build_canary_target(self._select_layout(), _CLIP_MULTIPLE * (claim.clip or 1.0))
        with ExitStack() as cleanup:
            pipeline = build_defense_pipeline(
                self.setup.defense, model, self.data, self.schedule, cleanup
            )
            uploaders, absent = self._cohort_sizes(pipeline)
            width = min(model.layout.size, uploaders if claim.unit == "client" else len(members))
            groups, offsets = np.divmod(np.arange(len(members)), width)
            positions = offsets * model.layout.size // width
            client_indices = offsets if claim.unit == "client" else np.zeros_like(offsets)
            federation = self._build_federation(
                model, pipeline, positions, members, groups * uploaders + client_indices, uploaders
            )
            for group in range(groups[-1] + 1):
                span = slice(group * width, (group + 1) * width)
                cohort = Cohort(tuple(range(group * uploaders, (group + 1) * uploaders)), absent)
                # One seed per group, or all groups would get the same server noise.
                seed = int(derive_rng(self.schedule.seed, "canary group", group).integers(2**63))
                seeded = replace(federation, seed=seed)
                for observed in observe_rounds(seeded, cohort, claim.rounds, claim.observer):
                    scores[span] += observed.numpy()[
                        client_indices[span] if len(observed) > 1 else 0, positions[span]
                    ]
                report_progress(min(1.0, span.stop / len(members)))
        return np.nan_to_num(scores)

    def _select_layout(self) -> Layout:
        if self.claim.unit == "record":
            return self.real_layout
        return shrink_layout(self.real_layout, max(_GROUP_SIZE, self.schedule.cohort_size))

    def _cohort_sizes(self, pipeline: DefensePipeline) -> tuple[int, int]:
        """Uploader and dropout counts. Secure aggregation's worst case is its threshold."""
        chosen = self.schedule.cohort_size
        if isinstance(pipeline.aggregator, SecureAggregator):
            return pipeline.aggregator.threshold, chosen - pipeline.aggregator.threshold
        if self.claim.observer != "server":
            return chosen, 0
        return _GROUP_SIZE if self.claim.unit == "client" else 1, 0

    def _build_federation(
        self,
        model: AuditTarget,
        pipeline: DefensePipeline,
        positions: np.ndarray,
        members: np.ndarray,
        client_indices: np.ndarray,
        uploaders: int,
    ) -> Federation:
        """Assign each member's records to its client in `client_indices`; others are empty."""
        copies = _RECORDS_PER_SUBJECT if self.claim.unit == "subject" else 1
        canary_of_row = np.arange(len(members)).repeat(copies)
        records = canary_records(positions[canary_of_row])
        rows = np.flatnonzero(members[canary_of_row])
        sizes = np.bincount(
            client_indices[canary_of_row[rows]], minlength=client_indices[-1] + uploaders
        )
        clients = tuple(np.split(rows, np.cumsum(sizes)[:-1]))
        train, pipeline = self._local_training(model, pipeline, records, canary_of_row)
        sums_only = self.claim.observer == "aggregate"
        return Federation(model, records, clients, train, pipeline, 0, sums_only)

    def _local_training(
        self, model: AuditTarget, pipeline: DefensePipeline, records: Records, owners: np.ndarray
    ) -> tuple[TrainSettings, DefensePipeline]:
        train, procedure = strip_post_processing(self.setup.train), pipeline.procedure
        if isinstance(procedure, PrivateTraining) and self.claim.unit != "client":
            subjects = owners if self.claim.unit == "subject" else None
            procedure = replace(procedure, records=records, subjects=subjects)
            return train, replace(pipeline, procedure=procedure)
        # A client's guarantee covers any update, so the canary itself reaches the defense.
        train = train.model_copy(
            update={"lr": 1.0, "epochs": 1, "local_steps": None, "max_grad_norm": None}
        )
        return train, replace(
            pipeline,
            procedure=Minibatches(model, records, train),
            defenses=pipeline.defenses[self.claim.start :],
        )
