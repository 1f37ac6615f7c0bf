"""Runs any reconstruction attack, and appends the limitations that do not depend on its method."""

from dataclasses import replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.attacks.exchange import GeneratedTerm
from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.observation_model import ObservationModel
from fedmm_audit.attacks.unknown.stack import with_learned_defenses
from fedmm_audit.config.attack_interface import Attack
from fedmm_audit.config.plugins import is_plugin
from fedmm_audit.data.records import LABELS, Modality, Schema
from fedmm_audit.errors import RunError
from fedmm_audit.limitations import Cause, Limitation, Limitations, limit_if
from fedmm_audit.protocols import (
    ModalityReconstruction,
    Observation,
    ProgressCallback,
    Reconstruction,
    Upload,
)
from fedmm_audit.streams import derive_rng
from fedmm_audit.target.audit_target import AuditTarget
from fedmm_audit.tasks.classification import round_to_counts


def uses_defense_oracle(attack: Attack, knowledge: AttackerKnowledge) -> bool:
    return attack.requirements.defense_oracle and knowledge.train.sharing == "full"


def run_reconstruction(
    attack: Attack,
    observation: Observation,
    knowledge: AttackerKnowledge,
    seed: int,
    report_progress: ProgressCallback,
) -> tuple[list[Reconstruction], ObservationModel]:
    """Return a reconstruction for each upload, and what the attack learned of the defenses."""
    if not (uploads := observation.uploads):
        return [], ObservationModel(observation, knowledge)
    # The replay left the global generator where it would repeat the victims' draws.
    torch.manual_seed(derive_rng(seed, "attack modules", observation.round).integers(2**63))
    if uses_defense_oracle(attack, knowledge):
        knowledge = with_learned_defenses(knowledge, observation)
    rng = derive_rng(seed, "attack", observation.round)
    outputs = list(
        attack.run_attack(observation, replace(knowledge, report_progress=report_progress), rng)
    )
    if len(outputs) != len(uploads) or not all(isinstance(output, dict) for output in outputs):
        raise RunError(f"{attack.name}: reconstruct must return a dict for each upload.")
    is_defended = bool(knowledge.defenses) or any(len(u.clients) > 1 for u in uploads)
    limitations = _list_limitations(attack, observation, knowledge)
    reconstructions = []
    for output, upload in zip(outputs, uploads, strict=True):
        guesses = _complete_output(attack, output, knowledge.model.schema, is_defended)
        guesses = {name: guess.with_limitations(limitations) for name, guess in guesses.items()}
        if (counts := _read_label_counts(upload)) is not None:
            guesses[LABELS] = ModalityReconstruction(counts)
        unread = _check_buffers(attack, knowledge)
        reconstructions.append({k: guess.with_limitations(unread) for k, guess in guesses.items()})
    return reconstructions, ObservationModel(observation, knowledge)


def _list_limitations(
    attack: Attack, observation: Observation, knowledge: AttackerKnowledge
) -> Limitations:
    shares_head = knowledge.train.sharing == "head"
    drifts = GeneratedTerm.is_active(observation, knowledge) and (
        shares_head or not (attack.skips_output_layer and _is_read_before_output(knowledge.model))
    )
    limitations = limit_if(shares_head, Cause.LOCAL_PARAMETERS)
    limitations += limit_if(drifts, Cause.UNKNOWN_DRIFT, "fedgen")
    return limitations + limit_if(knowledge.train.uses_adam, Cause.ADAPTIVE_OPTIMIZER)


def _is_read_before_output(model: AuditTarget) -> bool:
    """Whether every modality has a solver that does not read the last layer."""
    return all(
        spec.table
        or (
            spec.projection
            and spec.projection.weight not in model.last_layer
            and not spec.unmatched
        )
        for spec in model.encoders.values()
    )


def _check_buffers(attack: Attack, knowledge: AttackerKnowledge) -> Limitations:
    """No built-in attack reads them. Client-level DP clips and noises them with the update."""
    function = knowledge.model.function
    is_covered = any(defense.name == "dp_fedavg" for defense in knowledge.defenses)
    reads_all = is_plugin(attack.name) and attack.models_defense
    is_unread = function.uploads_buffers and not (is_covered or reads_all)
    names = function.written_tensors[:1] if is_unread else []
    return tuple(Limitation(Cause.UNREAD_BUFFERS, name) for name in names)


def _complete_output(
    attack: Attack, output: dict[str, Any], schema: Schema, is_defended: bool
) -> Reconstruction:
    """Validate a plug-in's arrays. An omitted modality is an empty guess that proves nothing."""
    modalities = {modality.name: modality for modality in schema.modalities}
    empty = {name: _make_empty_values(modality) for name, modality in modalities.items()}
    empty[LABELS] = np.zeros(len(schema.classes), np.int64)
    if unknown := output.keys() - empty.keys():
        raise RunError(f"{attack.name}: the data have no modality {unknown.pop()!r}.")
    omitted = (Limitation(Cause.NO_GUESS),)
    guesses = {name: ModalityReconstruction(values, omitted) for name, values in empty.items()}
    for name, guess in output.items():
        if isinstance(guess, ModalityReconstruction):
            guesses[name] = guess
            continue
        values = np.asarray(guess.detach() if isinstance(guess, Tensor) else guess)
        shape = empty[name].shape
        if name in modalities and modalities[name].form == "tokens":
            values = np.unique(values[values > 0]).astype(np.int64)
        elif values.shape[name != LABELS :] != shape[name != LABELS :] or not len(values):
            expected = shape if name == LABELS else ("records", *shape[1:])
            raise RunError(f"{attack.name}: {name} must have shape {expected}, not {values.shape}.")
        guesses[name] = ModalityReconstruction(
            np.nan_to_num(values, posinf=0, neginf=0),
            attack.check_defense_model(is_defended),
            0.0 if np.isfinite(values).all() else np.inf,
        )
    return guesses


def _make_empty_values(modality: Modality) -> np.ndarray:
    return (
        np.zeros(0, np.int64)
        if modality.form == "tokens"
        else np.zeros((1, *modality.shape), np.float32)
    )


def _read_label_counts(upload: Upload) -> np.ndarray | None:
    """The records in each class, unless the client sent no counts or noise drowns them."""
    if not upload.label_counts:
        return None
    counts, deviation = upload.label_counts.in_records(records := sum(upload.sizes))
    if deviation * len(counts) > records:
        return None
    return round_to_counts(counts.clip(min=1e-9), records)
