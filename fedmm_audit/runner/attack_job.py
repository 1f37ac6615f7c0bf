"""Reconstruction jobs: replay a round, pass its uploads to an attack, and score the output."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from dataclasses import replace
from pathlib import Path

import torch
from safetensors.torch import load_file, save_file
from torch import Tensor

from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.observation_model import ObservationModel
from fedmm_audit.attacks.reconstruction_pipeline import run_reconstruction, uses_defense_oracle
from fedmm_audit.attacks.unknown.stack import list_unseeded_defenses
from fedmm_audit.config.attack_interface import Attack
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.records import Dataset, Records
from fedmm_audit.federation.round import Federation
from fedmm_audit.federation.state import State
from fedmm_audit.protocols import Observation, ProgressCallback, Reconstruction
from fedmm_audit.runner.assemble import assemble, build_initial_model
from fedmm_audit.runner.plan import make_job, state_file
from fedmm_audit.runner.uploads import View, iter_views
from fedmm_audit.runner.victims import Victim
from fedmm_audit.scoring.attack_coverage import check_reconstructions
from fedmm_audit.scoring.samples import score_reconstruction
from fedmm_audit.scoring.scorer import Scorer
from fedmm_audit.streams import derive_rng
from fedmm_audit.target.audit_target import AuditTarget

_PRIORS_FILE = "studied.safetensors"
_MAX_AUX_RECORDS = 2048
_AUX_BYTES = 2**27


def sample_auxiliary_records(data: Dataset) -> Records:
    """In a random order, so that any prefix is a fair sample."""
    records, rows = data.open(), derive_rng(0, "aux order").permutation(data.aux)
    max_record_count = _AUX_BYTES // sum(values[0].nbytes for values in records.values.values())
    # However rare a modality is, one record with it stays.
    kept = [int((lengths[rows] > 0).argmax()) for lengths in records.lengths.values()]
    return records.take(
        rows[sorted({*kept, *range(min(len(rows), max_record_count, _MAX_AUX_RECORDS))})]
    )


def fit_priors(
    output_directory: Path, report_progress: ProgressCallback, attack: Attack, data: Dataset
) -> None:
    torch.manual_seed(0)
    priors = attack.fit_priors(data.schema, sample_auxiliary_records(data), report_progress)
    save_file(priors, output_directory / _PRIORS_FILE)


def build_knowledge(
    federation: Federation, model: AuditTarget, aux: Records, priors_directory: Path
) -> AttackerKnowledge:
    """Call before any victim trains, with a `model` that no victim uses. A plug-in may retain its
    inputs, so attackers and victims must share no object.
    """
    pipeline = federation.pipeline
    return AttackerKnowledge(
        model,
        federation.settings,
        deepcopy(pipeline.defenses),
        aux,
        pipeline.fixed_steps,
        load_file(priors_directory / _PRIORS_FILE),
    )


def attack_round(
    report_progress: ProgressCallback,
    setup: ExperimentConfig,
    data: Dataset,
    seed: int,
    attack: Attack,
    round_number: int,
    victims: list[Victim],
    training_directory: Path,
    priors_directory: Path,
    saved_updates: Mapping[int, Tensor] | None = None,
) -> dict:
    """`saved_updates` replace the replayed ones, which a defense need not reproduce."""
    # Training that diverged leaves no state, and so no samples.
    if not (state_path := training_directory / state_file(round_number)).exists():
        return {"samples": [], "examples": []}
    aux, silences = sample_auxiliary_records(data), attack.requirements.silences_cohort
    forged, copy = (attack.forge_model(data.schema, setup.model, aux) for _ in range(2))
    with assemble(setup, data, seed, forged) as (federation, schedule):
        knowledge = build_knowledge(
            federation, copy or build_initial_model(setup, data, seed), aux, priors_directory
        )
        state = attack.forge_state(State.load(state_path, round_number), federation.model)
        views = list(iter_views(victims, federation, schedule, state, data, silences))
    binds_model = silences and any(getattr(part, "bind_model", False) for part in setup.defense)
    refusal_count = sum(not view.upload for view in views) if binds_model else 0
    if saved_updates and not attack.requirements.malicious_server:
        views = [
            replace(view, upload=replace(view.upload, update=saved_updates[view.victim.client]))
            for view in views
            if view.upload and not view.probe
        ]
    views = [replace(view, probe=view.probe or forged is not None) for view in views if view.upload]
    uploads = tuple(view.upload for view in views if view.upload)
    observation = Observation(
        round_number, state.weights, uploads, federation.algorithm.build_broadcast(state)
    )
    # DP-SGD samples other batches than its counterpart, and silenced clients spoil the last bias.
    is_exact = not (federation.pipeline.fixed_steps or silences)
    output = run_reconstruction(attack, observation, knowledge, seed, report_progress)
    return score_output(attack, output, views, data, seed, is_exact) | {"refused": refusal_count}


run_attack = make_job(attack_round)


def score_output(
    attack: Attack,
    output: tuple[list[Reconstruction], ObservationModel],
    views: Sequence[View],
    data: Dataset,
    seed: int,
    tests_model_fit: bool,
) -> dict:
    """Pass the attack's `output` and the ground truth of `views` to the scoring."""
    reconstructions, observation_model = output
    knowledge, uploads = observation_model.knowledge, observation_model.observation.uploads
    undefended = [view.undefended for view in views if view.undefended is not None]
    if views and uses_defense_oracle(attack, knowledge) and len(undefended) == len(views):
        bounds = map(observation_model.compute_update_bounds, uploads)
        updates = zip(uploads, bounds, undefended, strict=True)
        reconstructions = check_reconstructions(
            knowledge.model.layout, reconstructions, updates, tests_model_fit
        )
    unmatched = {name: encoder.unmatched for name, encoder in knowledge.model.encoders.items()}
    scorer, samples, examples = Scorer(data, knowledge.aux), [], []
    for view, upload, reconstruction in zip(views, uploads, reconstructions, strict=True):
        victim_samples, victim_examples = score_reconstruction(
            scorer.of(view.data), view.victim.client, upload.clients, reconstruction, unmatched
        )
        samples += [describe_victim(view, seed) | row for row in victim_samples]
        examples += [describe_victim(view, seed) | example for example in victim_examples]
    unseeded = list_unseeded_defenses(knowledge)
    return {"samples": samples, "examples": examples, "unseeded_defenses": unseeded}


def describe_victim(view: View, seed: int) -> dict:
    victim = view.victim
    return {"seed": seed, "victim": victim.client, "victims": victim.band, "probe": view.probe}
