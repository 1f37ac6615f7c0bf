"""All the jobs that one variant needs."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from itertools import product

import numpy as np

from fedmm_audit.adversaries.poisoned_data import poison_dataset
from fedmm_audit.config.attack_interface import Attack
from fedmm_audit.config.compatibility import is_applicable
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.config.scenario import Plan
from fedmm_audit.config.variants import Variant
from fedmm_audit.config.victims import VictimSettings, band_limits
from fedmm_audit.data.membership_splits import (
    Candidates,
    build_candidates,
    draw_membership_mask,
    draw_shadow_membership_mask,
    select_members,
)
from fedmm_audit.data.noise import apply_noise
from fedmm_audit.data.records import Dataset
from fedmm_audit.errors import InputError
from fedmm_audit.federation.schedule import Schedule
from fedmm_audit.jobs import Job
from fedmm_audit.reporting.run import WORST_CASE_ROUND
from fedmm_audit.runner.plan import ATTACKERS_SEED, Planner
from fedmm_audit.runner.victims import choose_victims, extend_bands, limit_victims

_PROBE_GOALS = ("attribute", "transcript")
"""Attacks with these goals branch off saved states, and choose their own victims."""


@dataclass(frozen=True)
class VariantJobs:
    plan: Plan
    variant: Variant
    data: Dataset
    planner: Planner

    @cached_property
    def attacks(self) -> list[Attack]:
        train = self.variant.setup.train
        return [attack for attack in self.plan.attacks if is_applicable(attack, train)]

    @cached_property
    def rounds(self) -> list[int]:
        """Those that attacks replay from a saved state."""
        replayed = any(a.goal in ("reconstruction", *_PROBE_GOALS) for a in self.attacks)
        return self.plan.victims.round_numbers(self.variant.setup.train.rounds) if replayed else []

    @cached_property
    def _reconstruction_attacks(self) -> list[Attack]:
        return [attack for attack in self.attacks if attack.goal == "reconstruction"]

    @cached_property
    def _client_sizes(self) -> dict[int, list[int]]:
        return {seed: job.arguments[1].honest_client_sizes for seed, job in self.trainings.items()}

    @cached_property
    def victims(self) -> VictimSettings:
        sizes = {size for sizes in self._client_sizes.values() for size in sizes if size}
        if not (sizes and self._reconstruction_attacks):
            return self.plan.victims
        return extend_bands(self.plan.victims, sizes)

    def describe_extended_bands(self) -> str | None:
        if self.victims == self.plan.victims:
            return None
        requested = [band for band, count in self.plan.victims.bands.items() if count]
        added = [band for band in self.bands if band not in requested]
        return (
            f"No client has {' or '.join(requested)} records, as victims.bands asks. The attacks "
            f"take clients with {' and '.join(added)} records instead, and subsets of their "
            "records as labelled probes."
        )

    @property
    def bands(self) -> list[str]:
        return [band for band, count in self.victims.bands.items() if count]

    @cached_property
    def screenings(self) -> list[Job]:
        """For each seed, the search for uploads that were less protected than those attacked."""
        if not (self.rounds and self.variant.setup.defense):
            return []
        return [
            self.planner.plan_screening(self.variant, training, self.victims)
            for training in self.trainings.values()
        ]

    def list_checks(self) -> list[Job]:
        """Raises for data that the attacks cannot use."""
        if self.rounds or any(attack.requirements.auxiliary_records for attack in self.attacks):
            require_aux(self.data)
        # Membership sampling and label noise can change each training's client count.
        trainings = [*self.trainings.values(), *self._shadows]
        smallest = min(
            (job.arguments for job in trainings), key=lambda arguments: len(arguments[1].clients)
        )
        sizes = {len(rows) for job in trainings for rows in job.arguments[1].clients}
        if self._reconstruction_attacks and self.victims.subsets:
            sizes |= {band_limits(band)[0] for band in self.bands}
        return [self.planner.plan_check(self.variant, smallest[1], smallest[2], sizes)]

    @cached_property
    def trainings(self) -> dict[int, Job]:
        """By seed. Each keeps its states even with no attack, so adding one trains nothing."""
        train = self.variant.setup.train
        has_uploads = train.optimizer != "centralized"
        kept = self.plan.victims.round_numbers(train.rounds) if has_uploads else []
        return {
            seed: self.planner.plan_training(
                self.variant, self._build_training_data(seed), seed, kept
            )
            for seed in self.plan.seeds
        }

    def list_jobs(self) -> list[Job]:
        """Those whose results are reported. Shadows and studies come as their inputs."""
        return [*self.trainings.values(), *self.screenings, *(job for *_, job in self.attack_jobs)]

    @cached_property
    def attack_jobs(self) -> list[tuple[Attack, int, Job]]:
        """Each with its attack, and the round that it reads or reads up to."""
        return [*self._plan_inferences(), *self._plan_reconstructions(), *self._plan_worst_cases()]

    @cached_property
    def _candidates(self) -> Candidates | None:
        unit = self.variant.setup.membership
        return build_candidates(self.data, unit) if unit else None

    def _build_training_data(self, seed: int) -> Dataset:
        if self._candidates:
            return self._select_members(draw_membership_mask(self._candidates, seed))
        return apply_data_corruptions(self.variant.setup, self.data, seed)

    def _select_members(self, members: np.ndarray) -> Dataset:
        assert self._candidates
        return select_members(self.data, self._candidates, members)[0]

    @cached_property
    def _shadows(self) -> list[Job]:
        """Shared by all seeds and attacks."""
        if not self._candidates:
            return []
        count = max((attack.shadow_model_count for attack in self.attacks), default=0)
        return [
            self.planner.plan_training(
                self.variant,
                self._select_members(draw_shadow_membership_mask(self._candidates, n)),
                ATTACKERS_SEED + n,
                [],
            )
            for n in range(count)
        ]

    def _plan_inferences(self) -> Iterator[tuple[Attack, int, Job]]:
        last_round = self.variant.setup.train.rounds
        for attack, (index, training) in product(self.attacks, enumerate(self.trainings.values())):
            plan = partial(self.planner.plan_attack, self.variant, attack)
            if attack.goal in _PROBE_GOALS:
                yield attack, self.rounds[-1], plan(training.arguments[1], [training], self.rounds)
            elif attack.goal == "membership":
                shadows = self._shadows[: attack.shadow_model_count]
                yield attack, last_round, plan(self.data, [training, *shadows])
            elif attack.goal == "canary" and index == 0:
                # One run, so that all checks share one chance of a false alarm.
                yield attack, last_round, plan(training.arguments[1], [training])

    def _plan_reconstructions(self) -> Iterator[tuple[Attack, int, Job]]:
        runs = [
            (Schedule(len(sizes), self.variant.setup.train, seed), sizes)
            for seed, sizes in self._client_sizes.items()
        ]
        attacks = self._reconstruction_attacks
        for round_number in self.rounds if attacks else []:
            victims = choose_victims(runs, round_number, self.victims)
            for seed, attack in product(victims, attacks):
                if selected := limit_victims(victims[seed], attack.bands):
                    job = self._plan_replay(attack, self.trainings[seed], round_number, selected)
                    yield attack, round_number, job

    def _plan_worst_cases(self) -> Iterator[tuple[Attack, int, Job]]:
        attacks = self._reconstruction_attacks
        # Some attack must take the worst cases of every band.
        has_unlimited = any(attack.bands is None for attack in attacks)
        for screening, attack in product(self.screenings, attacks):
            bands = attack.bands if has_unlimited else None
            yield attack, WORST_CASE_ROUND, self._plan_replay(attack, screening, bands)

    def _plan_replay(self, attack: Attack, source: Job, *extra: object) -> Job:
        inputs = [source, self.planner.plan_prior_fitting(attack, self.data)]
        return self.planner.plan_attack(self.variant, attack, source.arguments[1], inputs, *extra)


def apply_data_corruptions(setup: ExperimentConfig, data: Dataset, seed: int) -> Dataset:
    return poison_dataset(apply_noise(data, setup.noise, seed), setup.poisoning, seed)


def require_aux(data: Dataset) -> None:
    for name, lengths in data.open().lengths.items():
        if not lengths[data.aux].any():
            raise InputError(
                f"Attacks and their baselines need auxiliary records with {name!r}, and there are "
                "none. Raise data.aux_fraction, or mark some rows as `aux` in a split column."
            )
