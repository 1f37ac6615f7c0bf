"""Our side, and the tasks that give peers the same work."""

import pickle
from contextlib import ExitStack
from dataclasses import replace
from math import ceil

import numpy as np
from tasks import Aggregation, Participation, Training, Workload

from fedmm_audit.config.defenses import SecAggSettings
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.records import Dataset
from fedmm_audit.runner.assemble import assemble
from fedmm_audit.secure_sum import FixedPoint, make_plan, masked_sum
from fedmm_audit.streams import derive_rng


def build_training_task(setup: ExperimentConfig, data: Dataset, seed: int) -> Training:
    with assemble(setup, data, seed) as (federation, schedule):
        model, procedure = federation.model, federation.pipeline.procedure

    def build_participation(number: int, client: int) -> Participation:
        rows = data.clients[client]
        return Participation(
            len(rows), procedure.batches(rows, derive_rng(seed, "batches", number, client))
        )

    privacy = None
    if setup.defense:
        privacy = {
            "clip": procedure.settings.clip,
            "noise_multiplier": procedure.noise_multiplier,
            "expected_batch": procedure.expected_batch,
        }
    stored = data.open()
    records = stored.take(np.arange(len(stored)))
    return Training(
        seed,
        {modality.name: modality.form for modality in data.schema.modalities},
        records.values,
        records.lengths,
        records.labels,
        {
            name: tensor.numpy()
            for name, tensor in model.layout.split(model.initial_weights).items()
        },
        [
            [build_participation(number, client) for client in schedule.cohort(number).clients]
            for number in range(1, setup.train.rounds + 1)
        ],
        setup.train.model_dump(),
        setup.model.dropout,
        privacy,
        pickle.dumps((setup, data)),
    )


def build_training(task: Training) -> Workload:
    """The loop of `runner.train_job.train`, without its evaluations."""
    cleanup = ExitStack()
    federation, schedule = cleanup.enter_context(assemble(*pickle.loads(task.native), task.seed))
    federation = replace(federation, observed=False)

    def run_workload() -> np.ndarray:
        with cleanup:
            state = federation.initial_state()
            for _ in task.rounds:
                state = federation.run_round(state, schedule.cohort(state.round)).state
        return (state.weights - federation.model.initial_weights).numpy()

    return run_workload


def build_aggregation_task(clients: int, values: int, seed: int) -> Aggregation:
    defaults = SecAggSettings()
    plan = make_plan(clients, ceil(defaults.threshold * clients))
    return Aggregation(
        seed, clients, values, plan.threshold, plan.neighbours, plan.shares_needed, defaults.range
    )


def aggregate_securely(task: Aggregation) -> Workload:
    updates = task.generate_updates()

    def run_workload() -> np.ndarray:
        encoding = FixedPoint(task.range, task.clients)
        return encoding.decode(masked_sum(encoding.encode(updates)[0], task.threshold).total)

    return run_workload
