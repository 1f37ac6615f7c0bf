"""How far guessed features are from explaining the gradient of an encoder's entry layer.

That gradient is `errors^T features`, where the errors come from the rest of the network. Solving
for them afresh at each step frees the attack from the labels, the other modalities, later dropout
masks and any scaling, none of which it knows.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

from fedmm_audit.attacks.reconstruction.evidence import TINY, Bounds, GradientBounds, affine_bounds
from fedmm_audit.attacks.reconstruction.unmixing import rectified_inputs
from fedmm_audit.products import multiply_matrices
from fedmm_audit.tracing.specs import AffineSpec

_BIAS_ENERGY = 8.0
_TOLERATED_BIAS_NOISE = 5e-4
_FEATURE_NORM_SPREAD = 0.1
_EXACT_WIDTH = 1e-3
_EXACT_VARIANCE = 1e-12
_FAINT = 0.03
"""Rows are balanced where the weakest mixture of them is below this share of the strongest."""
_ROUNDING = 1e-4
_WORTH_OF_A_BOUND = 0.1
_ENOUGH_ENTRIES_PER_FEATURE = 0.5
_FEATURE_RIDGE = 0.01
_BALANCED_RIDGE = 0.001
_MISSING_RIDGE = 0.7
_ERROR_RIDGE = 1e-4
_CHANCE_MARGIN = 1.5
_SCALE_PULL = 0.3
_LEAST_COVERAGE = 0.175
_TOLERATED_NOISE = 0.002
"""The share of the features' energy from which noise lowers the trust in them."""
_MOST_POSITIONS_SOLVED_APART = 8


@dataclass(frozen=True)
class Fit:
    errors: Tensor
    """The entry's output gradient, as (uploads, positions, outputs)."""
    gradient: Tensor
    """How far each feature should fall."""
    offset: Tensor
    """The same, however little it is trusted."""
    features: Tensor
    unscaled: Tensor
    """The errors as they were solved for."""


class ProjectionMatchingLoss:
    """Is called on features as (uploads, positions, width). `typical` are those of real records."""

    def __init__(
        self, evidence: list[GradientBounds], layer: AffineSpec, typical: Tensor, positions: int
    ) -> None:
        self.energy = float(typical.square().sum(-1).mean()) + TINY
        self.constant = torch.zeros(len(evidence), 1, 1)
        if layer.bias:
            self.constant = self._bias_feature([one.tensors[layer.bias] for one in evidence])
        bounds = affine_bounds(evidence, layer, self.constant)
        bounds, self.unit = bounds.to(typical.device).normalized()
        self.constant = self.constant.to(typical.device)
        exact = bounds.high - bounds.low < _EXACT_WIDTH
        missing = ((bounds.certain == 0) & ~exact).float().mean((1, 2), keepdim=True)
        self.identifiability = _compute_identifiability(bounds, exact, positions)
        self.is_whole = exact.flatten(1).all(1)
        self.unmixed_features: list[Tensor] = []
        if positions > 1 and bounds.variance.max() < _EXACT_VARIANCE:
            if layer.bias and typical.shape[1] == 1 and typical.min() == 0:
                self.unmixed_features = self._unmix_features(bounds, positions)
            self.bounds, self.mixing, balanced = _balance_rows(bounds, positions)
            self.ridge = torch.where(balanced, _BALANCED_RIDGE, _FEATURE_RIDGE)
        else:
            self.bounds, self.mixing = _select_used_rows(bounds)
            # Where most entries are missing, bold steps to tell records apart only fit the rest.
            self.ridge = _FEATURE_RIDGE + _MISSING_RIDGE * (1 - 1 / positions) * missing
        exact = self.bounds.high - self.bounds.low < _EXACT_WIDTH
        self.measured = ((self.bounds.certain != 0) | exact).float()
        self.noise = self.bounds.deviation[..., :-1].square().mean((1, 2))
        bias = self.bounds.map_fields(lambda field: field[..., -1])
        self.bias_precision = self.measured[..., -1] / (bias.variance + 1e-8)
        self._set_active_bounds(self.bounds.estimate, self.measured)
        self.is_exact, self.calls = bool(exact.all()), 0

    def __call__(self, features: Tensor) -> Fit:
        features = torch.cat((features, self.constant.expand(-1, features.shape[1], 1)), dim=2)
        unscaled = self._solve_errors(features)
        scale = self._estimate_scale(unscaled, features)
        errors = unscaled * scale
        predicted = multiply_matrices(errors.mT, features)
        allowed = predicted.clamp(self.bounds.low, self.bounds.high)
        excess = predicted.sub_(allowed)
        self.calls += 1
        # Which entries bind changes slowly, and finding out takes as long as all the rest.
        if self.calls % 2 and not self.is_exact:
            self._set_active_bounds(
                # Fitting to one-sided bounds alone would let the errors grow until anything fits.
                allowed.lerp_(self.bounds.estimate, self.measured),
                # A pruned entry binds only while the prediction breaks its bound.
                self.measured.addcmul(excess, excess, value=1e20).clamp_(max=1),
            )

        # A Newton step for the features, so that faint records count as much as strong ones.
        inverse = _solve_ridge(multiply_matrices(errors, errors.mT), errors, self.ridge)
        leverage = (inverse * errors).sum(1, keepdim=True)
        coverage = multiply_matrices(leverage, self.binding) / leverage.sum(2, keepdim=True).clamp(
            min=TINY
        )
        offset = (multiply_matrices(inverse, excess) / coverage.clamp(min=_LEAST_COVERAGE))[
            ..., :-1
        ]
        # Bounds such as signs would not object if every feature faded away.
        offset = offset + _SCALE_PULL * (1 - 1 / scale) * features[..., :-1]
        for matrix, guessed, unmixed in zip(offset, features, self.unmixed_features, strict=False):
            matrix[: len(unmixed)] = guessed[: len(unmixed), :-1] - unmixed
        noise = self.noise[:, None] * inverse.square().sum(2) * features.shape[2] / self.energy
        trust = (1 + noise / _TOLERATED_NOISE) ** -0.8

        everywhere = multiply_matrices(errors, self.mixing) * self.unit
        gradient = offset * (trust / self.energy).unsqueeze(2)
        return Fit(everywhere, gradient, offset, features, unscaled)

    def compute_loss_and_signal(self, fit: Fit) -> tuple[Tensor, Tensor]:
        """The loss, and the share of what the features explain that noise alone would not."""
        explained = multiply_matrices(fit.unscaled.mT, fit.features).square().sum((1, 2))
        by_chance = _CHANCE_MARGIN * fit.unscaled[0].numel() * self.noise
        signal = (1 - by_chance / (explained + TINY)).clamp(min=0)
        return fit.offset.square().sum(2).mean(1) / self.energy, signal

    def _unmix_features(self, bounds: Bounds, records: int) -> list[Tensor]:
        """For each upload, the features of the records that need no search to tell apart."""
        gradients = bounds.estimate.double()
        gradients[..., -1:] /= self.constant
        recovered = (rectified_inputs(matrix.cpu().numpy(), records) for matrix in gradients)
        return [torch.from_numpy(matrix).to(self.constant) for matrix in recovered]

    def _set_active_bounds(self, target: Tensor, binding: Tensor) -> None:
        self.target, self.binding, self.bound = target, binding, target * binding

    def _bias_feature(self, biases: list[Bounds]) -> Tensor:
        """The bias acts as one more feature. A large one pins the scale of all the others, but
        would also magnify the bias's noise."""
        noise = torch.stack([(bias.variance * (bias.certain != 0)).sum() for bias in biases])
        signal = torch.stack([bias.estimate.square().sum() for bias in biases]) - noise
        trust = 1 / (1 + noise / signal.clamp(min=TINY) / _TOLERATED_BIAS_NOISE)
        return (1 + _BIAS_ENERGY * self.energy * trust).sqrt().view(-1, 1, 1)

    def _estimate_scale(self, errors: Tensor, features: Tensor) -> Tensor:
        """The weights' gradient cannot tell large errors from large features. The bias can, and
        where it is too blurred the features of real records say how large these should be."""
        usual = (features[..., :-1].square().sum(2).mean(1) / self.energy).sqrt().clamp(min=0.1)
        confidence = (_FEATURE_NORM_SPREAD * usual) ** -2
        bias = self.constant[..., 0] * errors.sum(1)
        weighted = self.bias_precision * bias
        agreement = (weighted * self.bounds.estimate[..., -1]).sum(1) + confidence * usual
        return (agreement / ((weighted * bias).sum(1) + confidence)).clamp(0.25, 4).view(-1, 1, 1)

    def _solve_errors(self, features: Tensor) -> Tensor:
        """Least squares for each output, over the entries that bind it."""
        uploads, positions, _ = features.shape
        if positions > _MOST_POSITIONS_SOLVED_APART:
            # One system for all outputs, in which entries that do not bind keep their last value.
            gram = multiply_matrices(features, features.mT)
            moments = multiply_matrices(features, self.target.mT)
            return _solve_ridge(gram, moments, _ERROR_RIDGE / _BIAS_ENERGY)
        pairs = (features.unsqueeze(1) * features.unsqueeze(2)).flatten(1, 2)
        grams = multiply_matrices(self.binding, pairs.mT).view(uploads, -1, positions, positions)
        grams.diagonal(dim1=2, dim2=3).add_(_ERROR_RIDGE * self.energy)
        moments = multiply_matrices(self.bound, features.mT)
        return torch.linalg.solve_ex(grams, moments.unsqueeze(3)).result.squeeze(3).mT


def _select_used_rows(bounds: Bounds) -> tuple[Bounds, Tensor]:
    """The rows of outputs that some record used, and the matrix that puts them back."""
    used = (bounds.certain != 0).any(2)
    rows = used.argsort(dim=1, descending=True, stable=True)[:, : max(1, int(used.sum(1).max()))]
    kept = bounds.map_fields(lambda field: field.take_along_dim(rows.unsqueeze(2), 1))
    return kept, torch.eye(used.shape[1], device=used.device)[rows]


def _balance_rows(bounds: Bounds, rank: int) -> tuple[Bounds, Tensor, Tensor]:
    """The `rank` strongest mixtures of exact rows, the matrix that undoes the mixing, and whether
    they were made equally strong.

    A record that a trained model gets right has far smaller errors than one that it gets wrong,
    and would otherwise go unnoticed beside it.
    """
    gradient = bounds.estimate.double()
    squares, mixtures = (x[..., -rank:] for x in torch.linalg.eigh(gradient @ gradient.mT))
    strengths = (squares + _ROUNDING**2 * squares[:, -1:] + TINY).sqrt().unsqueeze(2)
    balanced = strengths[:, :1] < _FAINT * strengths[:, -1:]
    strengths = torch.where(balanced, strengths, strengths[:, -1:])
    rows = (mixtures.mT @ gradient / strengths).float()
    mixing = (mixtures.mT * strengths).float()
    return Bounds(rows, rows, rows, torch.zeros_like(rows)), mixing, balanced


def _compute_identifiability(bounds: Bounds, exact: Tensor, positions: int) -> Tensor:
    """From 0 to 1, how nearly the defenses left enough entries to pin the features down."""
    used = bounds.certain != 0
    worth = torch.where(exact, 1, _WORTH_OF_A_BOUND * used) * used.any(2, keepdim=True)
    per_feature = worth.sum((1, 2)) / (positions * exact.shape[2])
    return (per_feature / _ENOUGH_ENTRIES_PER_FEATURE).clamp(max=1).sqrt()


def _solve_ridge(gram: Tensor, right: Tensor, ridge: Tensor | float) -> Tensor:
    """With a ridge that is a share of the mean diagonal entry."""
    size = gram.diagonal(dim1=1, dim2=2).mean(1)[:, None, None]
    return torch.linalg.solve_ex(
        gram + (ridge * size + TINY) * torch.eye(gram.shape[1], device=gram.device), right
    ).result
