"""The attacker's model of how a client's mean gradient becomes an upload, and its inverse."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.attacks.exchange import GeneratedTerm
from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.attacks.reconstruction.adam_inverse import AdamInverse
from fedmm_audit.attacks.reconstruction.evidence import Bounds, GradientBounds, estimate_scale
from fedmm_audit.defenses.dp_sgd import TrainingNoise
from fedmm_audit.federation.local import count_steps, sum_step_weights
from fedmm_audit.federation.sharing import Head
from fedmm_audit.limitations import Cause, Limitation, limit_if
from fedmm_audit.protocols import Context, Evidence, Observation, Upload

# An entry known only by its sign is taken to be at least this share of its estimate.
_SIGN_MARGIN = 0.2
_WITHHELD_BOUND = 1e3
_MAX_ROUNDING_SHARE = 0.02


@dataclass(frozen=True)
class ObservationModel:
    """For one round. The stages are, in order: FedGen's generated term, the local optimizer,
    withholding the backbone, the defenses with any fixed-point encoding, and saving the weights."""

    observation: Observation
    knowledge: AttackerKnowledge

    def compute_gradient_bounds(self, upload: Upload) -> GradientBounds:
        """Invert every stage, last first."""
        knowledge, layout = self.knowledge, self.knowledge.model.layout
        update = self.compute_update_bounds(upload)
        if term := self._generated_term:
            update = update.noised(term.compute_deviation(upload))
            upload = replace(upload, correction=term.mean)
        gradient = self._invert_local_optimizer(update, upload)
        flat_fields = (gradient.estimate, gradient.low, gradient.high, gradient.deviation)
        fields = [layout.split(flat) for flat in flat_fields]
        tensors = {name: Bounds(*(field[name] for field in fields)) for name in layout.shapes}
        for name in layout.buffer_names:
            # A buffer's change is no gradient. It is in `compute_update_bounds`.
            zeros = torch.zeros(layout.shapes[name])
            tensors[name] = Bounds(zeros, zeros - _WITHHELD_BOUND, zeros + _WITHHELD_BOUND, zeros)
        is_rounded = knowledge.rounding_error is not None
        is_perturbed = any(
            (term, self._shared_head, knowledge.defenses, is_rounded, knowledge.train.uses_adam)
        )
        return GradientBounds(tensors, gradient.limitations, gradient.rescaled, is_perturbed)

    def compute_update_bounds(self, upload: Upload) -> Evidence:
        """Bounds on the update as local training left it."""
        head = self._shared_head
        layout = head.layout if head else self.knowledge.model.layout
        if head:
            upload = replace(upload, update=head.take(upload.update))
        sent = upload.update
        evidence = Evidence(sent, sent, sent, torch.zeros_like(sent))
        evidence, rounding_noise = self._describe_rounding(evidence)
        rng = np.random.default_rng(0)
        context = Context(layout, self.observation.round, upload.clients[0], rng)
        for defense in reversed(self.knowledge.defenses):
            if defense is not self._noise_before_adam:
                evidence = defense.explain(evidence, upload, context)
        if rounding_noise is not None:
            evidence = evidence.noised(rounding_noise)
        if not head:
            return evidence
        withheld = torch.full_like(self.observation.weights, _WITHHELD_BOUND)
        return replace(
            evidence,
            estimate=head.put(evidence.estimate),
            low=head.put(evidence.low, -withheld),
            high=head.put(evidence.high, withheld),
            deviation=head.put(evidence.deviation),
        )

    def _describe_rounding(self, evidence: Evidence) -> tuple[Evidence, Tensor | None]:
        """Return the bounds of saved weights' difference, and the deviation of any rounding that
        is better modelled as noise."""
        if not self.knowledge.rounding_error:
            return evidence, None
        sent, (below, above) = evidence.estimate, self.knowledge.rounding_error
        error = torch.maximum(below, above)
        if error.norm() <= _MAX_ROUNDING_SHARE * sent.norm():
            return replace(evidence, low=sent - below, high=sent + above), None
        # A search averages noise out, but stops anywhere within wide bounds. Only bounds show
        # which rows of a table changed, and only they pass through Adam's inverse.
        is_bounded = self._table_mask | self.knowledge.train.uses_adam
        evidence = replace(evidence, low=sent - below * is_bounded, high=sent + above * is_bounded)
        limitation = Limitation(Cause.INEXACT_GRADIENT, "the precision of the saved weights")
        # Two uniform errors, each within half of `error`.
        return evidence.with_limitations((limitation,)), error * ~is_bounded / 6**0.5

    def _invert_local_optimizer(self, update: Evidence, upload: Upload) -> Evidence:
        """Remove the step sizes, and the terms that depend on no record."""
        train = self.knowledge.train
        steps = [self.knowledge.fixed_steps or count_steps(size, train) for size in upload.sizes]
        distance = sum(
            s * sum_step_weights(n, train) for s, n in zip(upload.shares, steps, strict=True)
        )
        if train.uses_adam:
            gradient = self._adam_inverse.invert_update(update, upload, steps)
            noise = self._noise_before_adam
            return gradient.noised(noise.deviation * upload.noise_factor / distance if noise else 0)
        estimate = -update.estimate / distance
        decay = train.weight_decay * self.observation.weights
        drift = decay if upload.correction is None else decay + upload.correction
        if update.rescaled:
            drift = drift * estimate_scale(estimate, drift)
        # Rounding, and the drift's own effect on later steps.
        tolerance = 5e-7 * drift.abs() + (0.01 * decay.abs() if max(steps) > 1 else 0)
        low = -update.high / distance - drift - tolerance
        high = -update.low / distance - drift + tolerance
        estimate = torch.where(estimate == 0, 0, estimate - drift).clamp(low, high)
        low = torch.where(low >= 0, torch.maximum(low, _SIGN_MARGIN * estimate), low)
        high = torch.where(high <= 0, torch.minimum(high, _SIGN_MARGIN * estimate), high)
        drifts = train.optimizer == "scaffold" and upload.correction is None
        return replace(
            update, estimate=estimate, low=low, high=high, deviation=update.deviation / distance
        ).with_limitations(limit_if(drifts, Cause.UNKNOWN_DRIFT, "scaffold"))

    @cached_property
    def _adam_inverse(self) -> AdamInverse:
        return AdamInverse(self.observation.weights, self.knowledge, self._table_mask)

    @cached_property
    def _table_mask(self) -> Tensor:
        model = self.knowledge.model
        mask = torch.zeros_like(self.observation.weights, dtype=torch.bool)
        for encoder in model.encoders.values():
            if encoder.table:
                mask[model.layout.slices[encoder.table]] = True
        return mask

    @cached_property
    def _noise_before_adam(self) -> TrainingNoise | None:
        """DP-SGD's noise, which is additive on the gradient but not on Adam's update."""
        defenses = self.knowledge.defenses if self.knowledge.train.uses_adam else ()
        return next((defense for defense in defenses if isinstance(defense, TrainingNoise)), None)

    @cached_property
    def _shared_head(self) -> Head | None:
        return Head(self.knowledge.model) if self.knowledge.train.sharing == "head" else None

    @cached_property
    def _generated_term(self) -> GeneratedTerm | None:
        is_active = GeneratedTerm.is_active(self.observation, self.knowledge)
        return GeneratedTerm(self.observation, self.knowledge) if is_active else None
