"""The adaptive attack's last stage: continuous inputs are matched to the whole gradient.

Classes and the other modalities stay as they were recovered. Dropout masks and regression targets
are searched for.
"""

from dataclasses import dataclass, replace
from functools import partial
from math import isfinite, log, prod

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedmm_audit import devices
from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.distances import EvidenceDistance
from fedmm_audit.attacks.reconstruction.evidence import GradientBounds
from fedmm_audit.attacks.reconstruction.gradient_matcher import DummyBatch, GradientMatcher, Unknown
from fedmm_audit.attacks.reconstruction.labels import build_target_unknown
from fedmm_audit.attacks.reconstruction.lbfgs import minimize_with_lbfgs
from fedmm_audit.attacks.reconstruction.priors import pad_records
from fedmm_audit.attacks.reconstruction.spectrum import Spectrum
from fedmm_audit.config.training import TrainSettings
from fedmm_audit.data.records import LABELS, Modality
from fedmm_audit.federation.local import count_steps, sum_step_weights
from fedmm_audit.protocols import ModalityReconstruction, Reconstruction, Upload
from fedmm_audit.streams import standard_normal
from fedmm_audit.tracing.dropout import DropoutSite

_FROM_AFAR = ((1e-2, 0.2), (1e-4, 0.8))
"""Each stage's tolerance, and its share of the steps."""
_FROM_NEARBY = ((1e-4, 1.0),)
_HISTORY = 40
_JITTER = 0.01
_SURE_LOGIT = 8.0
_DOUBT = 50.0
"""The gain in log likelihood at which the result and the start count alike."""


@dataclass(frozen=True)
class Refinement:
    weights: Tensor
    knowledge: AttackerKnowledge
    spectra: dict[str, Spectrum]
    """Of the modalities that are refined."""
    steps: int
    rng: np.random.Generator

    def __call__(
        self,
        reconstructions: list[Reconstruction],
        targets: Tensor,
        uploads: list[Upload],
        evidence: list[GradientBounds],
    ) -> list[Reconstruction]:
        """`found` with the inputs of least loss, which may be those that it had. `targets` holds
        the labels as (uploads, guesses, classes)."""
        dummies, points = self._initialize_dummies(reconstructions, targets, evidence)
        weights = self.weights.to(points.device)
        searched = all(
            isfinite(item[name].loss) for item in reconstructions for name in self.spectra
        )
        if not searched:
            # Equal guesses with equal labels would never part.
            jitter = standard_normal(self.rng, points.numel()).to(points).view_as(points)
            points = points + _JITTER * jitter
        train, distance = self._build_training_and_distance(uploads, evidence, targets.shape[1])
        start = points
        for tolerance, share in _FROM_NEARBY if searched else _FROM_AFAR:
            steps = max(1, round(share * self.steps))
            optimizer = partial(
                minimize_with_lbfgs, steps=steps, stall_limit=steps, cautious=True, history=_HISTORY
            )
            matcher = GradientMatcher(
                self.knowledge.model, weights, train, dummies, distance.build_objective(tolerance)
            )
            points, losses = matcher.search(points[None], optimizer)
        # Where the evidence hardly prefers the result, the prior's habits have shaped it.
        gain = (
            (matcher.compute_matching_loss(start) - matcher.compute_matching_loss(points))
            .clamp(min=0)
            .unsqueeze(1)
        )
        points = start.lerp(points, gain / (gain + _DOUBT))

        records = dummies.decode_points(points, torch.arange(len(points), device=points.device))
        refined = [dict(item) for item in reconstructions]
        modalities = [m for m in self.knowledge.model.schema.modalities if m.name in self.spectra]
        for index, (guesses, loss) in enumerate(zip(refined, losses.tolist(), strict=True)):
            for modality in modalities if isfinite(loss) else ():
                values = records[modality.name][index]
                values = values.clamp(0, 1) if modality.form == "pixels" else values
                guesses[modality.name] = replace(
                    guesses[modality.name], values=pad_records(values, modality), loss=loss
                )
        return refined

    def _build_training_and_distance(
        self, uploads: list[Upload], evidence: list[GradientBounds], count: int
    ) -> tuple[TrainSettings, EvidenceDistance]:
        """All but one client's ordinary training on `count` records is taken for a single step of
        unknown size. The evidence is already free of weight decay."""
        ordinary = not self.knowledge.fixed_steps and all(
            item.sizes == (count,) for item in uploads
        )
        changes: dict[str, object] = {} if ordinary else {"optimizer": "fedsgd"}
        train = self.knowledge.train.linearize().model_copy(update=changes | {"weight_decay": 0.0})
        rescaled = not ordinary or any(item.rescaled for item in evidence)
        distance = sum_step_weights(count_steps(count, train), train)
        return train, EvidenceDistance.from_evidence(evidence, distance, rescaled)

    def _initialize_dummies(
        self, reconstructions: list[Reconstruction], targets: Tensor, evidence: list[GradientBounds]
    ) -> tuple[DummyBatch, Tensor]:
        model, count, device = self.knowledge.model, targets.shape[1], devices.current()
        unknown, starts, lengths, given = {}, [], {}, {LABELS: targets}
        if model.schema.is_regression:
            unknown[LABELS], encode_targets = build_target_unknown(self.knowledge.aux, count)
            starts.append(encode_targets(given.pop(LABELS)).to(device))
        for modality in model.schema.modalities:
            name = modality.name
            values, lengths[name] = _as_records(
                modality, [item[name] for item in reconstructions], count
            )
            if name in self.spectra:
                unknown[name] = self.spectra[name].unknown(count)
                if modality.has_steps:
                    step_count = unknown[name].shape[1]
                    values = functional.pad(values, (0, 0, 0, step_count - values.shape[2]))
                    lengths[name] = torch.full_like(lengths[name], step_count)
                starts.append(self.spectra[name].encode(values.to(device)))
            else:
                given[name] = values
        for name, site in model.dropout.sites.items():
            shape = (count, *site.shape)
            unknown[name] = Unknown(shape, partial(_decode_mask, site.rate))
            logits = [_initialize_mask_logits(item, site, count).expand(shape) for item in evidence]
            starts.append(torch.stack(logits).to(device))
        points = torch.cat([item.flatten(1) for item in starts], dim=1)
        return DummyBatch(unknown, lengths, given).to(device), points


def _as_records(
    modality: Modality, guesses: list[ModalityReconstruction], count: int
) -> tuple[Tensor, Tensor]:
    """Values and lengths, as a batch holds them."""
    values = torch.from_numpy(np.stack([_build_rows(modality, guess, count) for guess in guesses]))
    if not modality.has_steps:
        return values, torch.ones(values.shape[:2], dtype=torch.long)
    used = (values != 0).view(*values.shape[:3], -1).any(3)
    lengths = (used * torch.arange(1, used.shape[2] + 1)).amax(2)
    return values[:, :, : max(1, int(lengths.max()))], lengths


def _build_rows(modality: Modality, guess: ModalityReconstruction, count: int) -> np.ndarray:
    """One row for each guessed record. Words of unknown order are dealt out in turn."""
    if modality.form != "tokens":
        return guess.values[:count]
    texts = guess.texts or [guess.values[start::count] for start in range(count)]
    rows = np.zeros((count, *modality.shape), np.int64)
    for row, text in zip(rows, texts, strict=False):
        row[: len(text)] = text[: len(row)]
    return rows


def _decode_mask(rate: float, logits: Tensor) -> Tensor:
    return logits.sigmoid() / (1 - rate)


def _initialize_mask_logits(evidence: GradientBounds, site: DropoutSite, count: int) -> Tensor:
    """A unit whose bias has no gradient passed nothing on. With one record and one position, a
    unit whose bias has one was kept."""
    logits = torch.full(site.shape[-1:], log((1 - site.rate) / site.rate))
    if not site.bias:
        return logits
    bias = evidence.tensors[site.bias]
    is_silent = (bias.certain == 0) & (bias.variance.sqrt() < 1e-4 * bias.estimate.abs().max())
    if count == 1 and prod(site.shape) == len(logits):
        logits[bias.certain.abs() > 3 * bias.deviation] = _SURE_LOGIT
    return logits.masked_fill(is_silent, -_SURE_LOGIT)
