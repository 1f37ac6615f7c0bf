"""Checks that the described training reproduces a captured update, and otherwise finds out why."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from itertools import product, takewhile
from time import process_time
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fedmm_audit.config.captured import Pair
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.records import Dataset
from fedmm_audit.errors import InputError
from fedmm_audit.federation.local import count_steps
from fedmm_audit.federation.round import Federation
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.runner.assemble import assemble
from fedmm_audit.runner.captured_update import CapturedUpdate

type Overrides = dict[str, Any]
"""Values by their keys in `train`, and `training_dtype`."""

_SIMULATION_COUNT = 6
_MAX_SPREADS = 2.0
_TOLERANCE = 0.02
_MAX_NORM_RATIO = 1.25
_MIN_ROUNDED_COSINE = 0.5
_MIN_REPEATED_COSINE = 0.4
_SEARCH_TIMEOUT_SECONDS = 60
_VERIFIED_CANDIDATE_COUNT = 3
_RATE_ITERATIONS = 4
_STEP_COUNTS = (1, 2, 3, 4, 5, 10)
_OPTIMIZERS: tuple[Overrides, ...] = (
    {"local_optimizer": "sgd", "momentum": 0.0},
    {"local_optimizer": "sgd", "momentum": 0.9},
    {"local_optimizer": "adam"},
    {"local_optimizer": "adamw", "weight_decay": 0.01},
)


def simulate_update(
    federation: Federation, before: Tensor, client: int, round_number: int, seed: int
) -> Tensor:
    state = replace(federation.initial_state(), weights=before, round=round_number)
    outcome = replace(federation, seed=seed).run_round(state, Cohort((client,)))
    return outcome.observation.uploads[0].update


class _Candidate(NamedTuple):
    residual: float
    overrides: Overrides


@dataclass(frozen=True)
class UpdateCheck:
    setup: ExperimentConfig
    data: Dataset
    pair: Pair
    client: int
    captured: CapturedUpdate

    def require_match(self) -> None:
        if self._is_reproduced({}):
            return
        update = self._parameter_update
        simulated = self._simulate_parameters({})
        raise InputError(
            f"Training as described on the {self._record_count} records of the client "
            f"{self.pair.client!r} does not give the update in {self.pair.after}: their cosine is "
            f"{torch.cosine_similarity(update, simulated, 0):.3f}, and the captured one is "
            f"{update.norm() / simulated.norm():.3g} times as long. {self._diagnose()}"
        )

    @property
    def _record_count(self) -> int:
        return len(self.data.clients[self.client])

    @property
    def _parameter_count(self) -> int:
        return self.captured.model.layout.parameter_count

    @property
    def _parameter_update(self) -> Tensor:
        return self.captured.update[: self._parameter_count]

    def _simulate_parameters(self, overrides: Overrides) -> Tensor:
        return self._simulate(overrides, 1)[0][0, : self._parameter_count]

    def _simulate(self, overrides: Overrides, count: int) -> tuple[Tensor, tuple[Tensor, Tensor]]:
        """Return `count` updates as rows, and the captured update's bounds under `overrides`."""
        assert self.setup.captured
        captured, changes = self.captured, dict(overrides)
        dtype = changes.pop("training_dtype", self.setup.captured.training_dtype)
        train = self.setup.train.model_copy(update=changes)
        setup = self.setup.model_copy(update={"train": train})
        with assemble(setup, self.data, 0, captured.model) as (federation, _):
            updates = [
                simulate_update(federation, captured.before, self.client, self.pair.round, seed)
                for seed in range(count)
            ]
            step_count = federation.pipeline.fixed_steps or count_steps(self._record_count, train)
        below, above = captured.compute_rounding_bounds(step_count, dtype)
        return torch.stack(updates), (captured.update - below, captured.update + above)

    def _is_reproduced(self, overrides: Overrides) -> bool:
        """Parameters and buffers are compared apart, since either could hide the other."""
        updates, bounds = self._simulate(overrides, _SIMULATION_COUNT)
        sections = (x.tensor_split([self._parameter_count], -1) for x in (updates, *bounds))
        return all(self._is_near(overrides, *section) for section in zip(*sections, strict=True))

    def _is_near(self, overrides: Overrides, updates: Tensor, low: Tensor, high: Tensor) -> bool:
        mean = updates.mean(0)
        # Adam turns rounding errors in a few gradients near zero into full steps, which would
        # dominate the L2 norm.
        optimizer = overrides.get("local_optimizer", self.setup.train.local_optimizer)
        order = 2 if optimizer == "sgd" else 1
        # Dropout, batch order and a defense's noise make any two trainings differ by this much.
        spread = (updates - mean).norm(order, dim=1).max()
        residual = (mean - mean.clamp(low, high)).norm(order)
        is_near = residual <= _MAX_SPREADS * spread + _TOLERANCE * mean.norm(order)
        # An update without the described noise lies well within the spread, but is too short.
        shortest, longest = updates.norm(dim=1).aminmax()
        min_norm = shortest * (shortest / longest).nan_to_num() ** 2 / _MAX_NORM_RATIO
        is_long_enough = torch.maximum(-low, high).norm() >= min_norm
        return bool(is_near and is_long_enough)

    def _diagnose(self) -> str:
        first, second = self._simulate({}, 2)[0][:, : self._parameter_count]
        if torch.cosine_similarity(first, second, 0) < _MIN_REPEATED_COSINE:
            # Wrong settings would then fit too.
            return (
                "Two such trainings differ too much to identify the cause. Check the model's "
                "dropout, `train`, and that `defense` describes what the client did."
            )
        deadline = process_time() + _SEARCH_TIMEOUT_SECONDS
        # Half precision widens the bounds until other causes fit too, so those come first.
        stages = (self._iter_single_causes(), self._iter_combined_causes(), self._iter_precisions())
        for stage in stages:
            trials = takewhile(lambda _: process_time() < deadline, stage)
            candidates = sorted(map(self._score_candidate, trials), key=lambda c: c.residual)
            for _, overrides in candidates[:_VERIFIED_CANDIDATE_COUNT]:
                if self._is_reproduced(overrides):
                    return f"It is reproduced with {self._format_overrides(overrides)}."
        return (
            "None of the optimizers, learning rates, step counts and precisions tried reproduces "
            "it. Check the records, their preprocessing, the order of the classes, the loss, "
            "the source of frozen weights, and that `defense` describes what the client did."
        )

    def _score_candidate(self, overrides: Overrides) -> _Candidate:
        simulated = self._simulate_parameters(overrides)
        residual = (simulated - self._parameter_update).norm().nan_to_num(torch.inf)
        return _Candidate(float(residual), overrides)

    def _iter_single_causes(self) -> Iterator[Overrides]:
        yield self._fit_learning_rate({})
        yield from _OPTIMIZERS
        yield from self._list_step_overrides()

    def _iter_combined_causes(self) -> Iterator[Overrides]:
        for steps, optimizer in product([{}, *self._list_step_overrides()], _OPTIMIZERS):
            yield self._fit_learning_rate(optimizer | steps)

    def _iter_precisions(self) -> Iterator[Overrides]:
        simulated = self._simulate_parameters({})
        cosine = torch.cosine_similarity(self._parameter_update, simulated, 0)
        if self.captured.saved_dtype != torch.float32 and cosine > _MIN_ROUNDED_COSINE:
            yield {"training_dtype": str(self.captured.saved_dtype).removeprefix("torch.")}

    def _list_step_overrides(self) -> list[Overrides]:
        train = self.setup.train
        key = "local_steps" if train.local_steps else "epochs"
        overrides: list[Overrides] = [{key: n} for n in _STEP_COUNTS if n != getattr(train, key)]
        batch_sizes = {min(size, self._record_count) for size in (1, 8, 16, 32, 64, 128)}
        batch_sizes.discard(min(train.batch_size, self._record_count))
        return overrides + [{"batch_size": size} for size in sorted(batch_sizes, reverse=True)]

    def _fit_learning_rate(self, overrides: Overrides) -> Overrides:
        """Match the norms. Several steps are not linear in the rate, so this iterates."""
        lr = self.setup.train.lr
        for _ in range(_RATE_ITERATIONS):
            simulated = self._simulate_parameters(overrides | {"lr": lr})
            ratio = float(self._parameter_update.norm() / simulated.norm())
            if not 0 < ratio < torch.inf or abs(ratio - 1) < _TOLERANCE / 4:
                break
            lr = float(f"{lr * ratio:.3g}")
        return overrides | {"lr": lr}

    def _format_overrides(self, overrides: Overrides) -> str:
        described = self.setup.train.model_dump()
        return " ".join(
            f"{'train' if key in described else 'captured'}.{key}={value}"
            for key, value in overrides.items()
            if value != described.get(key)
        )
