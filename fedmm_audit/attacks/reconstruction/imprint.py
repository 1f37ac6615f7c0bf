"""Reading records off an imprinted model's gradient, one from each row that a record reached."""

import numpy as np
from scipy.special import chdtri

from fedmm_audit.adversaries.imprint import ImprintModule, build_imprint_target
from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.evidence import TINY, affine_bounds
from fedmm_audit.attacks.reconstruction.observation_model import ObservationModel
from fedmm_audit.config.attacks import ImprintAttack
from fedmm_audit.config.training import ModelSettings
from fedmm_audit.data.records import LABELS, Records, Schema
from fedmm_audit.federation.state import State
from fedmm_audit.limitations import Cause, limit_if
from fedmm_audit.protocols import ModalityReconstruction, Observation, Reconstruction, Upload
from fedmm_audit.target.audit_target import AuditTarget
from fedmm_audit.target.factory import build_target
from fedmm_audit.tasks.classification import Classification
from fedmm_audit.tasks.regression import Regression
from fedmm_audit.tracing.specs import AffineSpec

# The chance that noise alone makes some empty row look filled.
_FALSE_ROW_CHANCE = 0.2


def forge_model(
    attack: ImprintAttack, schema: Schema, settings: ModelSettings, aux: Records
) -> AuditTarget:
    return build_imprint_target(build_target(schema, settings), aux, attack.bins)


def forge_state(attack: ImprintAttack, saved: State, model: AuditTarget) -> State:
    return State(model.initial_weights, saved.ledger, saved.round)


def extract_records(
    attack: ImprintAttack,
    observation: Observation,
    knowledge: AttackerKnowledge,
    rng: np.random.Generator,
) -> list[Reconstruction]:
    return [_build_reconstruction(attack, u, observation, knowledge) for u in observation.uploads]


def _build_reconstruction(
    attack: ImprintAttack, upload: Upload, observation: Observation, knowledge: AttackerKnowledge
) -> Reconstruction:
    model, records = knowledge.model, sum(upload.sizes)
    module, task = model.module, model.task
    assert isinstance(module, ImprintModule) and isinstance(task, Classification | Regression)
    evidence = ObservationModel(observation, knowledge).compute_gradient_bounds(upload)
    bounds = affine_bounds([evidence], AffineSpec("rows.weight", "rows.bias"))
    rows, noise = bounds.certain[0], bounds.deviation[0].square().mean(1)
    width, energy = rows.shape[1], rows.square().sum(1)
    filled = int((energy > noise * chdtri(width, _FALSE_ROW_CHANCE / len(rows))).sum())
    kept = energy.argsort(descending=True, stable=True)
    kept = kept[: max(1, min(filled, records, attack.max_guesses))]

    # A row is its record times the record's error, and its bias is that error.
    rows, noise, power = bounds.estimate[0, kept], noise[kept], energy[kept] / width
    signal = (1 - noise / (power + TINY)).clamp(min=0)
    errors = rows[:, -1]
    codes = rows[:, :-1] * (signal * errors / (errors.square() + noise + TINY)).unsqueeze(1)
    decoded = module.code.decode(codes)

    label_gradients = evidence.tensors["labels.weight"].estimate[:, kept].T.numpy()
    counts = task.count_labels(np.mean(list(map(task.read_label, label_gradients)), 0), records)
    # Where rows are too few to keep records apart, a failure says nothing of the defense.
    has_room = records <= min(attack.max_guesses, module.bin_count)
    limitations = evidence.limitations + limit_if(not has_room, Cause.TOO_MANY_RECORDS)
    guesses = {LABELS: ModalityReconstruction(counts, limitations)}
    for modality in model.schema.modalities:
        values = decoded[modality.name]
        if modality.form == "tokens":
            texts = tuple(row[row > 0] for row in values)
            guesses[modality.name] = ModalityReconstruction(
                np.unique(values[values > 0]), limitations, texts=texts
            )
        else:
            no_prior = limit_if(modality.columns, Cause.NO_TABULAR_PRIOR)
            guesses[modality.name] = ModalityReconstruction(values, limitations + no_prior)
    return guesses
