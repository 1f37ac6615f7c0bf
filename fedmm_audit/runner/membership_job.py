"""The membership job: show an attack the released model or the replayed rounds, and score it."""

from collections.abc import Iterator
from contextlib import ExitStack
from copy import deepcopy
from dataclasses import replace
from functools import partial
from pathlib import Path

import numpy as np
from safetensors.torch import load_file

from fedmm_audit.attacks.inference.inputs import (
    MembershipKnowledge,
    MembershipObservation,
    MembershipScores,
)
from fedmm_audit.config.attack_interface import Attack
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.membership_splits import (
    Candidates,
    build_candidates,
    draw_membership_mask,
    draw_shadow_membership_mask,
    select_members,
)
from fedmm_audit.data.records import Dataset
from fedmm_audit.errors import RunError
from fedmm_audit.federation.round import Federation
from fedmm_audit.federation.schedule import Schedule
from fedmm_audit.limitations import Cause, Limitations, limit_if
from fedmm_audit.protocols import Observation, ProgressCallback
from fedmm_audit.runner.assemble import assemble, build_initial_model
from fedmm_audit.runner.local_models import compute_local_confidences
from fedmm_audit.runner.plan import CONFIDENCES, RELEASED, make_job
from fedmm_audit.runner.speech import get_record_modalities
from fedmm_audit.scoring.samples import score_membership
from fedmm_audit.streams import derive_rng


@make_job
def run_attack(
    report_progress: ProgressCallback,
    setup: ExperimentConfig,
    data: Dataset,
    seed: int,
    attack: Attack,
    *trainings: Path,
) -> dict:
    """`data` still holds every candidate. `trainings` has the victim's, then the shadows'."""
    assert setup.membership
    candidates = build_candidates(data, setup.membership)
    mask = draw_membership_mask(candidates, seed)
    scores = compute_scores(report_progress, setup, data, seed, attack, candidates, mask, trainings)
    if scores is None:
        return {"samples": []}
    samples = score_membership(*scores, candidates, mask, setup.membership == "subject")
    first_rows = candidates.select_first_by_candidate(candidates.rows)
    pairs = zip(get_record_modalities(setup, data, first_rows), samples, strict=True)
    return {"samples": [{"seed": seed, "modality": modality} | row for modality, row in pairs]}


def compute_scores(
    report_progress: ProgressCallback,
    setup: ExperimentConfig,
    data: Dataset,
    seed: int,
    attack: Attack,
    candidates: Candidates,
    membership_mask: np.ndarray,
    trainings: tuple[Path, ...],
) -> MembershipScores | None:
    """None if some training diverged before it released a model. `membership_mask` selects the
    records of the replay, and never reaches the attack."""
    assert setup.membership
    shadows, records = trainings[1:], data.open()
    if len(shadows) < (expected := attack.shadow_model_count):
        raise RunError(f"It needs {expected} shadow models, and got {len(shadows)}.")

    def load_confidences(directory: Path, shadow_index: int | None) -> np.ndarray | None:
        if setup.train.sharing == "head":
            return compute_local_confidences(
                setup, data, candidates, membership_mask, directory, shadow_index
            )
        return np.load(file) if (file := directory / CONFIDENCES).exists() else None

    shadow_confidences = []
    shadow_masks = np.zeros((len(shadows), len(records)), bool)
    for index, directory in enumerate(shadows):
        if (confidences := load_confidences(directory, index)) is None:
            return None
        shadow_confidences.append(confidences)
        shadow_mask = draw_shadow_membership_mask(candidates, index)
        shadow_masks[index, candidates.rows] = shadow_mask[candidates.candidate_indices]
    knowledge = MembershipKnowledge(
        partial(build_initial_model, setup, data, seed),
        setup.train,
        setup.membership,
        records,
        candidates.rows.copy(),
        data.clients,
        data.aux,
        np.array(shadow_confidences).reshape(shadow_masks.shape),
        shadow_masks,
    )
    is_defended = bool(setup.defense)
    limitations: Limitations = ()
    with ExitStack() as cleanup:
        if attack.requirements.reads_uploads:
            # No run stores its uploads, so it is replayed.
            members, original_indices = select_members(data, candidates, membership_mask)
            federation, schedule = cleanup.enter_context(assemble(setup, members, seed))
            pipeline = federation.pipeline
            knowledge = replace(
                knowledge, defenses=deepcopy(pipeline.defenses), fixed_steps=pipeline.fixed_steps
            )
            rounds = _replay_rounds(federation, schedule, original_indices, report_progress)
            observation = MembershipObservation(rounds=rounds)
            is_defended |= federation.hides_updates
            limitations += limit_if(setup.train.sharing == "head", Cause.LOCAL_PARAMETERS)
            limitations += limit_if(setup.train.uses_adam, Cause.ADAPTIVE_OPTIMIZER)
            drifts = setup.train.optimizer == "fedgen" and not attack.models_defense
            limitations += limit_if(drifts, Cause.UNKNOWN_DRIFT, "fedgen")
        elif (confidences := load_confidences(trainings[0], None)) is None:
            return None
        else:
            weights = load_file(trainings[0] / RELEASED)["weights"]
            observation = MembershipObservation(weights, confidences)
        output = attack.run_attack(observation, knowledge, derive_rng(seed, "membership attack"))
    scores = output if isinstance(output, MembershipScores) else MembershipScores(output)
    values = attack.check_shape("the scores", scores.values, candidates.rows.shape)
    limitations += scores.limitations + attack.check_defense_model(is_defended)
    return MembershipScores(values, limitations)


def _replay_rounds(
    federation: Federation,
    schedule: Schedule,
    original_indices: np.ndarray,
    report_progress: ProgressCallback,
) -> Iterator[Observation]:
    state, rounds = federation.initial_state(), federation.settings.rounds
    for round_number in range(1, rounds + 1):
        outcome = federation.run_round(state, schedule.cohort(round_number))
        state, observation = outcome.state, outcome.observation
        if not state.weights.isfinite().all():
            return
        reindexed = (
            replace(u, clients=tuple(original_indices[list(u.clients)].tolist()))
            for u in observation.uploads
        )
        yield replace(observation, uploads=tuple(reindexed))
        report_progress(round_number / rounds)
