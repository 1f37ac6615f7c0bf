"""Settings of the built-in defenses, and which stacks of them are sound."""

import os
import shlex
from collections.abc import Sequence
from pathlib import Path
from shutil import which
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import BeforeValidator, Field, model_validator

from fedmm_audit.config.base import (
    ComponentConfig,
    Count,
    CountOrShare,
    NonNegative,
    Positive,
    ShareBelowOne,
)
from fedmm_audit.config.registry import BuiltIn, lazy_method
from fedmm_audit.config.training import TrainSettings
from fedmm_audit.errors import InputError


def _split_command(value: Any) -> Any:
    return shlex.split(value) if isinstance(value, str) else value


class BuiltInDefense(BuiltIn):
    kind = "defenses"
    install = lazy_method("defenses.stack:install_update_defense")
    implementation: ClassVar[str]
    """Its `Defense` in `defenses/`, as `module:Class`, unless it overrides `install`."""


class PruningSettings(BuiltInDefense):
    name: str = "pruning"
    """Zeroes an update's smallest entries."""
    implementation = "pruning:Pruning"
    ratio: ShareBelowOne = 0.9
    """The share of entries set to zero, smallest first."""
    scope: Literal["tensor", "global"] = "tensor"
    """Rank entries within each tensor, or across the whole update."""
    error_feedback: bool = False
    """Add what was pruned to the client's next update."""


class GaussianSettings(BuiltInDefense):
    name: str = "gaussian"
    """Adds Gaussian noise to the update, with no guarantee."""
    implementation = "noise:Gaussian"
    deviation: NonNegative = 0.001
    """The standard deviation of the noise on each entry of the update."""


class LaplaceSettings(GaussianSettings):
    name: str = "laplace"
    """Adds Laplace noise to the update, with no guarantee."""
    implementation = "noise:Laplace"


class ClippingSettings(BuiltInDefense):
    name: str = "clipping"
    """Clips the update's L2 norm."""
    implementation = "clipping:Clipping"
    clip: Positive = 0.05
    """The largest L2 norm of an update."""


class QuantizationSettings(BuiltInDefense):
    name: str = "quantization"
    """Rounds each entry to a few bits."""
    implementation = "quantization:Quantization"
    bits: Annotated[int, Field(ge=2, le=16)] = 4
    """Bits per entry. Each tensor is rounded at random between its extremes."""


class SignSettings(BuiltInDefense):
    name: str = "sign"
    """Sends each entry's sign, and each tensor's mean size."""
    implementation = "quantization:Sign"


class CommandSettings(BuiltInDefense):
    name: str = "command"
    """Your own defense, as a program that reads and writes safetensors."""
    implementation = "command:Command"
    run: Annotated[tuple[str, ...], BeforeValidator(_split_command), Field(min_length=1)]
    """The program and its arguments. The paths of its input and its output are added."""
    timeout: Positive = 60.0
    """Seconds that one call may take."""

    @property
    def files(self) -> list[Path]:
        """The program, and those arguments that are files."""
        paths = map(Path, (which(self.run[0]) or "", *self.run[1:]))
        return [path for path in paths if os.path.isfile(path)]  # noqa: PTH113 (any text may come)

    @model_validator(mode="after")
    def _check_program_exists(self) -> Self:
        if not which(self.run[0]):
            raise ValueError(f"the program {self.run[0]!r} was not found, or is not executable")
        return self


class PrivacySettings(BuiltInDefense):
    epsilon: Positive | None = None
    """The budget over all rounds, to which the noise is calibrated."""
    noise_multiplier: NonNegative | None = None
    """The noise's deviation over the clipping norm, in place of `epsilon`."""
    delta: Annotated[float, Field(gt=0, lt=1)] | None = None
    """The delta at which epsilon is stated. By default the lesser of 1e-5 and 0.1 divided by the
    number of protected units in the federation."""
    clip: Positive = 1.0
    """The largest L2 norm of one protected unit's contribution."""

    def get_delta(self, unit_count: int) -> float:
        # Publishing one unit at random satisfies a delta of 1 / unit_count, so stay well below it.
        return self.delta or min(1e-5, 1 / (10 * unit_count))

    @model_validator(mode="after")
    def _check_single_budget(self) -> Self:
        if (self.epsilon is None) == (self.noise_multiplier is None):
            raise ValueError("give either epsilon or noise_multiplier, and not both")
        return self


class DpSgdSettings(PrivacySettings):
    name: str = "dp_sgd"
    """Differential privacy for records or subjects, by clipping and noise in each local step."""
    install = lazy_method("defenses.stack:install_dp_sgd")
    unit: Literal["record", "subject"] = "record"
    """What is sampled, clipped and protected."""
    client_size: Count | None = None
    """A public number of units per client, which sets the sampling rate, the steps and the
    divisor. By default the mean over the auxiliary clients, or else one batch."""


class DpFedAvgSettings(PrivacySettings):
    name: str = "dp_fedavg"
    """Differential privacy for clients, by clipping and noise on whole updates."""
    install = lazy_method("defenses.stack:install_dp_fedavg")
    noise: Literal["clients", "shared", "server"] = "clients"
    """Who adds the noise: each client in full, each a share under `secagg`, or the server."""
    colluders: Annotated[int, Field(ge=0)] = 0
    """With shared noise, how many clients may tell the server their share."""


class SecAggSettings(BuiltInDefense):
    name: str = "secagg"
    """Secure aggregation: the server sees only a cohort's sum."""
    install = lazy_method("defenses.stack:install_secagg")
    threshold: CountOrShare = 0.66
    """The minimum number of clients whose sum may be revealed: a count, or a share of those chosen,
    rounded up."""
    range: Positive = 8.0
    """Entries saturate beyond plus or minus this."""
    backend: Literal["masking", "crypten"] = "masking"
    """Pairwise masks, or secret shares among CrypTen's servers."""
    bind_model: bool = False
    """Derive keys from the model's hash too, so a round aborts if clients' models differ."""

    @model_validator(mode="after")
    def _check_binding_backend(self) -> Self:
        if self.bind_model and self.backend != "masking":
            raise ValueError("bind_model binds masks, which only the masking backend has")
        return self


def check_stack(stack: Sequence[ComponentConfig], train: TrainSettings) -> None:
    """Refuse an order that voids a guarantee, or parts that cannot work together."""
    if reason := _find_stack_error(stack, train):
        raise InputError(f"defense [{', '.join(part.name for part in stack)}]: {reason}")


def _find_stack_error(stack: Sequence[ComponentConfig], train: TrainSettings) -> str | None:
    names = [part.name for part in stack]
    if stack and train.optimizer == "centralized":
        return "centralized training sends no updates to defend. Choose another train.optimizer."
    if len(set(names)) < len(names):
        return "a defense may appear only once in a stack."
    if "secagg" in names[:-1]:
        return "secagg must come last, because masks cancel only if nothing changes them."
    if (robust := train.aggregator.name) != "mean":
        if "secagg" in names:
            return f"the aggregator {robust} needs each update, and secagg shows only their sum."
        if any(
            getattr(part, "noise", "clients") != "clients"
            for part in stack
            if part.name == "dp_fedavg"
        ):
            return f"one client can move {robust} further than a sum, so noise on it voids epsilon."
    if "dp_sgd" in names[1:]:
        return "dp_sgd must come first, because it acts in training, before there is an update."
    if late := [part.name for part in stack[1:] if getattr(part, "training_hooks", set)()]:
        return f"{late[0]} acts in training, so it must come first, and cannot join dp_sgd."
    if "dp_sgd" in names and train.optimizer == "fedrs":
        return (
            "under fedrs one record's label changes every other record's gradient, "
            "so clipping would not bound its influence."
        )
    if "dp_fedavg" in names and train.optimizer == "scaffold":
        return (
            "scaffold's control variates would reveal each client's number of steps, and its "
            "update before shared or server noise is complete. Choose another train.optimizer."
        )
    for position, part in enumerate(stack):
        if not isinstance(part, DpFedAvgSettings) or part.noise == "clients":
            continue
        if later := [name for name in names[position + 1 :] if name != "secagg"]:
            return (
                f"{later[0]} would change the update after it is clipped but before the noise is "
                f"complete, which voids epsilon. Put {later[0]} before dp_fedavg."
            )
        if part.noise == "shared" and "secagg" not in names:
            return "one share of the noise is not private alone. Add secagg after dp_fedavg."
    return None
