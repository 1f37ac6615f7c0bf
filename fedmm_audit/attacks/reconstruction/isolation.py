"""Model inconsistency (Pasquini et al., 2022): silence all but one client, and read the sum.

With weights that are all zero, most models have a gradient only in their last bias. Which tensors
still have one is measured on auxiliary records.
"""

from dataclasses import replace

import numpy as np
import torch

from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.adaptive import reconstruct_uploads
from fedmm_audit.config.attacks import InconsistentModelsAttack
from fedmm_audit.federation.state import State
from fedmm_audit.gradients.batch import gather_batch
from fedmm_audit.limitations import Cause, Limitation
from fedmm_audit.protocols import Observation, Reconstruction, Upload
from fedmm_audit.target.audit_target import AuditTarget
from fedmm_audit.tracing.specs import AffineSpec, Weights

_EXAMPLE_COUNT = 16


def isolate_upload(mean: Upload, victim: int) -> Upload:
    """The victim's update within a cohort's mean, given that the others were silenced."""
    index = mean.clients.index(victim)
    share = mean.shares[index]
    others = tuple(other / share for at, other in enumerate(mean.shares) if at != index)
    return Upload(mean.update / share, (victim,), (mean.sizes[index],), (1.0,), silenced=others)


def forge_state(attack: InconsistentModelsAttack, saved: State, model: AuditTarget) -> State:
    return replace(saved, weights=model.initial_weights) if attack.sends == "initial" else saved


def reconstruct_isolated_uploads(
    attack: InconsistentModelsAttack,
    observation: Observation,
    knowledge: AttackerKnowledge,
    rng: np.random.Generator,
) -> list[Reconstruction]:
    """`adaptive`, on uploads that `isolate_upload` made."""
    model, output = knowledge.model, knowledge.model.output_spec
    rows = np.arange(min(len(knowledge.aux), _EXAMPLE_COUNT))
    batch = gather_batch(model.schema, knowledge.aux, [rows])
    typical = model.layout.split(model.compute_gradients(observation.weights[None], batch)[0])
    # Of single records, since a balanced batch's gradients cancel.
    zeros = torch.zeros_like(observation.weights)
    residual = model.layout.split(model.compute_record_gradients(zeros, knowledge.aux, rows[:2]))
    unsilenced = [name for name, gradient in residual.items() if gradient.any()]
    uploads = observation.uploads
    if output and output.affine.bias in unsilenced:
        uploads = tuple(_repair_bias(upload, model, output.affine, typical) for upload in uploads)
        unsilenced.remove(output.affine.bias)
    results = reconstruct_uploads(attack, replace(observation, uploads=uploads), knowledge, rng)
    limitations = tuple(Limitation(Cause.UNSILENCED_LAYER, name) for name in unsilenced[:1])
    return [
        {
            name: guess.with_limitations(limitations if upload.silenced else ())
            for name, guess in result.items()
        }
        for result, upload in zip(results, uploads, strict=True)
    ]


def _repair_bias(upload: Upload, model: AuditTarget, layer: AffineSpec, typical: Weights) -> Upload:
    """Estimates it from the sums of its weight's rows, as in the `typical` gradient."""
    if not (upload.silenced and layer.bias):
        return upload
    sums = typical[layer.weight].sum(-1)
    ratio = float(sums @ typical[layer.bias] / (sums @ sums).clamp(min=1e-30))
    tensors = model.layout.split(update := upload.update.clone())
    tensors[layer.bias].copy_(ratio * tensors[layer.weight].sum(-1))
    return replace(upload, update=update)
