"""A model as kernels: a branch for each modality, their fusion, and a head."""

from collections.abc import Iterator
from dataclasses import dataclass
from math import prod

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.data.records import Modality, Records
from fedmm_audit.gradients.kernels.accumulators import (
    ClippingAccumulator,
    GradientAccumulator,
    SumAccumulator,
)
from fedmm_audit.gradients.kernels.compilation import Backward, kernel
from fedmm_audit.gradients.kernels.layers import Kernel, Tape, run_kernels
from fedmm_audit.gradients.kernels.packing import Packing
from fedmm_audit.layout import Layout
from fedmm_audit.tasks.task import Task
from fedmm_audit.tracing.dropout import DropoutSites

Rows = list[np.ndarray]
"""Each model's rows of the records."""
Generators = list[np.random.Generator]
"""Each model's own randomness."""


@dataclass(frozen=True)
class Branch:
    modality: Modality
    kernels: tuple[Kernel, ...]
    scaling: tuple[np.ndarray, np.ndarray] | None
    """The input's scale and offset, by channel."""
    reads_lengths: bool
    """If not, the module treats padding and missing modalities as values of zero."""
    min_length: int = 0
    """On shorter records the kernels are not known to agree with the module."""

    def pack_inputs(self, records: Records, rows: np.ndarray) -> tuple[np.ndarray, Packing]:
        modality = self.modality
        stored = np.asarray(records.values[modality.name])
        lengths = np.asarray(records.lengths[modality.name])[rows]
        if self.reads_lengths:
            values = stored[rows, : lengths.max()] if modality.has_steps else stored[rows]
        else:
            values = stored[rows]
            values[lengths == 0] = 0
            lengths = np.full(len(rows), modality.shape[0] if modality.has_steps else 1)
        if modality.form == "pixels":
            scaling = self.scaling or (np.ones(len(values[0]), "f"), np.zeros(len(values[0]), "f"))
            packing = Packing(lengths * prod(modality.shape[1:]))
            return _pack_pixels(values, lengths, *scaling), packing
        packing = Packing(lengths)
        packed = packing.pack_rows(values if modality.has_steps else values[:, None])
        return packed * self.scaling[0] + self.scaling[1] if self.scaling else packed, packing


@dataclass(frozen=True)
class KernelProgram:
    branches: tuple[Branch, ...]
    joins_steps: bool
    """Whether the head gets all branches' rows, or one row of their concatenated columns."""
    head: tuple[Kernel, ...]
    task: Task
    layout: Layout
    dropout: DropoutSites

    def accepts_rows(self, records: Records, rows: np.ndarray) -> bool:
        return all(
            (records.lengths[branch.modality.name][rows] >= branch.min_length).all()
            for branch in self.branches
            if branch.min_length
        )

    def compute_mean_gradients(
        self, weights: Tensor, records: Records, rows: Rows, rngs: Generators, scales: Tensor | None
    ) -> Tensor:
        gradients = torch.empty(weights.shape)
        for models, sizes, sums in self._plan_passes(weights, rows, gradients):
            shares = 1 / sizes.repeat(sizes).astype(np.float32)
            record_scales = None if scales is None else scales[models].numpy().repeat(sizes, 0)
            arguments = (records, rows[models], rngs[models], sums, record_scales, shares)
            self._accumulate_gradients(weights[models.start], *arguments)
        return gradients

    def compute_record_gradients(
        self, weights: Tensor, records: Records, rows: np.ndarray
    ) -> Tensor:
        gradients = torch.empty(len(rows), len(weights))
        sums = SumAccumulator(self.layout.arrays(gradients.numpy()), np.arange(len(rows) + 1))
        self._accumulate_gradients(weights, records, [rows], [], sums)
        return gradients

    @np.errstate(all="ignore")
    def sum_clipped_gradients(
        self, weights: Tensor, records: Records, rows: Rows, rngs: Generators, clip: float
    ) -> Tensor:
        gradients = torch.empty(weights.shape)
        for models, _, sums in self._plan_passes(weights, rows, gradients):
            clipping = ClippingAccumulator(sums)
            arguments = (records, rows[models], rngs[models], clipping)
            self._accumulate_gradients(weights[models.start], *arguments)
            clipping.apply_clipping(clip)
        return gradients

    @np.errstate(all="ignore")
    def compute_logits(self, weights: Tensor, records: Records, rows: np.ndarray) -> Tensor:
        tape = Tape(self.layout.arrays(weights.detach().numpy()), SumAccumulator({}, rows[:0]))
        return torch.from_numpy(self._run_forward(tape, records, rows)[0])

    def _plan_passes(
        self, weights: Tensor, rows: Rows, gradients: Tensor
    ) -> Iterator[tuple[slice, np.ndarray, SumAccumulator]]:
        """For each pass: its models, their numbers of records, and what fills their gradients."""
        # In a round's first step all clients hold the same weights, so one pass serves them all.
        model_count = len(weights) if weights.stride(0) == 0 else 1
        for first in range(0, len(weights), model_count):
            models = slice(first, first + model_count)
            sizes = np.array([len(model_rows) for model_rows in rows[models]])
            if sizes.any():
                arrays = self.layout.arrays(gradients[models].numpy())
                yield models, sizes, SumAccumulator(arrays, Packing(sizes).bounds)
            else:
                gradients[models] = 0

    @np.errstate(all="ignore")
    def _accumulate_gradients(
        self,
        weights: Tensor,
        records: Records,
        rows: Rows,
        rngs: Generators,
        accumulator: GradientAccumulator,
        logit_scales: np.ndarray | None = None,
        shares: np.ndarray | None = None,
    ) -> None:
        """Of the records' losses, each times its share. Without `rngs`, nothing is dropped."""
        tape = Tape(self.layout.arrays(weights.detach().numpy()), accumulator)
        if self.dropout.sites and rngs:
            kept = list(map(self.dropout.draw_kept, map(len, rows), rngs, strict=True))
            tape.kept.update(self.dropout.layout.arrays(np.concatenate(kept)))
        all_rows = np.concatenate(rows)
        logits, run_backward = self._run_forward(tape, records, all_rows)
        lengths = {name: np.asarray(stored)[all_rows] for name, stored in records.lengths.items()}
        labels = records.labels[all_rows]
        grad = self.task.compute_logit_gradients(logits, labels, lengths, logit_scales)
        run_backward(grad if shares is None else grad * shares.reshape(-1, *[1] * (grad.ndim - 1)))

    def _run_forward(
        self, tape: Tape, records: Records, rows: np.ndarray
    ) -> tuple[np.ndarray, Backward]:
        results = [
            run_kernels(branch.kernels, tape, *branch.pack_inputs(records, rows))
            for branch in self.branches
        ]
        outputs, packings, backward_passes = zip(*results, strict=True)
        axis, packing, order = int(not self.joins_steps), packings[0], None
        joined = np.concatenate(outputs, axis)
        if self.joins_steps:
            owners = [np.arange(len(rows)).repeat(each.lengths) for each in packings]
            order = np.concatenate(owners).argsort(stable=True)
            joined, packing = joined[order], Packing(np.sum([x.lengths for x in packings], 0))
        logits, packing, run_head_backward = run_kernels(self.head, tape, joined, packing)
        has_frames = self.task.logit_rank == 3

        def run_backward(grad: np.ndarray) -> np.ndarray:
            grad = run_head_backward(packing.pack_rows(grad) if has_frames else grad)
            grad, start = grad if order is None else grad[order.argsort()], 0
            for output, run_branch_backward in zip(outputs, backward_passes, strict=True):
                span = slice(start, start := start + output.shape[axis])
                run_branch_backward(np.ascontiguousarray(grad[:, span] if axis else grad[span]))
            return grad

        return packing.pad_rows(logits) if has_frames else logits, run_backward


@kernel
def _pack_pixels(
    images: np.ndarray, lengths: np.ndarray, scale: np.ndarray, offset: np.ndarray
) -> np.ndarray:
    """The images that are present, as (positions, channels)."""
    planes = images.reshape(len(images), images.shape[1], -1)
    maps, first = np.empty((lengths.sum() * planes.shape[2], planes.shape[1]), np.float32), 0
    for record in range(len(planes)):
        for position in range(planes.shape[2] * lengths[record]):
            for c in range(planes.shape[1]):
                value = planes[record, c, position]
                maps[np.uintp(first + position), c] = scale[c] * value + offset[c]
        first += planes.shape[2] * lengths[record]
    return maps
