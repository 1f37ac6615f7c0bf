"""Under differential privacy, FedGen's label counts are noised, and spend part of the budget.

A client releases its counts once, by the Gaussian mechanism. That ε and δ add to the training's.
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial

from fedmm_audit.config.defenses import PrivacySettings
from fedmm_audit.config.training import TrainSettings
from fedmm_audit.data.records import Dataset
from fedmm_audit.defenses import accounting
from fedmm_audit.federation.defense_pipeline import DefensePipeline
from fedmm_audit.federation.fedgen.counts import CountRelease
from fedmm_audit.protocols import Guarantee

_MIN_EPSILON = 1e-6


def get_training_budget[Privacy: PrivacySettings](
    part: Privacy, train: TrainSettings, unit_count: int
) -> Privacy:
    if train.optimizer != "fedgen":
        return part
    rest = 1 - train.fedgen.count_budget
    epsilon = part.epsilon and rest * part.epsilon
    return part.model_copy(update={"epsilon": epsilon, "delta": rest * part.get_delta(unit_count)})


def with_private_counts(
    pipeline: DefensePipeline,
    parts: Sequence[PrivacySettings],
    share: float,
    data: Dataset,
    rounds: int,
) -> DefensePipeline:
    """`parts` holds each accountant's settings; `rounds` is the maximum participation count."""
    planned = [accountant(max(1, rounds))[0] for accountant in pipeline.accountants]
    # Where only a noise multiplier is given, the budget is what training spends with it.
    budgets = [
        p.epsilon or guarantee.epsilon / (1 - share)
        for p, guarantee in zip(parts, planned, strict=True)
    ]
    deltas = [part.get_delta(bound.unit_count) for part, bound in zip(parts, planned, strict=True)]
    deviation = max(
        accounting.calibrate_noise(max(share * budget, _MIN_EPSILON), 1.0, 1, share * delta)
        for delta, budget in zip(deltas, budgets, strict=True)
    )
    # The largest unit comes last in a stack, and its counts bound the smaller units' too.
    subjects = data.subjects if planned[0].unit == "subject" else None
    accountants = tuple(
        partial(_with_counts, accountant, deviation, delta)
        for accountant, delta in zip(pipeline.accountants, deltas, strict=True)
    )
    release = CountRelease(planned[-1].unit, deviation, subjects)
    return replace(pipeline, accountants=accountants, label_counts=release)


def _with_counts(
    training: Callable[[int], list[Guarantee]], deviation: float, delta: float, rounds: int
) -> list[Guarantee]:
    return [
        replace(
            guarantee,
            epsilon=guarantee.epsilon
            + accounting.epsilon(deviation, 1.0, min(1, rounds), delta - guarantee.delta),
            delta=delta,
        )
        for guarantee in training(rounds)
    ]
