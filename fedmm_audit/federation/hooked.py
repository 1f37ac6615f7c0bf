"""Local training under a defense that changes the batch, the loss or the gradient."""

from dataclasses import dataclass, replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from fedmm_audit.config.defense_interface import Defense, call_hook
from fedmm_audit.errors import RunError
from fedmm_audit.federation.local import Minibatches, clip_rows
from fedmm_audit.protocols import Assignment


@dataclass(frozen=True)
class HookedMinibatches(Minibatches):
    """Trains clients sequentially, since hooks are written for one client and for the CPU."""

    defense: Defense
    """The first defense of the stack."""

    def gradient(self, assignments: list[Assignment], step: int, weights: Tensor) -> Tensor:
        pairs = zip(assignments, weights.cpu(), strict=False)
        return torch.stack(
            [self._compute_client_gradient(assignment, step, start) for assignment, start in pairs]
        ).to(weights)

    def _compute_client_gradient(
        self, assignment: Assignment, step: int, weights: Tensor
    ) -> Tensor:
        model, defense, context = self.model, self.defense, assignment.contexts[0]
        rows, rngs = [assignment.batches[step]], [assignment.randomness]
        batch = model.build_training_batch(self.records, rows, rngs).select_model(0)
        inputs, targets = defense.client_batch(dict(batch.values), batch.targets, context)
        shapes = [{name: x.shape for name, x in each.items()} for each in (inputs, batch.values)]
        if shapes[0] != shapes[1] or targets.shape != batch.targets.shape:
            raise RunError(f"{defense.name}: client_batch must keep every modality and its shape.")
        batch = replace(batch, values=inputs, targets=targets, logit_scales=assignment.logit_scale)
        gradient = model.autograd.compute_gradient(
            weights,
            batch,
            False,
            lambda losses, logits: defense.client_loss(losses, logits, targets, context),
        )
        # A real client's gradient hook never sees the buffers, so it cannot protect them.
        count = model.layout.parameter_count
        clipped = pad(
            clip_rows(gradient[:count], self.settings.max_grad_norm), (0, len(gradient) - count)
        )
        gradient[:count] = call_hook(defense, "client_gradient", clipped, context)[:count]
        return gradient
