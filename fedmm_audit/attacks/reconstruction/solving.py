"""Choosing the solver that recovers an encoder's inputs from its gradient without a search."""

from dataclasses import dataclass
from functools import partial

import numpy as np
import torch

from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.conv_stack import ConvStack, Features, read_filters
from fedmm_audit.attacks.reconstruction.evidence import GradientBounds, affine_bounds
from fedmm_audit.attacks.reconstruction.feature_inversion import invert_features
from fedmm_audit.attacks.reconstruction.recurrent.chain import recover_sequences
from fedmm_audit.attacks.reconstruction.recurrent.gru import Gru
from fedmm_audit.attacks.reconstruction.signals import (
    GOOD_LOSS,
    MAX_LOSS,
    recover_dense_inputs,
    recover_gru_inputs,
    solve_signals,
)
from fedmm_audit.attacks.reconstruction.span import compute_energy_ratio
from fedmm_audit.attacks.reconstruction.texts import solve_texts
from fedmm_audit.attacks.reconstruction.unmixing import unmix_inputs
from fedmm_audit.data.records import Modality
from fedmm_audit.limitations import Cause, limit_if
from fedmm_audit.protocols import ModalityReconstruction
from fedmm_audit.tracing.specs import AffineSpec, EncoderSpec, GruSpec, Weights

_MAX_RECORDS = 16
_EXACT = 1e-6
"""A matching loss and an uncertainty below this show that no defense was in the way."""


@dataclass(frozen=True)
class _Solution:
    records: list[np.ndarray]
    matching_loss: float
    """The share of the gradient that they leave unexplained."""
    layers: list[AffineSpec]
    """Those whose gradients were read."""


def solve_modality(
    modality: Modality,
    weights: Weights,
    evidence: GradientBounds,
    record_count: int,
    knowledge: AttackerKnowledge,
) -> ModalityReconstruction | None:
    """None where only a search applies. `record_count` is how many are behind the upload."""
    encoder = knowledge.model.encoders[modality.name]
    if modality.form == "tokens":
        return solve_texts(modality, encoder, weights, evidence, record_count)
    if record_count > _MAX_RECORDS:
        return None
    examples, lengths = knowledge.aux.present(modality.name)
    solution = _Problem(modality, encoder, weights, evidence, record_count, lengths).solve()
    if not solution:
        return None
    # A record whose gradient was lost still gets a guess, so that it counts against the attack.
    values = np.repeat(examples.mean(0, keepdims=True), record_count, axis=0)
    for row, record in zip(values, solution.records, strict=False):
        if modality.form == "signal":
            record = _limit_power(record[: len(row)], examples, lengths)
        row[: len(record)], row[len(record) :] = record, 0
    uncertainty = max(_compute_uncertainty(layer, evidence) for layer in solution.layers)
    is_exact = solution.matching_loss + uncertainty < _EXACT
    has_other_cause = evidence.is_perturbed or encoder.unmatched
    is_unexplained = modality.form == "signal" and not _is_good(solution)
    limitations = (
        evidence.limitations
        + limit_if(is_unexplained and not has_other_cause, Cause.SOLVER_NOT_CONVERGED)
        + limit_if(evidence.is_perturbed and not is_exact, Cause.INEXACT_GRADIENT)
        + limit_if(
            encoder.unmatched and not is_exact, Cause.UNSUPPORTED_LAYER, encoder.unmatched or ""
        )
    )
    names = frozenset(name for layer in solution.layers for name in layer.parameter_names)
    return ModalityReconstruction(values, limitations, solution.matching_loss, tensors_read=names)


def _compute_uncertainty(layer: AffineSpec, evidence: GradientBounds) -> float:
    """The variance of the layer's gradient, as a share of its energy."""
    bounds = affine_bounds([evidence], layer)
    return compute_energy_ratio(
        bounds.variance.double().sqrt().numpy(), bounds.estimate.double().numpy()
    )


@dataclass(frozen=True)
class _Problem:
    """One continuous modality of one upload."""

    modality: Modality
    encoder: EncoderSpec
    weights: Weights
    evidence: GradientBounds
    record_count: int
    aux_lengths: np.ndarray

    def solve(self) -> _Solution | None:
        encoder = self.encoder
        if encoder.unmatched:
            return self._solve_unmatched() if self.modality.has_steps else None
        if encoder.blocks:
            return self._solve_conv_stack() if self.modality.has_steps else None
        if not encoder.gru:
            return self._solve_dense_layer()
        gru = Gru.read(encoder.gru, self.weights, self.evidence)
        sequences = recover_sequences(gru, self.record_count, self.modality.shape[0])
        return self._invert_scaling(sequences, [encoder.gru.input, encoder.gru.hidden])

    def _solve_conv_stack(self) -> _Solution | None:
        encoder, stack = self.encoder, self._read_stack()
        features, consumers = None, []
        if spec := encoder.gru:
            gru = Gru.read(spec, self.weights, self.evidence)
            reverse = Gru.read(spec.reverse, self.weights, self.evidence) if spec.reverse else None
            features = recover_gru_inputs(gru, reverse, self.record_count, stack.count_steps()[-1])
            consumers = spec.layers
        elif encoder.projection and self.record_count == 1:
            matrices = self._read_matrices(encoder.projection)
            features = recover_dense_inputs(*matrices, channels=len(stack.layers[-1].weights))
            consumers = [encoder.projection]
        solution = self._invert_stack(stack, features, consumers if features else [])
        # Without dropout between the blocks, they can be inverted together instead of in turn.
        is_deterministic = not any(block.dropout for block in encoder.blocks[:-1])
        if features and encoder.gru and is_deterministic and not _is_good(solution):
            return _select_best(solution, self._invert_features(features.values, encoder.gru))
        return solution

    def _solve_unmatched(self) -> _Solution | None:
        """Through the convolutions before the unmatched layer, or else the GRU after it."""
        encoder = self.encoder
        solution = self._invert_stack(self._read_stack(), None, []) if encoder.blocks else None
        if _is_good(solution) or not encoder.gru:
            return solution
        gru, max_steps = Gru.read(encoder.gru, self.weights, self.evidence), self.modality.shape[0]
        if encoder.has_signed_features:
            sequences = recover_sequences(gru, self.record_count, max_steps)
            records = sequences[0] if sequences else []
        else:
            features = recover_gru_inputs(gru, None, self.record_count, max_steps)
            records = features.values if features else []
        return _select_best(solution, self._invert_features(records, encoder.gru))

    def _solve_dense_layer(self) -> _Solution | None:
        layer, is_rectified = self.encoder.projection, self.encoder.rectifies_projection
        # Only a bias gives an input's scale, and only a ReLU tells records apart.
        if not (layer and layer.bias) or (self.record_count > 1 and not is_rectified):
            return None
        # Pruning can leave a matrix of low rank that lacks most of each input.
        if _compute_uncertainty(layer, self.evidence) > _EXACT:
            return None
        # Which units are active depends on the other modalities' columns too.
        matrix, gradient = self._read_matrices(AffineSpec(layer.weight, layer.bias))
        unmixed = unmix_inputs(matrix if is_rectified else None, gradient, self.record_count)
        if not (unmixed and unmixed[1] < _EXACT):
            return None
        records = layer.select_columns(torch.from_numpy(unmixed[0])).numpy()
        return self._invert_scaling(
            (list(records.reshape(-1, *self.modality.shape)), unmixed[1]), [layer]
        )

    def _read_stack(self) -> ConvStack:
        encoder = self.encoder
        filters = [read_filters(block, self.weights, self.evidence) for block in encoder.blocks]
        max_steps = max(self.modality.shape[0], encoder.min_steps)
        return ConvStack(filters, max_steps, encoder.skips_padding)

    def _read_matrices(self, layer: AffineSpec) -> tuple[np.ndarray, np.ndarray]:
        """The layer's weights and their gradient, with the bias last."""
        gradient = affine_bounds([self.evidence], layer).estimate[0]
        return layer.build_matrix(self.weights).double().numpy(), gradient.double().numpy()

    def _invert_stack(
        self, stack: ConvStack, features: Features | None, consumers: list[AffineSpec]
    ) -> _Solution | None:
        length_varies = bool((self.aux_lengths < stack.max_steps).any())
        signals = solve_signals(stack, features, self.record_count, length_varies)
        return self._invert_scaling(
            signals, [block.affine for block in self.encoder.blocks] + consumers
        )

    def _invert_features(self, records: list[np.ndarray], gru: GruSpec) -> _Solution | None:
        if not (records and self.encoder.extract_features):
            return None
        extract = partial(self.encoder.extract_features, self.weights)
        shape, dropout = self.modality.shape, self.encoder.feature_dropout
        inverted = [invert_features(extract, features, shape, dropout) for features in records]
        matching_loss = float(np.max([record_loss for _, record_loss in inverted]))
        solution = _Solution(
            [record for record, _ in inverted], matching_loss, [gru.input, gru.hidden]
        )
        return solution if matching_loss < MAX_LOSS else None

    def _invert_scaling(
        self, result: tuple[list[np.ndarray], float] | None, layers: list[AffineSpec]
    ) -> _Solution | None:
        """From records as the first layer read them, and their matching loss."""
        if not (result and (scaling := self.encoder.scaling)):
            return None
        records = [scaling.invert(torch.from_numpy(record)).numpy() for record in result[0]]
        return _Solution(records, result[1], layers)


def _is_good(solution: _Solution | None) -> bool:
    return solution is not None and solution.matching_loss < GOOD_LOSS


def _select_best(*solutions: _Solution | None) -> _Solution | None:
    return min(filter(None, solutions), key=lambda solution: solution.matching_loss, default=None)


def _limit_power(record: np.ndarray, examples: np.ndarray, lengths: np.ndarray) -> np.ndarray:
    """Power beyond any auxiliary record's is error, so shrink by it as a Wiener filter would."""
    max_power = (np.square(examples).mean(2).sum(1) / lengths).max()
    return record * min(1, max_power / (np.square(record).mean() + 1e-30))
