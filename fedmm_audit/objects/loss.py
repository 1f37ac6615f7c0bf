"""From a loss on a batch, as its owner calls it, to the loss of each record."""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from itertools import product

import torch
from torch import Tensor

from fedmm_audit.errors import InputError
from fedmm_audit.tasks.task import Task

LossFunction = Callable[[Tensor, Tensor], Tensor]

_PROBE_COUNT = 8


@dataclass(frozen=True)
class RecordLoss:
    """Takes logits and targets with a row for each record, as `ModelDefinition.loss` does."""

    function: LossFunction
    output_shape: tuple[int, ...]
    label_shape: tuple[int, ...] | None
    """None if labels are class indices."""
    is_vectorized: bool

    def __call__(self, logits: Tensor, targets: Tensor) -> Tensor:
        if self.label_shape is not None:
            return self._map_records(logits, targets)
        # The expectation over classes, since attacks differentiate by soft targets.
        count, width = targets.shape
        classes = torch.arange(width, device=logits.device).repeat(count)
        losses = self._map_records(logits.repeat_interleave(width, 0), classes)
        return (losses.view(count, width) * targets).sum(1)

    def compute_batch_loss(self, logits: Tensor, labels: Tensor) -> Tensor:
        outputs = logits.reshape(-1, *self.output_shape)
        return self.function(outputs, labels.reshape(-1, *(self.label_shape or ()))).mean()

    def _map_records(self, logits: Tensor, labels: Tensor) -> Tensor:
        # A batch of two copies survives a `squeeze()` in the function.
        pairs = [torch.stack((tensor, tensor), 1) for tensor in (logits, labels)]
        if self.is_vectorized:
            return torch.vmap(self.compute_batch_loss)(*pairs)
        return torch.stack(list(map(self.compute_batch_loss, *pairs, strict=True)))


def adapt_loss(
    function: LossFunction, task: Task, output_shape: tuple[int, ...]
) -> RecordLoss | None:
    """None if `function` equals the task's loss, for which there are compiled kernels."""
    generator = torch.Generator().manual_seed(0)
    outputs = 3 * torch.randn(_PROBE_COUNT, *output_shape, generator=generator)
    logits = outputs.view(_PROBE_COUNT, -1)
    all_targets = torch.from_numpy(task.encode_targets(task.generate_labels(_PROBE_COUNT)))
    targets = all_targets[:, -logits.shape[1] :]
    label_shapes: list[tuple[int, ...] | None] = [None]
    if task.schema.multi_label or logits.shape[1] == 1:
        label_shapes = [output_shape, (), (1,)] if logits.shape[1] == 1 else [output_shape]
    labels = targets if label_shapes[0] is not None else targets.argmax(1)
    faults = []
    for label_shape, is_vectorized in product(label_shapes, (True, False)):
        loss = RecordLoss(function, output_shape, label_shape, is_vectorized)
        if fault := _find_fault(loss, logits, targets, labels):
            faults += [fault] * (not is_vectorized)
            continue
        default = task.compute_losses(task.expand_logits(outputs), all_targets, {})
        return None if _are_close(loss(logits, targets), default) else loss
    raise InputError(f"loss_function {faults[0]}")


def _find_fault(loss: RecordLoss, logits: Tensor, targets: Tensor, labels: Tensor) -> str | None:
    try:
        with warnings.catch_warnings(action="ignore"):
            batch_loss = loss.compute_batch_loss(logits, labels)
            record_losses = loss(logits, targets)
    except Exception as error:
        shape = (len(logits), *loss.output_shape)
        return f"must take logits of shape {shape} and their labels, but raises {error!r}."
    if batch_loss.requires_grad:
        return (
            "reads trainable parameters, but is differentiated only by the module's output. For "
            "an L2 penalty, set train.weight_decay."
        )
    if not _are_close(record_losses.mean(), batch_loss):
        return (
            "is not the mean of a loss for each record, which per-sample gradients need. In place "
            'of a sum or a mean that divides by class weights, use reduction="none".'
        )
    return None


def _are_close(first: Tensor, second: Tensor) -> bool:
    return torch.allclose(first, second, rtol=1e-4, atol=1e-5)
