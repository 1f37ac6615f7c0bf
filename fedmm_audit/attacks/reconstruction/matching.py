"""The published gradient-matching attacks, which take the upload at face value.

Inputs start as Gaussian noise. Text is searched as embeddings, then read off as the nearest words.
The presets in `attacks/` hold each paper's choices.
"""

from dataclasses import replace
from functools import cached_property, partial

import numpy as np
import torch
from torch import Tensor

from fedmm_audit import devices
from fedmm_audit.attacks.knowledge import AttackerKnowledge, group_indices_by_key
from fedmm_audit.attacks.reconstruction.adam import minimize_with_adam, step_decay
from fedmm_audit.attacks.reconstruction.distances import DISTANCES
from fedmm_audit.attacks.reconstruction.gradient_matcher import (
    DummyBatch,
    GradientMatcher,
    Optimizer,
    Unknown,
)
from fedmm_audit.attacks.reconstruction.labels import LabelReader, build_target_unknown
from fedmm_audit.attacks.reconstruction.lbfgs import minimize_with_lbfgs
from fedmm_audit.attacks.reconstruction.observation_model import ObservationModel
from fedmm_audit.attacks.reconstruction.priors import pad_records, total_variation, usual_length
from fedmm_audit.attacks.reconstruction.texts import skip_text
from fedmm_audit.config.attacks import MatchingAttack
from fedmm_audit.data.records import LABELS, Modality
from fedmm_audit.limitations import Cause, limit_if
from fedmm_audit.protocols import ModalityReconstruction, Observation, Reconstruction, Upload
from fedmm_audit.streams import standard_normal
from fedmm_audit.tasks.classification import Classification
from fedmm_audit.tasks.regression import Regression

_GUESSES_AT_ONCE = 8


def match_gradients(
    attack: MatchingAttack,
    observation: Observation,
    knowledge: AttackerKnowledge,
    rng: np.random.Generator,
) -> list[Reconstruction]:
    # Text is searched as embeddings, so without a trained table no dummy batch can be formed.
    encoders = knowledge.model.encoders
    texts = [m for m in knowledge.model.schema.modalities if m.form == "tokens"]
    if unread := {
        m.name: skip_text(m, encoders[m.name]) for m in texts if not encoders[m.name].table
    }:
        return [unread] * len(observation.uploads)
    counts = [min(sum(upload.sizes), attack.max_guesses) for upload in observation.uploads]
    matcher = _Matcher(attack, observation, knowledge)
    results: dict[int, Reconstruction] = {}
    for group in group_indices_by_key(counts, lambda n: n * attack.restarts, _GUESSES_AT_ONCE):
        uploads = [observation.uploads[index] for index in group]
        results.update(zip(group, matcher(uploads, counts[group[0]], rng), strict=True))
        knowledge.report_progress(len(results) / len(counts))
    return [results[index] for index in range(len(counts))]


class _Matcher:
    """Configures a `GradientMatcher` for uploads that share the broadcast weights."""

    def __init__(
        self, settings: MatchingAttack, observation: Observation, knowledge: AttackerKnowledge
    ) -> None:
        self.settings = settings
        self.observation = observation
        self.knowledge = knowledge
        self.model = knowledge.model
        assert isinstance(self.model.task, Classification | Regression)
        self.task, self.device = self.model.task, devices.current()
        self.modalities = self.model.schema.modalities
        self.lengths = {m.name: usual_length(knowledge.aux, m.name) for m in self.modalities}
        # On the scale of gradients, where the papers' step sizes apply.
        self.factors = torch.full_like(
            observation.weights, 1 / knowledge.train.lr, device=self.device
        )
        self.factors[self.model.layout.parameter_count :] = 0
        self.tables: dict[str, Tensor] = {}
        for name, encoder in self.model.encoders.items():
            if encoder.table:
                self.tables[name] = self.model.layout.split(observation.weights)[encoder.table]
                self.factors[self.model.layout.slices[encoder.table]] = 0

    def __call__(
        self, uploads: list[Upload], count: int, rng: np.random.Generator
    ) -> list[Reconstruction]:
        dummies = self._build_dummy_batch(uploads, count).to(self.device)
        sent = torch.stack([upload.update for upload in uploads]).to(self.device)
        distance = partial(DISTANCES[self.settings.distance], sent, self.factors)
        weights = self.observation.weights.to(self.device)
        matcher = GradientMatcher(self.model, weights, self.knowledge.train, dummies, distance)
        shape = (self.settings.restarts, len(uploads), dummies.layout.size)
        starts = standard_normal(rng, int(np.prod(shape))).view(shape).to(self.device)
        points, losses = matcher.search(starts, self._build_optimizer(dummies))
        decoded = dummies.decode_points(points, torch.arange(len(uploads), device=self.device))
        return [
            self._build_reconstruction(
                {name: values[index].cpu() for name, values in decoded.items()}, loss, upload
            )
            for index, (upload, loss) in enumerate(zip(uploads, losses.tolist(), strict=True))
        ]

    def _build_dummy_batch(self, uploads: list[Upload], count: int) -> DummyBatch:
        inputs = {
            modality.name: self._build_unknown(modality, count) for modality in self.modalities
        }
        lengths = {name: torch.full((len(uploads), count), n) for name, n in self.lengths.items()}
        if isinstance(self.task, Regression):
            # The output bias gives only the residual, so a target is never simply read.
            unknown, _ = build_target_unknown(self.knowledge.aux, count)
            return DummyBatch({LABELS: unknown} | inputs, lengths)
        if self.settings.labels == "searched":
            soft = Unknown((count, len(self.model.schema.classes)), self.task.compute_probabilities)
            return DummyBatch({LABELS: soft} | inputs, lengths)
        targets = [
            self.task.build_targets(self._estimate_label_counts(u), sum(u.sizes), count)
            for u in uploads
        ]
        return DummyBatch(inputs, lengths, {LABELS: torch.stack(targets)})

    def _build_unknown(self, modality: Modality, count: int) -> Unknown:
        name, shape = modality.name, modality.shape
        if modality.has_steps:
            width = self.tables[name].shape[1] if name in self.tables else shape[1]
            shape = (self.lengths[name], width)
        unknown = Unknown((count, *shape))
        if modality.form == "pixels":
            mean, deviation = (array.to(self.device) for array in self._pixel_scale(name))
            unknown = replace(unknown, decode=lambda standard: mean + deviation * standard)
        if (weight := self.settings.total_variation) and modality.form in ("pixels", "signal"):
            return replace(unknown, cost=lambda x, _: weight * total_variation(x, modality.form))
        return unknown

    def _pixel_scale(self, name: str) -> tuple[Tensor, Tensor]:
        if not self.settings.standardized:
            return torch.zeros(()), torch.ones(())
        images = torch.from_numpy(self.knowledge.aux.present(name)[0])
        deviation, mean = torch.std_mean(images, (0, 2, 3), keepdim=True, correction=0)
        return mean, deviation.clamp(min=0.01)

    def _build_optimizer(self, dummies: DummyBatch) -> Optimizer:
        settings = self.settings
        if settings.optimizer == "lbfgs":
            return partial(minimize_with_lbfgs, steps=settings.steps, stall_limit=settings.patience)
        return partial(
            minimize_with_adam,
            steps=settings.steps,
            rate=lambda done: settings.step_size * (step_decay(done) if settings.decay else 1),
            signed=settings.optimizer == "signed_adam",
            box=self._build_box_bounds(dummies) if settings.boxed else None,
        )

    def _build_box_bounds(self, dummies: DummyBatch) -> tuple[Tensor, Tensor]:
        low, high = (torch.full((dummies.layout.size,), end) for end in (-torch.inf, torch.inf))
        for name in (m.name for m in self.modalities if m.form == "pixels"):
            mean, deviation = self._pixel_scale(name)
            dummies.layout.split(low)[name][:] = -mean / deviation
            dummies.layout.split(high)[name][:] = (1 - mean) / deviation
        return low.to(self.device), high.to(self.device)

    @cached_property
    def _labels(self) -> LabelReader:
        return LabelReader(self.observation.weights, self.knowledge)

    def _estimate_label_counts(self, upload: Upload) -> np.ndarray:
        undefended = ObservationModel(self.observation, replace(self.knowledge, defenses=()))
        evidence = undefended.compute_gradient_bounds(upload)
        return self._labels.estimate_counts(evidence, sum(upload.sizes))

    def _build_reconstruction(
        self, decoded: dict[str, Tensor], loss: float, upload: Upload
    ) -> Reconstruction:
        shares, records = decoded[LABELS].double().mean(0).numpy(), sum(upload.sizes)
        if self.settings.labels == "read":
            counts = self._estimate_label_counts(upload)
        else:
            counts = self.task.count_labels(shares, records)
        values = {m.name: self._decode_records(m, decoded[m.name]) for m in self.modalities}
        alone = len(upload.clients) == 1 and records <= self.settings.max_guesses
        limitations = limit_if(self.knowledge.defenses, Cause.DEFENSE_IGNORED)
        limitations += limit_if(not alone, Cause.TOO_MANY_RECORDS)
        tables = {m.name for m in self.modalities if m.columns}
        return {
            name: ModalityReconstruction(
                array, limitations + limit_if(name in tables, Cause.NO_TABULAR_PRIOR), loss
            )
            for name, array in (values | {LABELS: counts}).items()
        }

    def _decode_records(self, modality: Modality, dummies: Tensor) -> np.ndarray:
        if modality.name in self.tables:
            table = self.tables[modality.name][: len(modality.vocabulary)]
            rows = table[modality.swap_padding(torch.arange(1, len(table)))]
            distances = torch.cdist(dummies.flatten(0, 1), rows)
            return np.unique(distances.argmin(1).numpy() + 1)
        return pad_records(dummies.clamp(0, 1) if modality.form == "pixels" else dummies, modality)
