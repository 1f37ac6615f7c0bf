"""The strongest attack: it undoes what it can of the defense, reads labels and words off the
gradient, solves for single signals, searches for the rest with priors from auxiliary data, and
may finish by matching the whole gradient."""

from functools import cache
from math import isfinite, prod

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.attacks.knowledge import AttackerKnowledge, group_indices_by_key
from fedmm_audit.attacks.reconstruction.evidence import GradientBounds
from fedmm_audit.attacks.reconstruction.inversion import Inversion, invert_stem
from fedmm_audit.attacks.reconstruction.labels import LabelReader
from fedmm_audit.attacks.reconstruction.observation_model import ObservationModel
from fedmm_audit.attacks.reconstruction.priors import Prior, pad_records
from fedmm_audit.attacks.reconstruction.refinement import Refinement
from fedmm_audit.attacks.reconstruction.signals import GOOD_LOSS
from fedmm_audit.attacks.reconstruction.solving import solve_modality
from fedmm_audit.attacks.reconstruction.spectrum import build_spectrum
from fedmm_audit.attacks.reconstruction.stem_loss import Stem
from fedmm_audit.config.attacks import AdaptiveAttack
from fedmm_audit.data.records import LABELS, Modality, Records, Schema
from fedmm_audit.limitations import Cause, Limitations, limit_if
from fedmm_audit.protocols import (
    ModalityReconstruction,
    Observation,
    ProgressCallback,
    Reconstruction,
    Upload,
    scale_progress,
)

_SEARCHED_AT_ONCE, _UPLOADS_AT_ONCE, _REFINED_AT_ONCE = 40, 12, 8
_STEPS, _QUICK_STEPS = 300, 140
"""The second is enough where soft pooling and a denoiser both guide the search."""
_MATCHING_STEPS = 400
_HEAD_MATCHING_STEPS = 100
_FEW_FEATURES = 0.25
"""Features for each value of an input, below which the search alone is weak."""


def fit_denoisers(
    attack: AdaptiveAttack, schema: Schema, aux: Records, report_progress: ProgressCallback
) -> dict[str, Tensor]:
    searched = [modality for modality in schema.modalities if modality.form != "tokens"]
    weights: dict[str, Tensor] = {}
    for index, modality in enumerate(searched):
        on_progress = scale_progress(report_progress, index / len(searched), 1 / len(searched))
        weights |= Prior(modality, aux).fit_denoiser(attack.prior_steps, on_progress)
    return weights


def reconstruct_uploads(
    attack: AdaptiveAttack,
    observation: Observation,
    knowledge: AttackerKnowledge,
    rng: np.random.Generator,
) -> list[Reconstruction]:
    uploads = observation.uploads
    reconstructor = _Reconstructor(attack, observation, knowledge, rng)
    counts = [_count_guesses(upload, attack.max_guesses) for upload in uploads]
    results: dict[int, Reconstruction] = {}
    for batch in _group_into_batches(counts):
        outputs = reconstructor([uploads[i] for i in batch], [counts[i] for i in batch])
        results.update(zip(batch, outputs, strict=True))
        knowledge.report_progress(sum(counts[index] for index in results) / sum(counts))
    return [results[index] for index in range(len(uploads))]


def _count_guesses(upload: Upload, max_guesses: int) -> int:
    """In a sum, the records of small clients stand out. In one large client's update none does,
    and many guesses find no more than a few."""
    if min(upload.sizes) > 2 * max_guesses:
        return max(1, max_guesses // 4)
    return min(sum(upload.sizes), max_guesses)


def _group_into_batches(counts: list[int]) -> list[list[int]]:
    """Positions of uploads that are searched together, from the fewest guesses to the most."""
    batches: list[list[int]] = []
    for index in sorted(range(len(counts)), key=counts.__getitem__):
        joined = [*batches[-1], index] if batches else []
        if (
            0 < len(joined) <= _UPLOADS_AT_ONCE
            and sum(counts[p] for p in joined) <= _SEARCHED_AT_ONCE
        ):
            batches[-1] = joined
        else:
            batches.append([index])
    return batches


class _Reconstructor:
    """Picks the method for each modality, for uploads that share the broadcast weights."""

    def __init__(
        self,
        settings: AdaptiveAttack,
        observation: Observation,
        knowledge: AttackerKnowledge,
        rng: np.random.Generator,
    ) -> None:
        self.settings, self.model = settings, knowledge.model
        self.knowledge, self.observation_model = knowledge, ObservationModel(observation, knowledge)
        self.rng, self.weights = rng, self.model.layout.split(observation.weights)
        self.prior = cache(lambda modality: Prior(modality, knowledge.aux, knowledge.priors))
        self.labels = LabelReader(observation.weights, knowledge)
        continuous = [m for m in self.model.schema.modalities if m.form != "tokens"]
        unsolved = [modality for modality in continuous if self._needs_matching(modality)]
        # The solvers need the backbone's gradient, so head-only sharing requires matching.
        matches_images = settings.matching_steps or knowledge.train.sharing == "head"
        self.matched = {
            modality.name: build_spectrum(self.prior(modality))
            for modality in continuous
            if modality in unsolved or (matches_images and modality.form == "pixels")
        }
        steps = settings.matching_steps or (_MATCHING_STEPS if unsolved else _HEAD_MATCHING_STEPS)
        self.refinement = Refinement(observation.weights, knowledge, self.matched, steps, rng)

    def __call__(self, uploads: list[Upload], counts: list[int]) -> list[Reconstruction]:
        """`counts` has the number of guesses for each upload."""
        evidence = [self.observation_model.compute_gradient_bounds(upload) for upload in uploads]
        sizes = [sum(upload.sizes) for upload in uploads]
        results: list[Reconstruction] = []
        solved: list[Reconstruction] = []
        for bounds, size in zip(evidence, sizes, strict=True):
            guesses = {
                modality.name: guess
                for modality in self.model.schema.modalities
                if (guess := solve_modality(modality, self.weights, bounds, size, self.knowledge))
            }
            results.append({LABELS: self._read_labels(bounds, size)} | guesses)
            solved.append({k: guess for k, guess in guesses.items() if guess.loss < GOOD_LOSS})
        for modality in self.model.schema.modalities:
            indices = [i for i, result in enumerate(results) if modality.name not in result]
            inversions = self._search_inputs(modality, [(evidence[i], counts[i]) for i in indices])
            for i, inversion in zip(indices, inversions, strict=True):
                limitations = self._list_limitations(
                    modality, evidence[i], inversion, sizes[i], counts[i]
                )
                projection = self.model.encoders[modality.name].projection
                projection = projection if self._is_searchable(modality) else None
                results[i][modality.name] = ModalityReconstruction(
                    pad_records(inversion.guesses, modality),
                    evidence[i].limitations + limitations,
                    inversion.loss,
                    tensors_read=projection.parameter_names if projection else None,
                )

        pending = [i for i, guesses in enumerate(solved) if self.matched.keys() - guesses.keys()]
        for group in group_indices_by_key([counts[i] for i in pending], int, _REFINED_AT_ONCE):
            indices = [pending[position] for position in group]
            targets = [
                self.labels.task.build_targets(results[i][LABELS].values, sizes[i], counts[i])
                for i in indices
            ]
            refined = self.refinement(
                [results[i] for i in indices],
                torch.stack(targets),
                [uploads[i] for i in indices],
                [evidence[i] for i in indices],
            )
            for i, result in zip(indices, refined, strict=True):
                results[i] = result | solved[i]
        names = [LABELS, *(modality.name for modality in self.model.schema.modalities)]
        return [{name: result[name] for name in names} for result in results]

    def _read_labels(self, evidence: GradientBounds, size: int) -> ModalityReconstruction:
        output = self.model.output_spec
        unread = limit_if(not output, Cause.UNSUPPORTED_LAYER, "the output is no nn.Linear")
        return ModalityReconstruction(
            self.labels.estimate_counts(evidence, size),
            evidence.limitations + unread,
            tensors_read=output.affine.parameter_names if output else None,
        )

    def _needs_matching(self, modality: Modality) -> bool:
        """Whether gradient matching must make up for the solvers and the search."""
        encoder = self.model.encoders[modality.name]
        if modality.has_steps:
            # A GRU over raw samples usually runs for more steps than its span can hold.
            reads_samples = modality.form == "signal" and encoder.gru and not encoder.blocks
            return bool(encoder.unmatched or reads_samples)
        is_narrow = self._measure_projection(modality) < _FEW_FEATURES
        return not self._is_searchable(modality) or bool(encoder.unmatched and is_narrow)

    def _is_searchable(self, modality: Modality) -> bool:
        """If trained layers pass few features to the output layer, their gradients guide better."""
        encoder = self.model.encoders[modality.name]
        if not encoder.projection:
            return False
        is_output = encoder.unmatched and encoder.projection.weight in self.model.last_layer
        return not (
            is_output and self.model.has_backbone and self._measure_projection(modality) < 1
        )

    def _measure_projection(self, modality: Modality) -> float:
        """Its input features for each value of a record."""
        if not (layer := self.model.encoders[modality.name].projection):
            return 0
        return layer.select_columns(self.weights[layer.weight]).shape[1] / prod(modality.shape)

    def _list_limitations(
        self,
        modality: Modality,
        evidence: GradientBounds,
        inversion: Inversion,
        record_count: int,
        guess_count: int,
    ) -> Limitations:
        """Why the search's failure would be no evidence of protection."""
        unmatched = self.model.encoders[modality.name].unmatched
        # The loss is infinite where the search could not start. Only matching makes up for that.
        is_skipped = not (isfinite(inversion.loss) or modality.name in self.matched)
        # Solvers are exact but brittle, and the search and matching are weak on sequences.
        is_perturbed = modality.form == "signal" and evidence.is_perturbed
        is_solvable = modality.form == "signal" and record_count == 1 and not unmatched
        return (
            limit_if(unmatched and modality.has_steps, Cause.UNSUPPORTED_LAYER, unmatched or "")
            + limit_if(record_count > guess_count or is_skipped, Cause.TOO_MANY_RECORDS)
            + limit_if(not inversion.is_identifiable, Cause.TOO_FEW_ENTRIES)
            + limit_if(is_perturbed, Cause.INEXACT_GRADIENT)
            + limit_if(is_solvable and not is_perturbed, Cause.SOLVER_NOT_CONVERGED)
            + limit_if(modality.columns, Cause.NO_TABULAR_PRIOR)
        )

    def _search_inputs(
        self, modality: Modality, problems: list[tuple[GradientBounds, int]]
    ) -> list[Inversion]:
        """Each problem is an upload's evidence and its number of guesses."""
        if not problems:
            return []
        encoder, prior = self.model.encoders[modality.name], self.prior(modality)
        evidence, counts = [bounds for bounds, _ in problems], [count for _, count in problems]
        if not (encoder.projection and self._is_searchable(modality)):
            return [Inversion.from_prior(prior, count) for count in counts]
        weights = {name: weight.to(prior.mean.device) for name, weight in self.weights.items()}
        stem = Stem(encoder, encoder.projection, weights, modality.shape[0])
        is_quick = modality.form == "pixels" and stem.blocks and prior.denoiser
        steps = self.settings.steps or (_QUICK_STEPS if is_quick else _STEPS)
        return invert_stem(stem, evidence, counts, prior, steps, self.rng)
