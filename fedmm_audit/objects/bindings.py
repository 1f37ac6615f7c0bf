"""From stored records back to the arguments that a module's owner passes."""

from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from fedmm_audit.objects.items import POSITIONAL
from fedmm_audit.tracing.inputs import Tensors

ATTENTION_MASK = "attention_mask"
TOKEN_TYPE_IDS = "token_type_ids"


@dataclass(frozen=True)
class InputBinding:
    """Inverts the encoding of one input. `restore_input` applies the fields in their order."""

    key: str
    modality: str
    scale: Tensor | None = None
    offset: Tensor | None = None
    moves_axis: bool = False
    """Whether a stored record's first axis is the owner's last."""
    shape: tuple[int, ...] | None = None
    """The owner's, if its rank differs."""

    def restore_input(self, inputs: Tensors) -> Tensor:
        values = inputs[self.modality]
        if self.key in (ATTENTION_MASK, TOKEN_TYPE_IDS):
            positions = torch.arange(values.shape[1], device=values.device)
            is_token = positions < inputs[f"{self.modality}_length"][:, None]
            return is_token.long() * (self.key == ATTENTION_MASK)
        if self.scale is not None and self.offset is not None:
            values = values * self.scale.to(values.device) + self.offset.to(values.device)
        if self.moves_axis:
            values = values.movedim(1, -1).contiguous()
        return values if self.shape is None else values.reshape(len(values), *self.shape)


def bind_arguments(bindings: list[InputBinding], inputs: Tensors) -> tuple[tuple, dict[str, Any]]:
    arguments = {binding.key: binding.restore_input(inputs) for binding in bindings}
    return ((arguments[POSITIONAL],), {}) if POSITIONAL in arguments else ((), arguments)
