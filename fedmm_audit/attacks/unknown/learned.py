"""Explains a user's defense to the attacks, from a study of its outputs."""

from collections.abc import Callable

import torch
from torch import Tensor

from fedmm_audit.attacks.unknown.oracle import Oracle
from fedmm_audit.attacks.unknown.profiling import (
    DefenseProfile,
    is_noise_additive,
    profile_defense,
    profile_noise,
)
from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.limitations import Cause, Limitation, Limitations, limit_if
from fedmm_audit.protocols import Context, Evidence, Upload

_MIN_REDUCTION = 3
_SUBTRACTION_ERROR = 1e-4


class Learned(Defense):
    """Stands in a stack for a defense that has no `explain` of its own."""

    oracle_for: Callable[[Context], Oracle]
    examples: Callable[[], Tensor]
    describes_training: Callable[[Upload], bool]
    """Whether the oracle covers what the defense's hooks did in this upload's training."""
    shared_noise: Callable[[], Tensor | None]
    """What the observed uploads have in common, if that is most of each."""
    profiles: list = []
    explained: list = []
    """Each update with its evidence, since an inverse can be slow."""

    def explain(self, evidence: Evidence, upload: Upload, context: Context) -> Evidence:
        for update, explanation in self.explained:
            if update is upload.update:
                return explanation
        profile = self._get_profile(self.oracle_for(context))
        explanation = self._remove_shared_noise(
            profile.explain_output(evidence.estimate), evidence.estimate
        )
        # What later defenses blurred, or a sum mixed, an inverse may blur far more.
        slack = (evidence.high - evidence.low) / 2
        clean = len(upload.clients) == 1 and not (
            upload.silenced or slack.any() or evidence.deviation.any()
        )
        stale = profile.oracle.keeps_state and context.round > 1
        limitations = (
            evidence.limitations
            + profile.limitations
            + limit_if(not clean, Cause.MIXED_OUTPUT, self.name)
            + limit_if(stale, Cause.DEFENSE_STATE, self.name)
            + limit_if(not self.describes_training(upload), Cause.TRAINING_HOOK, self.name)
        )
        explanation = (
            explanation.widened(slack).noised(evidence.deviation).with_limitations(limitations)
        )
        self.explained.append((upload.update, explanation))
        return explanation

    def _remove_shared_noise(self, evidence: Evidence, sent: Tensor) -> Evidence:
        """Where the inverse has left in what all uploads share, subtract that instead."""
        shared = self.shared_noise()
        if shared is None or evidence.estimate.norm() < (sent - shared).norm() * _MIN_REDUCTION:
            return evidence
        # Weight decay is shared too, and subtracting the noise rounds.
        estimate = sent - shared
        deviation = torch.full_like(sent, _SUBTRACTION_ERROR * float(shared.std()))
        explanation = Evidence(estimate, estimate, estimate, deviation, rescaled=True)
        return explanation.with_limitations((Limitation(Cause.NOISE_REUSE),))

    def _get_profile(self, oracle: Oracle) -> DefenseProfile:
        """The last one, unless the defense's keys depend on the client."""
        examples = self.examples()
        if not (
            self.profiles and torch.equal(self.profiles[0].oracle(examples[0]), oracle(examples[0]))
        ):
            self.profiles[:] = [profile_defense(oracle, examples)]
        return self.profiles[0]


class SelfDescribed(Defense):
    """Stands for a user's defense with an `explain` of its own, whose noise is tested too."""

    defense: Defense
    check_noise: Callable[[], Limitations]

    def explain(self, evidence: Evidence, upload: Upload, context: Context) -> Evidence:
        explanation = self.defense.explain(evidence, upload, context)
        return explanation.with_limitations(
            self.check_noise() if explanation.deviation.any() else ()
        )


def check_additive_noise(oracle: Oracle, examples: Tensor) -> Limitations:
    noise = profile_noise(oracle, examples)
    if noise and (not noise.is_repeatable or is_noise_additive(oracle, examples)):
        return noise.limitations
    return ()
