"""Records as tensors, for several copies of a model at once."""

from dataclasses import dataclass, field, replace
from typing import Any, Self

import numpy as np
import torch
from torch import Tensor
from torch.utils._pytree import tree_map_only

from fedmm_audit.data.records import Records, Schema
from fedmm_audit.tasks.factory import build_task
from fedmm_audit.tracing.functional import Mode


@dataclass(frozen=True)
class Batch:
    """Every tensor leads with (models, records)."""

    values: dict[str, Tensor]
    lengths: dict[str, Tensor]
    targets: Tensor
    shares: Tensor
    """Each record's weight in its model's loss; 0 for rows that only pad the batch."""
    masks: dict[str, Tensor] = field(default_factory=dict)
    """Dropout factors by site."""
    logit_scales: Tensor | None = None
    mode: Mode = Mode.REPLAY
    seeds: tuple[int, ...] = ()
    """For each model, the seed of the module's randomness that `masks` do not cover."""

    def map_tensors(self, function: Any) -> Self:
        return replace(self, **tree_map_only(Tensor, function, vars(self)))

    def to(self, device: torch.device) -> Self:
        return self.map_tensors(lambda tensor: tensor.to(device))

    def select_model(self, model: int) -> Self:
        """One model's records without padding rows, so that tensors lead with records."""
        count = max(1, int(self.shares[model].count_nonzero()))
        batch = self.map_tensors(lambda tensor: tensor[model, :count])
        return replace(batch, seeds=self.seeds[model : model + 1])


def gather_batch(schema: Schema, records: Records, rows: list[np.ndarray]) -> Batch:
    """Each model's rows, padded to the most that any has, for a loss that is their mean."""
    sizes = np.array([len(model_rows) for model_rows in rows])[:, None]
    is_real = np.arange(max(1, sizes.max())) < sizes
    index = np.zeros(is_real.shape, np.int64)
    index[is_real] = np.concatenate(rows)
    values, lengths = {}, {}
    for modality in schema.modalities:
        stored = np.asarray(records.values[modality.name])
        length = np.asarray(records.lengths[modality.name])[index] * is_real
        if modality.has_steps:
            stored = stored[:, : max(1, length.max())]
        taken = stored[index]
        # An emulator removes a modality by its length alone.
        taken[length == 0] = 0
        values[modality.name] = torch.from_numpy(taken)
        lengths[modality.name] = torch.from_numpy(length)
    shares = (is_real / np.maximum(sizes, 1)).astype(np.float32)
    targets = build_task(schema).encode_targets(records.labels[index])
    return Batch(values, lengths, torch.from_numpy(targets), torch.from_numpy(shares))
