"""Choosing each variant's learning rate and clip on auxiliary clients, which no epsilon covers."""

from collections.abc import Iterator
from dataclasses import replace
from itertools import product

import numpy as np

from fedmm_audit.cache import compute_digest
from fedmm_audit.config.base import as_count
from fedmm_audit.config.defenses import PrivacySettings
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.config.scenario import TuneSettings
from fedmm_audit.config.variants import Variant
from fedmm_audit.data.records import Dataset
from fedmm_audit.errors import InputError
from fedmm_audit.jobs import Workers
from fedmm_audit.runner.plan import Planner
from fedmm_audit.scoring.costs import get_metric_sign
from fedmm_audit.streams import derive_rng

_VALIDATION_SHARE = 0.3
_FACTOR = 3.0


def tune_variants(
    variants: list[tuple[Variant, Dataset]],
    settings: TuneSettings,
    seed: int,
    planner: Planner,
    workers: Workers,
) -> list[Variant]:
    """Every variant gets the same number of trials."""
    trials = []
    for variant, data in variants:
        workers.run_jobs("Checking", [check := planner.plan_check(variant, data, seed)])
        noise = planner.read_result(check)["noise_multipliers"]
        public = _public_federation(data)
        candidates = list(_iter_candidates(variant.setup, settings.trials))
        trial_setups = (
            _build_trial_setup(setup, noise, settings, len(data.clients), len(public.clients))
            for setup in candidates
        )
        jobs = [
            planner.plan_training(replace(variant, setup=setup), public, seed, [])
            for setup in trial_setups
        ]
        trials.append((candidates, jobs))
    workers.run_jobs("Tuning", [job for _, jobs in trials for job in jobs])

    tuned = []
    for (variant, data), (candidates, jobs) in zip(variants, trials, strict=True):
        best_index = _select_best_trial(
            [planner.read_result(job) for job in jobs], data.schema.metric
        )
        tuned.append(replace(variant, setup=candidates[best_index]))
    return tuned


def get_tuned_values(setup: ExperimentConfig) -> dict[str, float]:
    """The settings that tuning chooses, by key."""
    rate = _get_rate_key(setup)
    clips = {
        f"defense.{p.name}.clip": clip for p in setup.defense if (clip := getattr(p, "clip", None))
    }
    return {f"train.{rate}": getattr(setup.train, rate)} | clips


def _get_rate_key(setup: ExperimentConfig) -> str:
    # Under FedOpt a larger client rate would dominate fixed noise, and weaken the defense.
    return "server_lr" if setup.train.optimizer == "fedopt" else "lr"


def _iter_candidates(setup: ExperimentConfig, trials: int) -> Iterator[ExperimentConfig]:
    """The points of a grid around the given settings, nearest first."""
    has_clip, rate = len(get_tuned_values(setup)) > 1, _get_rate_key(setup)
    powers = range(-trials, trials + 1)
    grid = product(powers, powers) if has_clip else ((power / 2, 0) for power in powers)
    for rate_exponent, clip_exponent in sorted(grid, key=lambda point: np.hypot(*point))[:trials]:
        train = setup.train.model_copy(
            update={rate: _scale_value(getattr(setup.train, rate), rate_exponent)}
        )
        defense = tuple(
            component.model_copy(update={"clip": _scale_value(clip, clip_exponent)})
            if (clip := getattr(component, "clip", None))
            else component
            for component in setup.defense
        )
        yield setup.model_copy(update={"train": train, "defense": defense})


def _scale_value(value: float, power: float) -> float:
    return float(f"{value * _FACTOR**power:.2g}") if power else value


def _public_federation(data: Dataset) -> Dataset:
    """Auxiliary clients to train, and others to validate on instead of test data."""
    if len(data.aux_clients) < 2:
        raise InputError("tune needs at least two auxiliary clients. Raise data.aux_fraction.")
    order = derive_rng(0, "tuning split").permutation(len(data.aux_clients))
    validation_count = max(1, round(_VALIDATION_SHARE * len(order)))
    validation = np.concatenate([data.aux_clients[index] for index in order[:validation_count]])
    clients = tuple(data.aux_clients[index] for index in order[validation_count:])
    return replace(
        data,
        clients=clients,
        original_clients=data.clients,
        dev=validation[:0],
        test=validation,
        digest=compute_digest("public", data.digest),
    )


def _build_trial_setup(
    setup: ExperimentConfig,
    noise: list[float],
    settings: TuneSettings,
    client_count: int,
    aux_client_count: int,
) -> ExperimentConfig:
    """A trial uses the real run's noise multipliers, despite its higher sampling rate."""
    multipliers = iter(noise)
    defense = tuple(
        component.model_copy(update={"epsilon": None, "noise_multiplier": next(multipliers)})
        if isinstance(component, PrivacySettings)
        else component
        for component in setup.defense
    )
    cohort = min(aux_client_count, as_count(setup.train.clients_per_round, client_count))
    train = setup.train.model_copy(
        update={"rounds": settings.rounds or setup.train.rounds, "clients_per_round": cohort}
    )
    return setup.model_copy(update={"train": train, "defense": defense})


def _select_best_trial(results: list[dict], metric: str) -> int:
    """The best trial, unless the first, with the given settings, is within a standard error."""
    selection_scores = [_compute_selection_score(result, metric) for result in results]
    best = int(np.argmax(selection_scores))
    _, variance = results[best]["utility"].get(metric, (0, 0))
    return (
        0
        if selection_scores[0] >= selection_scores[best] - variance**0.5
        and selection_scores[0] > -np.inf
        else best
    )


def _compute_selection_score(result: dict, metric: str) -> float:
    """The mean over the last quarter of the curve, which is steadier than its last point."""
    scores = [get_metric_sign(metric) * point[metric] for point in result["curve"]]
    if result["diverged_at"]:
        return -np.inf
    return float(np.nan_to_num(np.mean(scores[len(scores) * 3 // 4 :])))
