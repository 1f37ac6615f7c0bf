"""Checks a GPU's arithmetic against the CPU's before a run depends on it."""

import warnings
from collections.abc import Callable
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedmm_audit import devices
from fedmm_audit.config.defenses import DpSgdSettings
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.records import Dataset
from fedmm_audit.errors import RunError
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.gradients.batch import Batch, gather_batch
from fedmm_audit.runner.assemble import assemble, build_initial_model
from fedmm_audit.streams import derive_rng
from fedmm_audit.target.audit_target import AuditTarget

_RECORD_COUNT = 4
_MAX_REPLAYED_CLIENTS = 8
_KERNEL_TOLERANCE = 2e-5
"""Between the relative errors of float32 (below 1e-6) and TF32 (3e-4)."""
_LOGIT_TOLERANCE = 1e-3
_GRADIENT_TOLERANCE = 5e-2
"""Rounding can flip a ReLU or a max-pooling index, which changes a gradient but hardly a logit."""


def check_device(config: ExperimentConfig, data: Dataset, seed: int) -> None:
    """Raises `RunError` if the current device disagrees with the CPU, or a round on it does not
    repeat bit for bit. Does nothing on the CPU."""
    check_gradients(lambda: build_initial_model(config, data, seed), data)
    # Centralized training has no client updates, so no attack replays its rounds.
    if devices.current().type != "cpu" and config.train.optimizer != "centralized":
        _check_round_replay(config, data, seed)


def check_gradients(build_model: Callable[[], AuditTarget], data: Dataset) -> None:
    """The part of `check_device` that compares the current device with the CPU."""
    if devices.current().type == "cpu":
        return
    # Built first, since importing a user's module can change PyTorch's precision settings.
    model = build_model()
    _check_kernel_precision()
    with devices.use_cpu():
        cpu_model = build_model()
    records = data.open()
    rows = [np.concatenate(data.clients)[:_RECORD_COUNT]]
    replay_batch = gather_batch(data.schema, records, rows)
    training_batch = model.build_training_batch(records, rows, [derive_rng(0, "device check")])
    # Without seeds, a module that draws random numbers gives different results on each call.
    training_batch = replace(training_batch, seeds=())
    for quantity, compute, batch, tolerance in (
        ("the logits", _compute_logits, replay_batch, _LOGIT_TOLERANCE),
        ("a training step's gradient", _compute_gradient, training_batch, _GRADIENT_TOLERANCE),
        ("a replayed step's gradient", _compute_replay_gradient, replay_batch, _GRADIENT_TOLERANCE),
    ):
        expected = compute(cpu_model, batch)
        # Skip a result that is NaN or random, since devices have different generators.
        if torch.equal(expected, compute(cpu_model, batch)):
            _check_agreement(quantity, compute(model, batch), expected, tolerance)


def _check_kernel_precision() -> None:
    """A small model's logits can hide TF32, which still corrupts the analytic attacks."""
    values = torch.randn(64, 64, 8, 8, generator=torch.Generator().manual_seed(0))
    kernels: dict[str, Callable[[Tensor], Tensor]] = {
        "a float32 matrix product": lambda x: x.flatten(1) @ x.view(-1, 64),
        "a float32 convolution": lambda x: functional.conv2d(x, x[..., :3, :3]),
    }
    for quantity, kernel in kernels.items():
        actual = kernel(values.to(devices.current()))
        cause = "TF32 or another reduced precision is enabled. Check the model's imports."
        _check_agreement(quantity, actual, kernel(values.double()), _KERNEL_TOLERANCE, cause)


def _get_weights(model: AuditTarget) -> Tensor:
    return model.initial_weights[None].to(model.function.device)


@torch.no_grad()
def _compute_logits(model: AuditTarget, batch: Batch) -> Tensor:
    weights = model.layout.split(_get_weights(model)[0])
    return model.autograd.compute_logits(weights, batch.select_model(0))


def _compute_gradient(model: AuditTarget, batch: Batch) -> Tensor:
    return model.compute_gradients(_get_weights(model), batch)


def _compute_replay_gradient(model: AuditTarget, batch: Batch) -> Tensor:
    """Gradient inversion replays a step with other kernels, which have second derivatives."""
    return model.compute_gradients(_get_weights(model), batch, create_graph=True).detach()


def _check_agreement(
    quantity: str,
    actual: Tensor,
    expected: Tensor,
    tolerance: float,
    cause: str = "The model has a device-dependent branch, autocast or a faulty kernel.",
) -> None:
    difference = (actual.cpu().double() - expected).norm()
    scale = expected.double().norm()
    if not difference <= tolerance * scale:
        raise RunError(
            f"device={devices.current().type} and the CPU disagree on {quantity}: the relative "
            f"error is {difference / scale:.1e}, and the tolerance is {tolerance:.0e}. {cause} "
            "Use device=cpu to run without the GPU."
        )


def _check_round_replay(config: ExperimentConfig, data: Dataset, seed: int) -> None:
    # Other defenses run on the CPU, and pruning or quantization would mask a difference.
    defenses = tuple(defense for defense in config.defense if isinstance(defense, DpSgdSettings))
    config = config.model_copy(update={"defense": defenses})
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        trained = _run_first_round(config, data, seed)
        replayed = _run_first_round(config, data, seed)
    differs = ~torch.isclose(replayed, trained, rtol=0, atol=0, equal_nan=True)
    if differs.any():
        messages = (str(warning.message).partition(", but")[0] for warning in caught)
        cause = next(
            (message for message in messages if "deterministic" in message),
            "The model uses a nondeterministic kernel or an unseeded generator",
        )
        raise RunError(
            f"On device={devices.current().type}, a replayed round differs from the trained one "
            f"in {int(differs.sum())} of {differs.numel()} values, so attacks would see other "
            f"updates than the run's. {cause}. Use device=cpu to run without the GPU."
        )


def _run_first_round(config: ExperimentConfig, data: Dataset, seed: int) -> Tensor:
    """Returns the new weights and the updates. Rebuilds the federation, as an attack job does."""
    with assemble(config, data, seed) as (federation, schedule):
        clients = schedule.permute_clients(1)[: min(schedule.cohort_size, _MAX_REPLAYED_CLIENTS)]
        outcome = federation.run_round(federation.initial_state(), Cohort(tuple(clients.tolist())))
    updates = [upload.update for upload in outcome.observation.uploads]
    return torch.cat([outcome.state.weights, *updates])
