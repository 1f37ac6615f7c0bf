"""The jobs that train: each fills a cache entry from its arguments alone."""

from collections import Counter
from dataclasses import asdict, replace
from pathlib import Path
from time import process_time

import numpy as np
from safetensors.torch import save_file

from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.records import Dataset
from fedmm_audit.federation.round import Federation, Outcome
from fedmm_audit.federation.schedule import Cohort, Schedule
from fedmm_audit.federation.state import State
from fedmm_audit.protocols import ProgressCallback
from fedmm_audit.runner.assemble import assemble
from fedmm_audit.runner.batch_check import check_smallest_batch
from fedmm_audit.runner.device_check import check_device
from fedmm_audit.runner.evaluator import Evaluator
from fedmm_audit.runner.plan import (
    ATTACKERS_SEED,
    CENSUS,
    CONFIDENCES,
    RELEASED,
    state_file,
    write_result,
)
from fedmm_audit.scoring.screening import UploadScreen
from fedmm_audit.streams import derive_rng

_TOTALS = ("aborted_rounds", "saturated_values")


def check_setup(
    output_directory: Path,
    report_progress: ProgressCallback,
    setup: ExperimentConfig,
    data: Dataset,
    seed: int,
    client_sizes: list[int],
) -> None:
    """Build the federation, so that configuration errors are raised before training."""
    with assemble(setup, data, seed) as (federation, schedule):
        if setup.train.optimizer == "centralized":
            client_sizes = [_count_pooled_records(federation, schedule)]
        check_smallest_batch(federation, client_sizes)
        # The first bound of each accountant is the one that its noise serves.
        noise = [
            accountant(1)[0].noise_multiplier for accountant in federation.pipeline.accountants
        ]
    check_device(setup, data, seed)
    write_result(output_directory, {"noise_multipliers": noise})


def train(
    output_directory: Path,
    report_progress: ProgressCallback,
    setup: ExperimentConfig,
    data: Dataset,
    seed: int,
    attacked: list[int],
) -> None:
    """Keeps the state before each `attacked` round, from which attacks replay it."""
    start_time, rounds = process_time(), setup.train.rounds
    checkpoints = set(np.ceil(np.linspace(0, rounds, setup.train.evaluations + 1)).astype(int))
    with assemble(setup, data, seed) as (federation, schedule):
        screen = build_screen(federation, data) if attacked and setup.defense else None
        federation = replace(federation, observed=False, monitor=screen)
        state = federation.initial_state()
        evaluator = Evaluator(federation, data)
        costs: Counter[str] = Counter()
        measured: Counter[str] = Counter()
        diverged_at = None
        for round_number in range(1, rounds + 1):
            if round_number in attacked:
                state.save(output_directory / state_file(round_number))
            outcome = _run_round(federation, schedule, state)
            state = outcome.state
            costs.update(outcome.costs)
            measured.update(outcome.costs.keys())
            if not np.isfinite(state.weights.numpy()).all() or (
                round_number in checkpoints
                and not evaluator.evaluate_checkpoint(round_number, state)
            ):
                diverged_at = round_number
                break
            report_progress(round_number / rounds)
        max_participations = int(state.ledger.max())
        guarantees = [
            g
            for accountant in federation.pipeline.accountants
            for g in accountant(max_participations)
        ]
    if setup.membership and evaluator.released is not None:
        if setup.train.sharing == "head":
            evaluator.released.save(output_directory / RELEASED)
        else:
            if seed < ATTACKERS_SEED:
                save_file({"weights": evaluator.released.weights}, output_directory / RELEASED)
            records, weights = federation.records, evaluator.released.weights
            scores = federation.model.compute_confidences(weights, records, np.arange(len(records)))
            np.save(output_directory / CONFIDENCES, scores)
    if screen:
        screen.pop_census().save(output_directory / CENSUS)
    extra_rows = evaluator.compute_extra_rows(setup)
    result = evaluator.build_summary() | {
        "further": extra_rows + [{"metric": name, "value": v} for name, v in data.realised.items()],
        "costs": {
            name: total / (1 if name in _TOTALS else measured[name])
            for name, total in costs.items()
        },
        "guarantees": [asdict(guarantee) for guarantee in guarantees],
        "parameters": federation.model.layout.parameter_count,
        "diverged_at": diverged_at,
        "noise_faults": sorted(screen.noise_faults) if screen else [],
        "absent_clients": int((state.ledger == 0).sum()),
        "seconds": process_time() - start_time,
    }
    write_result(output_directory, result)


def build_screen(federation: Federation, data: Dataset) -> UploadScreen:
    sizes = [size or np.inf for size in data.honest_client_sizes]
    aggregates = federation.pipeline.aggregator.hides_updates
    # Adam normalizes DP-SGD's noise to steps of equal size, which would look like a fault.
    is_normalized = federation.settings.uses_adam and federation.pipeline.fixed_steps
    return UploadScreen(federation.sharing.layout, sizes, aggregates, not is_normalized)


def _count_pooled_records(federation: Federation, schedule: Schedule) -> int:
    """A centralized trainer draws as many records as a cohort holds on average."""
    return max(1, sum(map(len, federation.clients)) * schedule.cohort_size // schedule.population)


def _run_round(federation: Federation, schedule: Schedule, state: State) -> Outcome:
    if federation.settings.optimizer != "centralized":
        return federation.run_round(state, schedule.cohort(state.round))
    pooled = derive_rng(federation.seed, "pool", state.round).permutation(
        np.concatenate(federation.clients)
    )
    drawn = pooled[: _count_pooled_records(federation, schedule)]
    outcome = replace(federation, clients=(drawn,)).run_round(state, Cohort((0,)))
    return replace(outcome, costs={})
