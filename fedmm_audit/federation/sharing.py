"""Which weights are shared: all, or only the head, while each client keeps a local backbone."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from fedmm_audit.config.training import TrainSettings
from fedmm_audit.federation.state import State
from fedmm_audit.layout import Layout
from fedmm_audit.target.audit_target import AuditTarget


class Head:
    """The location of a model's last trainable layer in its flat weights."""

    def __init__(self, model: AuditTarget) -> None:
        self.model_layout = model.layout
        self.layout = Layout({name: model.layout.shapes[name] for name in model.last_layer})
        self.spans = [model.layout.slices[name] for name in model.last_layer]

    def take(self, flat: Tensor) -> Tensor:
        return torch.cat([flat[..., span] for span in self.spans], dim=-1)

    def put(self, head: Tensor, flat: Tensor | None = None) -> Tensor:
        """A copy of `flat`, by default of zeros, with this head."""
        result = (
            head.new_zeros(*head.shape[:-1], self.model_layout.size)
            if flat is None
            else flat.clone()
        )
        for span, part in zip(self.spans, head.split(self.layout.sizes, dim=-1), strict=True):
            result[..., span] = part
        return result


@dataclass(frozen=True)
class FullSharing:
    layout: Layout
    """The layout of the shared weights."""

    def starts(self, state: State, clients: Sequence[int], received: Tensor) -> Tensor:
        """The weights that clients train from and predict with: one vector, or a row for each."""
        return received

    def split_update(self, start: Tensor, update: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        """Return the shared part of `update`, and the client's local state."""
        return update, {}

    def expand_update(self, sent: Tensor) -> Tensor:
        """Expand `sent` to an update of the whole model."""
        return sent


@dataclass(frozen=True)
class HeadSharing(FullSharing):
    """The server's backbone keeps its initial weights, from which every client starts."""

    head: Head

    def starts(self, state: State, clients: Sequence[int], received: Tensor) -> Tensor:
        client_weights = [
            state.clients.get((c, "body"), {}).get("weights", received) for c in clients
        ]
        return self.head.put(self.head.take(received), torch.stack(client_weights))

    def split_update(self, start: Tensor, update: Tensor) -> tuple[Tensor, dict[str, Tensor]]:
        return self.head.take(update), {"weights": start + update}

    def expand_update(self, sent: Tensor) -> Tensor:
        return self.head.put(sent)


def build_sharing(model: AuditTarget, settings: TrainSettings) -> FullSharing:
    if settings.sharing == "full":
        return FullSharing(model.layout)
    head = Head(model)
    return HeadSharing(head.layout, head)
