"""The matching losses of an encoder's projection and last convolution, as a gradient on guesses."""

from dataclasses import dataclass
from itertools import groupby

import torch
from scipy.special import chdtri
from torch import Tensor
from torch.nn import functional

from fedmm_audit.attacks.reconstruction.convolution_loss import (
    ConvolutionMatchingLoss,
    patch_metric,
)
from fedmm_audit.attacks.reconstruction.evidence import TINY, GradientBounds
from fedmm_audit.attacks.reconstruction.projection_loss import Fit, ProjectionMatchingLoss
from fedmm_audit.attacks.reconstruction.soft_pooling import SoftPooling
from fedmm_audit.products import multiply_matrices
from fedmm_audit.tracing.specs import (
    AffineSpec,
    ConvBlockSpec,
    EncoderSpec,
    Weights,
    to_maps,
    trace_blocks,
)

_FALSE_KEEP_RATE = 1e-3
"""The chance that noise alone makes a dropped feature look kept."""


@dataclass(frozen=True)
class Stem:
    """An encoder up to its projection. Matched blocks are computed from their description."""

    encoder: EncoderSpec
    projection: AffineSpec
    weights: Weights
    max_steps: int

    @property
    def blocks(self) -> tuple[ConvBlockSpec, ...]:
        return () if self.encoder.unmatched else self.encoder.blocks

    def __call__(self, values: Tensor) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
        """The features as (records, positions, width), and each convolution's inputs and
        outputs."""
        encoder = self.encoder
        if not (self.blocks and encoder.scaling):
            assert encoder.extract_features
            return encoder.extract_features(self.weights, values), []
        if values.dim() == 3:
            steps = self.max_steps if encoder.flattens else encoder.min_steps
            values = functional.pad(values, (0, 0, 0, max(0, steps - values.shape[1])))
        maps = to_maps(encoder.scaling.apply(values))
        maps, activations = trace_blocks(self.blocks, self.weights, maps)
        return maps.flatten(1).unsqueeze(1) if encoder.flattens else maps.squeeze(1), activations


@dataclass(frozen=True)
class _Group:
    """Uploads with equally many guesses."""

    rows: slice
    count: int
    entry: ProjectionMatchingLoss
    convolution: ConvolutionMatchingLoss | None

    def fit(self, features: Tensor) -> Fit:
        return self.entry(features[self.rows].unflatten(0, (-1, self.count)).flatten(1, 2))


class StemMatchingLoss:
    """The guesses for all uploads are rows of one tensor, which passes through the stem at once.

    `counts` has each upload's number of guesses, and `typical` some real records.
    """

    def __init__(
        self, stem: Stem, evidence: list[GradientBounds], counts: list[int], typical: Tensor
    ) -> None:
        self.stem = stem
        self.projection_weight = stem.projection.select_columns(
            stem.weights[stem.projection.weight]
        )
        features, trace = stem(typical)
        self.activities = [float(outputs.std()) + TINY for _, outputs in trace]
        last = stem.blocks[-1] if trace else None
        metric = patch_metric(last, trace[-1][0]) if last else torch.empty(0)
        self.groups: list[_Group] = []
        start = 0
        for count, pairs in groupby(zip(counts, evidence, strict=True), lambda pair: pair[0]):
            group_evidence = [one for _, one in pairs]
            entry = ProjectionMatchingLoss(
                group_evidence, stem.projection, features, count * features.shape[1]
            )
            convolution = ConvolutionMatchingLoss(group_evidence, last, metric) if last else None
            rows = slice(start, start := start + count * len(group_evidence))
            self.groups.append(_Group(rows, count, entry, convolution))
        self.dropout_factors = None
        if stem.encoder.feature_dropout and features.shape[1] == 1:
            factors = map(self._read_dropout_factors, evidence, counts, strict=True)
            self.dropout_factors = torch.cat(list(factors)).unsqueeze(1).to(features)

    def _read_dropout_factors(self, evidence: GradientBounds, count: int) -> Tensor:
        """A row for each guess. A feature without a gradient may have been dropped, so it says
        nothing about the input. Several records' masks cannot be told apart."""
        layer = self.stem.projection
        bounds = evidence.tensors[layer.weight].map_fields(layer.select_columns)
        noise = bounds.deviation.double().square().mean(0) * chdtri(
            len(bounds.low), _FALSE_KEEP_RATE
        )
        is_kept = bounds.certain.double().square().sum(0) > noise
        if count > 1:
            return torch.ones(count, len(is_kept))
        return is_kept[None] / (1 - self.stem.encoder.feature_dropout)

    def _apply_dropout(self, features: Tensor) -> Tensor:
        if self.dropout_factors is None:
            return features
        return features * self.dropout_factors.view_as(features)

    def __call__(
        self, guesses: Tensor, convolution_cost: float, softness: tuple[float, float]
    ) -> tuple[Tensor, list[Fit]]:
        """`softness` is that of the earlier poolings and of the last one."""
        guesses = guesses.detach().requires_grad_()
        features, trace = self.stem(guesses)
        dropped = self._apply_dropout(features.detach())
        fits = [group.fit(dropped) for group in self.groups]
        gradient = torch.cat([fit.gradient.flatten(0, 1) for fit in fits]).view_as(features)
        gradient = self._apply_dropout(gradient)
        if not trace:
            return torch.autograd.grad(features, guesses, gradient)[0], fits

        # A feature that should rise must get a gradient even while its ReLU is shut.
        gradient = torch.minimum(gradient, features.detach() * 1e30)
        *earlier, (inputs, outputs) = trace
        pooling = self._build_pooling(outputs, -1, softness[1])
        if convolution_cost:
            ends: tuple[Tensor, ...] = inputs, outputs
            gradients = self._compute_last_block_gradients(
                inputs.detach(), pooling, gradient, fits, convolution_cost
            )
        else:
            ends, gradients = (outputs,), [pooling.route_past_relu(gradient)]
        for depth in reversed(range(len(earlier))):
            (gradient,) = torch.autograd.grad(ends, inputs, gradients)
            inputs, outputs = earlier[depth]
            pooling = self._build_pooling(outputs, depth, softness[0])
            ends, gradients = (outputs,), [pooling.route(gradient)]
        return torch.autograd.grad(ends, guesses, gradients)[0], fits

    def _build_pooling(self, outputs: Tensor, depth: int, softness: float) -> SoftPooling:
        temperature = softness * self.activities[depth]
        return SoftPooling(outputs.detach(), self.stem.blocks[depth].window, temperature)

    def _compute_last_block_gradients(
        self, inputs: Tensor, pooling: SoftPooling, gradient: Tensor, fits: list[Fit], cost: float
    ) -> list[Tensor]:
        """The gradients of both matching losses for the last convolution's inputs and outputs."""
        entered = torch.cat([fit.errors.flatten(0, 1) for fit in fits])
        errors = pooling.route(
            self._apply_dropout(multiply_matrices(entered, self.projection_weight))
        )
        parts = [
            group.convolution(inputs[group.rows], errors[group.rows], cost * group.count)
            for group in self.groups
            if group.convolution
        ]
        for_inputs, for_errors = map(torch.cat, zip(*parts, strict=True))
        return [for_inputs, pooling.backward(gradient, errors, for_errors)]
