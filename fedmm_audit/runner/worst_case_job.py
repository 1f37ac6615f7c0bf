"""The jobs that find a training's least protected uploads, and attack them as a slice."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
from safetensors.torch import load_file, save_file
from torch import Tensor

from fedmm_audit.config.attack_interface import Attack
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.config.victims import VictimSettings
from fedmm_audit.data.records import Dataset
from fedmm_audit.protocols import ProgressCallback, scale_progress
from fedmm_audit.runner.assemble import assemble
from fedmm_audit.runner.attack_job import attack_round
from fedmm_audit.runner.plan import CENSUS, RESULT, make_job, state_file, write_result
from fedmm_audit.runner.train_job import build_screen
from fedmm_audit.runner.victims import Victim, find_band, limit_victims
from fedmm_audit.scoring.exposure import Census, compute_reference, compute_severity

_SEVERITY_SHARES = (0.99, 0.5)
"""A band's victims are its earliest uploads to reach these shares of its worst severity, since
attacks do best in early rounds."""


def find_uploads(
    output_directory: Path,
    report_progress: ProgressCallback,
    setup: ExperimentConfig,
    data: Dataset,
    seed: int,
    victims: VictimSettings,
    training_directory: Path,
) -> None:
    """No run stores its uploads, so where some stand out it is replayed up to them."""
    census, under_sum = Census.load(training_directory / CENSUS), setup.observer == "aggregate"
    under_sum |= setup.defense[-1].name == "secagg"
    result: dict = {"uploads": len(census.rounds), "outliers": 0, "victims": [], "missed": False}
    if len(census.rounds):
        client_bands = np.array([find_band(len(rows), victims) for rows in data.clients])
        bands = client_bands[census.clients]
        reference = compute_reference(census, _group_attacked(census, bands, setup, victims))
        severity = compute_severity(census, reference, under_sum)
        thresholds = {
            band: _choose_thresholds(severity[bands == band])
            for band in map(str, np.unique(bands[severity >= 1]))
        }
        result["outliers"] = int((severity >= 1).sum())
        if thresholds:
            result["victims"] = _replay_training(
                output_directory,
                report_progress,
                setup,
                data,
                seed,
                client_bands,
                reference,
                thresholds,
            )
            result["missed"] = bool(thresholds.keys() - {band for *_, band in result["victims"]})
    write_result(output_directory, result)


def _choose_thresholds(severity: np.ndarray) -> list[float]:
    """In descending order, and no more than there are uploads to reach them."""
    thresholds = [max(1, share * severity.max()) for share in _SEVERITY_SHARES]
    return thresholds[: (severity >= thresholds[-1]).sum()]


def _group_attacked(
    census: Census, bands: np.ndarray, setup: ExperimentConfig, victims: VictimSettings
) -> list[np.ndarray]:
    """A mask for each attacked round and band, or each round if victims were all probes."""
    rounds = [
        census.rounds == round_number for round_number in victims.round_numbers(setup.train.rounds)
    ]
    attacked_bands = [band for band, count in victims.bands.items() if count]
    groups = [in_round & (bands == band) for in_round in rounds for band in attacked_bands]
    return groups if np.any(groups) else rounds


def _replay_training(
    output_directory: Path,
    report_progress: ProgressCallback,
    setup: ExperimentConfig,
    data: Dataset,
    seed: int,
    client_bands: np.ndarray,
    reference: dict[str, np.ndarray],
    thresholds: dict[str, list[float]],
) -> list[tuple[int, int, str]]:
    """Saves the uploads that reach their band's thresholds, with their rounds' states.

    They are screened again, since an unseeded defense does not repeat its first output.
    """
    selected: list[tuple[int, int, str]] = []
    pending = {band: list(values) for band, values in thresholds.items()}
    with assemble(setup, data, seed) as (federation, schedule):
        screen = build_screen(federation, data)
        federation, state = replace(federation, monitor=screen), federation.initial_state()
        while any(pending.values()) and state.round <= setup.train.rounds:
            outcome = federation.run_round(state, schedule.cohort(state.round))
            census, updates = screen.pop_census(), dict[str, Tensor]()
            severity = compute_severity(census, reference, federation.hides_updates)
            for client, value in zip(census.clients.tolist(), severity, strict=True):
                band = str(client_bands[client])
                reached = [threshold for threshold in pending.get(band, ()) if value >= threshold]
                # Victims that shared an aggregate would not be independent.
                if reached and not (updates and federation.hides_updates):
                    uploads = outcome.observation.uploads
                    upload = next(upload for upload in uploads if client in upload.clients)
                    updates[str(client)] = upload.update.clone()
                    pending[band].remove(reached[0])
                    selected.append((state.round, client, band))
            if updates:
                state.save(output_directory / state_file(state.round))
                save_file(updates, output_directory / _name_updates_file(state.round))
            report_progress(state.round / setup.train.rounds)
            if not (state := outcome.state).weights.isfinite().all():
                break
    return selected


def _name_updates_file(round_number: int) -> str:
    return f"updates-{round_number}.safetensors"


@make_job
def run_attack(
    report_progress: ProgressCallback,
    setup: ExperimentConfig,
    data: Dataset,
    seed: int,
    attack: Attack,
    bands: dict[str, int] | None,
    screening_directory: Path,
    priors_directory: Path,
) -> dict:
    """The control is each victim's undefended update, from the same state."""
    selected = json.loads((screening_directory / RESULT).read_text())["victims"]
    result: dict = {"samples": [], "examples": [], "control_samples": []}
    rounds = sorted({round_number for round_number, *_ in selected})
    for index, round_number in enumerate(rounds):
        victims = [Victim(client, band) for n, client, band in selected if n == round_number]
        if not (victims := limit_victims(victims, bands)):
            continue
        saved = load_file(screening_directory / _name_updates_file(round_number))
        updates = {int(client): update for client, update in saved.items()}
        progress = scale_progress(report_progress, index / len(rounds), 1 / len(rounds))
        arguments = data, seed, attack, round_number, victims, screening_directory, priors_directory
        defended = attack_round(progress, setup, *arguments, updates)
        control = attack_round(lambda _: None, setup.without_defense(), *arguments)
        labels = {"round": round_number, "worst_case": True}
        result["samples"] += [row | labels for row in defended["samples"]]
        result["examples"] += [row | labels for row in defended["examples"]]
        result["unseeded_defenses"] = defended.get("unseeded_defenses", [])
        result["control_samples"] += [row | labels for row in control["samples"]]
    return result
