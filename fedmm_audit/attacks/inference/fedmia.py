"""Membership from updates (Zhu et al., 2025): does a record's gradient point along its client's
upload, more than along the uploads of others, round after round?

Two steps go beyond the paper. Whitening weighs up entries that few uploads move, such as the rows
of rare words. Unmixing regresses an upload on all the records that may be behind it, so that an
outsider gets no credit for resembling a member. Under pruning, it uses only the entries that the
upload kept.
"""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from functools import partial

import numpy as np
import torch
from torch import Tensor

from fedmm_audit import devices
from fedmm_audit.config.attacks import FedMiaAttack
from fedmm_audit.data.records import Records
from fedmm_audit.data.transcripts import is_transcribed
from fedmm_audit.products import multiply_matrices
from fedmm_audit.protocols import Observation, Upload
from fedmm_audit.target.audit_target import AuditTarget

_COMPARED_UPLOADS = 24
"""Where a round has fewer, as under a sum, those of earlier rounds fill up."""
_FEWEST_OTHERS = 4
_GRADIENT_VALUES = 12_000_000
_MEMORY = 0.1
_LEAST_POWER = 1e-3
"""No entry counts as quieter than this share of the mean."""
_OUTLIER = 3.0
_SKETCH = 16_384
_MOST_UNMIXED = 2048
_LEAST_RIDGE = 0.02


def compute_fedmia_scores(
    observations: Iterable[Observation],
    model: AuditTarget,
    records: Records,
    holdings: Sequence[np.ndarray],
    settings: FedMiaAttack,
    labeller: Callable[[Observation], Records] | None = None,
    shared: Tensor | None = None,
    pruned: bool = False,
) -> np.ndarray:
    """A score for each record; higher means member. `holdings` has the rows that each client
    may or may not train on. In speech recognition, `labeller` has a round's transcripts.
    `shared` marks the uploaded weights, where not all do."""
    totals, round_counts = np.zeros(len(records)), np.zeros(len(records))
    earlier: deque[Upload] = deque(maxlen=_COMPARED_UPLOADS)
    power, rounds = torch.zeros(model.layout.size), 0
    entries = len(power) if shared is None else int(shared.sum())
    for observation in (observation for observation in observations if observation.uploads):
        current, rounds = observation.uploads, rounds + 1
        uploads = [*current, *list(earlier)[: max(0, _COMPARED_UPLOADS - len(current))]]
        earlier.extendleft(current)
        directions = _normalize_rows(torch.stack([upload.update for upload in uploads]).neg_())
        power.lerp_(directions[: len(current)].square().mean(0), max(_MEMORY, 1 / rounds))
        scale = torch.ones_like(power)
        if settings.whiten:
            scale = (power + _LEAST_POWER * power.mean() + 1e-30).rsqrt()
        if shared is not None:
            scale *= shared
        directions = _normalize_rows(directions.mul_(scale))

        senders = [
            (upload_index, client)
            for upload_index, selection in enumerate(current)
            for client in selection.clients
        ]
        rows = np.concatenate([holdings[client] for _, client in senders])
        upload_indices, client_indices = np.repeat(
            senders, [len(holdings[c]) for _, c in senders], axis=0
        ).T
        if labeller:
            records = labeller(observation)
            if not (trained := is_transcribed(records.labels)[rows]).any():
                continue
            rows = rows[trained]
            upload_indices = upload_indices[trained]
            client_indices = client_indices[trained]
        compare = partial(_compute_cosines_and_sketches, model, observation.weights, records)
        kept = [entries] * len(current)
        if pruned and settings.unmix:
            cosines = np.empty((len(rows), len(uploads)))
            sketches = np.empty((len(rows), _SKETCH), np.float32)
            for upload_index in np.unique(upload_indices):
                selection, mask = upload_indices == upload_index, current[upload_index].update != 0
                cosines[selection], sketches[selection] = compare(
                    rows[selection], scale * mask, directions
                )
                kept[upload_index] = max(1, int(mask.sum()))
        else:
            cosines, sketches = compare(rows, scale, directions)
        for upload_index in np.unique(upload_indices) if settings.unmix else ():
            behind = np.flatnonzero(upload_indices == upload_index)
            for part in np.split(behind, range(_MOST_UNMIXED, len(behind), _MOST_UNMIXED)):
                cosines[part] = _regress_cosines(
                    cosines[part], sketches[part], upload_index, kept[upload_index]
                )
        others = np.array([~np.isin(client_indices, upload.clients) for upload in uploads]).T
        totals[rows] += _compute_z_scores(cosines, upload_indices, others)
        round_counts[rows] += 1
    # A client that never uploads has trained on nothing, as the server can see.
    scores = totals / np.maximum(round_counts, 1)
    return np.where(round_counts > 0, scores, scores.min() - 1)


def _normalize_rows(rows: Tensor) -> Tensor:
    return rows.div_(torch.linalg.vector_norm(rows, dim=1, keepdim=True).clamp(min=1e-30))


def _compute_cosines_and_sketches(
    model: AuditTarget,
    weights: Tensor,
    records: Records,
    rows: np.ndarray,
    scale: Tensor,
    directions: Tensor,
) -> tuple[np.ndarray, np.ndarray]:
    """The cosine of each record's scaled gradient with each direction, and a count sketch of that
    gradient, which keeps the angles between records."""
    order = np.argsort(sum(lengths[rows] for lengths in records.lengths.values()), stable=True)
    cosines = np.empty((len(rows), len(directions)))
    sketches = np.empty((len(rows), _SKETCH), np.float32)
    signs = 2 * torch.randint(2, scale.shape, generator=torch.Generator().manual_seed(0)) - 1.0
    # The sketch's signs go into both sides, so that each gradient is multiplied once.
    weights, factors, directions = (
        tensor.to(devices.current()) for tensor in (weights, scale * signs, directions * signs)
    )
    size, whole = max(1, _GRADIENT_VALUES // len(weights)), len(weights) // _SKETCH
    for batch_indices in np.split(order, range(size, len(rows), size)):
        gradients = model.compute_record_gradients(weights, records, rows[batch_indices]).mul_(
            factors
        )
        norms = torch.linalg.vector_norm(gradients, dim=1, keepdim=True).clamp(min=1e-30)
        cosines[batch_indices] = (multiply_matrices(gradients, directions.T) / norms).cpu().numpy()
        most, rest = gradients.tensor_split([whole * _SKETCH], dim=1)
        folded = most.unflatten(1, (whole, _SKETCH)).sum(1)
        folded[:, : rest.shape[1]] += rest
        sketches[batch_indices] = folded.div_(norms).cpu().numpy()
    return cosines, sketches


def _regress_cosines(
    cosines: np.ndarray, sketches: np.ndarray, upload_index: int, entries: int
) -> np.ndarray:
    """Ridge coefficients in the place of cosines. Noise raises the ridge, which leaves cosines."""
    strengths, mixtures = np.linalg.eigh((sketches @ sketches.T).astype(np.float64))
    strengths, rotated = strengths.clip(min=0), mixtures.T @ cosines
    by_chance = len(cosines) / entries
    explained = (rotated[:, upload_index] ** 2 / (strengths + _LEAST_RIDGE)).sum() - by_chance
    ridge = _LEAST_RIDGE + by_chance / max(explained, 0.01 * by_chance)
    return mixtures @ (rotated * ((1 + ridge) / (strengths + ridge))[:, None])


def _compute_z_scores(
    cosines: np.ndarray, upload_indices: np.ndarray, others: np.ndarray
) -> np.ndarray:
    """How far each record's own upload lies above those that cannot hold it."""
    sender_cosines = cosines[np.arange(len(cosines)), upload_indices]
    result = (sender_cosines - sender_cosines.mean()) / (sender_cosines.std() + 1e-12)
    if (enough := others.sum(1) >= _FEWEST_OTHERS).any():
        values, others = cosines[enough], others[enough]
        mean, spread = (f(values, 1, where=others, keepdims=True) for f in (np.mean, np.std))
        others &= values <= mean + _OUTLIER * spread
        mean, spread = (f(values, 1, where=others) for f in (np.mean, np.std))
        result[enough] = (sender_cosines[enough] - mean) / (spread + 1e-12)
    # One extreme round should count for much, but not for everything.
    return np.arcsinh(result)
