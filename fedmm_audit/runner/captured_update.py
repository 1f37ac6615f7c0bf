"""A client's update as the difference of two sets of saved weights, with its rounding error."""

from dataclasses import dataclass
from typing import Self

import torch
from torch import Tensor

from fedmm_audit.config.captured import Pair
from fedmm_audit.config.experiment import ExperimentConfig
from fedmm_audit.data.records import Dataset
from fedmm_audit.errors import InputError
from fedmm_audit.target.audit_target import AuditTarget
from fedmm_audit.target.factory import build_target
from fedmm_audit.weight_files import Weights, read_weights

_MIN_SHARE_OF_A_CHANGE = 1e-6
"""Keeps a bound that excludes zero from rounding to it."""


@dataclass(frozen=True)
class CapturedUpdate:
    model: AuditTarget
    """With its frozen tensors as the client received them."""
    saved_dtype: torch.dtype
    """The narrowest dtype that holds all trained weights after the round."""
    before: Tensor
    update: Tensor
    storage_error: Tensor
    """The maximum error of each entry of `update` from saving the weights."""
    is_exact_start: Tensor
    """Where `before` fits the format of the weights after, so that rounding kept the sign."""

    @classmethod
    def from_weights(cls, model: AuditTarget, before: Weights, after: Weights) -> Self:
        names = model.layout.shapes
        dtype = _infer_dtype(torch.cat([after[name].flatten() for name in names]))
        tensors = [_subtract_saved(before[name], after[name]) for name in names]
        return cls(model, dtype, *map(torch.cat, zip(*tensors, strict=True)))

    def compute_rounding_bounds(self, step_count: int, dtype: str) -> tuple[Tensor, Tensor]:
        """How far the exact update may lie below and above `update`, if the client took
        `step_count` steps on weights of `dtype`."""
        magnitudes = torch.maximum(self.before.abs(), (self.before + self.update).abs())
        # A step with decoupled weight decay rounds twice, each time by half a spacing.
        step_error = _compute_spacing(magnitudes, getattr(torch, dtype))
        error = self.storage_error + step_count * step_error
        # Rounding is monotonic, so a weight that changed did move in that direction.
        inward = torch.minimum(error, (1 - _MIN_SHARE_OF_A_CHANGE) * self.update.abs())
        below = torch.where(self.is_exact_start & (self.update > 0), inward, error)
        above = torch.where(self.is_exact_start & (self.update < 0), inward, error)
        return below, above


def read_captured_update(setup: ExperimentConfig, data: Dataset, pair: Pair) -> CapturedUpdate:
    model = build_target(data.schema, setup.model)
    expected = model.module.state_dict(keep_vars=True)
    buffers = set(model.layout.buffer_names)
    required = model.layout.shapes.keys() - buffers
    before, after = (read_weights(path, expected, required) for path in (pair.before, pair.after))
    if not buffers <= before.keys() & after.keys():
        # The files hold the trainable tensors alone, so the client kept its buffers.
        model = build_target(data.schema, setup.model.model_copy(update={"buffers": "local"}))
    model.module.load_state_dict(before, strict=False)
    for name, parameter in model.module.named_parameters():
        if name in after and not parameter.requires_grad:
            received = parameter.detach().to(after[name])
            if not (received.equal(after[name]) or _is_rounded(received, after[name])):
                raise InputError(f"{name} changed in {pair.after}, but {model.name} freezes it.")
    captured = CapturedUpdate.from_weights(model, before, after)
    if not captured.update.any():
        raise InputError(
            f"{pair.before} and {pair.after} hold the same weights. Copy them before training, "
            "since a state_dict shares its memory with the model."
        )
    if not captured.update.isfinite().all():
        raise InputError(f"The difference of {pair.after} and {pair.before} is not finite.")
    return captured


def _subtract_saved(before: Tensor, after: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """One tensor's share of each vector in `CapturedUpdate`."""
    start = before.flatten().double()
    end = after.flatten().double()
    dtype = _infer_dtype(end)
    # The client may have started from weights that only the file rounds.
    error = (_compute_spacing(start, dtype) + _compute_spacing(end, dtype)) / 2
    return start.float(), (end - start).float(), error.float(), start.to(dtype) == start


def _is_rounded(exact: Tensor, saved: Tensor) -> bool:
    return bool((exact.to(_infer_dtype(saved)) == saved).all())


def _infer_dtype(values: Tensor) -> torch.dtype:
    """From the values, since NumPy and Flower need bfloat16 weights cast back to float32."""
    for dtype in (torch.bfloat16, torch.float16):
        if (values.to(dtype) == values).all():
            return dtype
    return torch.float32


def _compute_spacing(values: Tensor, dtype: torch.dtype) -> Tensor:
    """The distance between neighbouring numbers of `dtype` at each value."""
    limits = torch.finfo(dtype)
    return values.abs().clamp(min=limits.smallest_normal).log2().floor().exp2() * limits.eps
