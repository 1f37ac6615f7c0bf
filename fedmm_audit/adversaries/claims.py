"""A run's privacy claims, and the mechanism that each implies."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from math import inf
from typing import Literal

from fedmm_audit.config.attacks import CanaryAttack
from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.config.defenses import DpFedAvgSettings, DpSgdSettings
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.federation.schedule import Schedule
from fedmm_audit.protocols import Guarantee


@dataclass(frozen=True)
class Claim:
    epsilon: float
    delta: float
    unit: str
    observer: str
    rounds: int
    """The maximum number of rounds in which any one client uploaded."""
    start: int = 0
    stop: int = 0
    """The defenses from `start` to before `stop` clip and add noise; later ones post-process."""
    noise: Literal["gaussian", "laplace"] | None = None
    clip: float | None = None
    noise_multiplier: float | None = None


def build_claims(
    setup: ExperimentConfig, guarantees: Sequence[Guarantee], settings: CanaryAttack, rounds: int
) -> list[Claim]:
    """The accountants' claims and the user's. A run without any claims an infinite ε."""
    claims = [
        Claim(
            epsilon=guarantee.epsilon,
            delta=guarantee.delta,
            unit=guarantee.unit,
            observer=guarantee.observer,
            rounds=rounds,
            start=index,
            stop=index + 1,
            noise="gaussian",
            clip=part.clip,
            noise_multiplier=guarantee.noise_multiplier,
        )
        for guarantee in guarantees
        for index, part in enumerate(setup.defense)
        if isinstance(part, DpFedAvgSettings if guarantee.unit == "client" else DpSgdSettings)
    ]
    plugins = [index for index, part in enumerate(setup.defense) if isinstance(part, Defense)]
    if plugins and settings.epsilon:
        stated = (settings.epsilon, settings.delta, "client", "server", rounds)
        claims.append(
            Claim(*stated, stop=plugins[-1] + 1, noise=settings.curve, clip=settings.clip)
        )
    observer = setup.observer if setup.observer in ("aggregate", "model") else "server"
    return claims or [Claim(inf, settings.delta, "client", observer, rounds)]


def count_max_participations(schedule: Schedule, last_round: int) -> int:
    """Recounted independently, because the ledger and the calibration are under audit."""
    cohorts = (schedule.cohort(number).clients for number in range(1, last_round + 1))
    return max(Counter(client for cohort in cohorts for client in cohort).values(), default=0)
