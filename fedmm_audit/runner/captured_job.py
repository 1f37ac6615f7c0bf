"""The jobs that check and attack an update that a real client saved."""

from dataclasses import replace
from pathlib import Path
from time import process_time

from fedmm_audit.attacks.reconstruction_pipeline import run_reconstruction
from fedmm_audit.config.attack_interface import Attack
from fedmm_audit.config.captured import Pair
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.captured import find_client_index
from fedmm_audit.data.records import Dataset
from fedmm_audit.federation.local import count_steps
from fedmm_audit.protocols import Observation, ProgressCallback, Upload
from fedmm_audit.runner.assemble import assemble
from fedmm_audit.runner.attack_job import (
    build_knowledge,
    describe_victim,
    sample_auxiliary_records,
    score_output,
)
from fedmm_audit.runner.captured_check import UpdateCheck, simulate_update
from fedmm_audit.runner.captured_update import read_captured_update
from fedmm_audit.runner.device_check import check_gradients
from fedmm_audit.runner.plan import write_result
from fedmm_audit.runner.uploads import View
from fedmm_audit.runner.victims import Victim, find_band
from fedmm_audit.scoring.examples import describe_unscored


def check_update(
    output_directory: Path,
    report_progress: ProgressCallback,
    setup: ExperimentConfig,
    data: Dataset,
    pair: Pair,
) -> None:
    """A wrong description of the training would make attacks fail, and the update look safe."""
    check_gradients(lambda: read_captured_update(setup, data, pair).model, data)
    captured = read_captured_update(setup, data, pair)
    if (client := find_client_index(data, pair.client)) is not None:
        UpdateCheck(setup, data, pair, client, captured).require_match()


def attack_update(
    output_directory: Path,
    report_progress: ProgressCallback,
    setup: ExperimentConfig,
    data: Dataset,
    seed: int,
    pair: Pair,
    settings: Attack,
    priors_directory: Path,
) -> None:
    assert setup.captured
    start_time, client = process_time(), find_client_index(data, pair.client)
    captured = read_captured_update(setup, data, pair)
    model, before, update = captured.model, captured.before, captured.update
    size = int(setup.captured.records or 1) if client is None else len(data.clients[client])
    with assemble(setup, data, seed, model) as (federation, _):
        attacker_model = read_captured_update(setup, data, pair).model
        attacker_knowledge = build_knowledge(
            federation, attacker_model, sample_auxiliary_records(data), priors_directory
        )
        if setup.captured.simulated and client is not None:
            update = simulate_update(federation, before, client, pair.round, seed)
    undefended = None
    if setup.defense and client is not None:
        with assemble(setup.without_defense(), data, seed, model) as (federation, _):
            undefended = simulate_update(federation, before, client, pair.round, seed).numpy()
    if not setup.captured.simulated:
        step_count = attacker_knowledge.fixed_steps or count_steps(size, setup.train)
        rounding_error = captured.compute_rounding_bounds(step_count, setup.captured.training_dtype)
        attacker_knowledge = replace(attacker_knowledge, rounding_error=rounding_error)
    upload = Upload(update, (client or 0,), (size,), (1.0,))
    victim = Victim(client or 0, find_band(size))
    view = View(victim, upload, setup.captured.simulated, data, undefended)
    output = run_reconstruction(
        settings,
        Observation(pair.round, before, (upload,)),
        attacker_knowledge,
        seed,
        report_progress,
    )

    if client is None:
        (reconstruction,) = output[0]
        labels = describe_victim(view, seed) | {"rank": pair.after.name}
        examples = [
            describe_unscored(m, reconstruction[m.name].values) for m in data.schema.modalities
        ]
        result: dict = {"samples": [], "examples": [labels | example for example in examples]}
    else:
        # The real client's dropout masks are unknown, so the counterpart is only approximate.
        result = score_output(settings, output, [view], data, seed, tests_model_fit=False)
    write_result(output_directory, result | {"seconds": process_time() - start_time})
