"""Gradient canaries: each record has a large gradient in exactly one weight."""

from dataclasses import dataclass
from itertools import count

import numpy as np
import torch
from torch import Tensor, nn

from fedmm_audit.data.records import Modality, Records, Schema
from fedmm_audit.layout import Layout
from fedmm_audit.target.audit_target import AuditTarget
from fedmm_audit.tasks.classification import Classification
from fedmm_audit.tasks.task import Lengths, Task
from fedmm_audit.tracing.inputs import ModelDefinition

_POSITION = "position"


@dataclass(frozen=True)
class _CanaryTask(Classification):
    strength: float = 1.0

    compute_logit_gradients = Task.compute_logit_gradients

    def compute_losses(self, logits: Tensor, targets: Tensor, lengths: Lengths) -> Tensor:
        return -self.strength * logits[:, 0]


def build_canary_target(layout: Layout, strength: float) -> AuditTarget:
    """A record's loss is minus `strength` times the weight that the record names. That is a lookup
    in one table, whose kernel clips without a dense gradient for each record."""
    schema = Schema(
        (Modality(_POSITION, "text", "tokens", (1,), ("",) * layout.size),), ("canary",)
    )
    module = nn.Embedding.from_pretrained(torch.zeros(layout.size, 1), freeze=False)
    definition = ModelDefinition(
        module, "canaries", lambda inputs: ((inputs[_POSITION][:, 0],), {})
    )
    target = AuditTarget(definition, _CanaryTask(schema, strength), device=torch.device("cpu"))
    # Defenses see the same vector as the real model's tensors.
    target.layout = layout
    return target


def canary_records(positions: np.ndarray) -> Records:
    """One record for each of these positions in the flat weights."""
    ones = np.ones(len(positions), np.int64)
    return Records({_POSITION: positions[:, None]}, {_POSITION: ones}, np.zeros_like(ones))


def shrink_layout(layout: Layout, size: int) -> Layout:
    """The same tensors with smaller dimensions, and at least `size` weights if `layout` has
    them."""
    smaller = (
        Layout({name: tuple(min(s, 2**k) for s in shape) for name, shape in layout.shapes.items()})
        for k in count(1)
    )
    return next(candidate for candidate in smaller if candidate.size >= min(size, layout.size))
