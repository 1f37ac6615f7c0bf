"""Magnitude pruning: only an update's largest entries are sent."""

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.config.defenses import PruningSettings
from fedmm_audit.gradients.kernels.compilation import kernel
from fedmm_audit.layout import Layout
from fedmm_audit.limitations import Cause, limit_if
from fedmm_audit.protocols import Context, Evidence, Upload


class Pruning(PruningSettings, Defense):
    def client_update(self, update: Tensor, context: Context) -> Tensor:
        if "residual" in context.state:
            update = update + context.state["residual"]
        sent = torch.empty(len(update))
        values, kept = update.contiguous().numpy(), sent.numpy()
        for span in self._get_spans(context.layout):
            _keep_largest(values[span], kept[span], self._count_dropped(span))
        if self.error_feedback:
            context.state["residual"] = update - sent
        return sent

    def explain(self, evidence: Evidence, upload: Upload, context: Context) -> Evidence:
        """A zero was no larger than the smallest entry that was kept."""
        slack = torch.zeros_like(evidence.estimate)
        for span in self._get_spans(context.layout):
            magnitudes = evidence.estimate[span].abs()
            if not self._count_dropped(span) or not magnitudes.any():
                continue
            kept = magnitudes > 0
            if len(upload.clients) == 1:
                slack[span] = magnitudes[kept].min() * ~kept
            else:
                # In a sum, any entry may lack the parts that some clients pruned.
                typical = magnitudes[kept].median()
                slack[span] = torch.where(kept, typical / 2, typical)
        # The bounds do not model the error-feedback residual of earlier rounds.
        stale = self.error_feedback and context.round > 1
        return evidence.widened(slack).with_limitations(
            limit_if(stale, Cause.DEFENSE_STATE, self.name)
        )

    def _get_spans(self, layout: Layout) -> list[slice]:
        return list(layout.slices.values()) if self.scope == "tensor" else [slice(0, layout.size)]

    def _count_dropped(self, span: slice) -> int:
        size = span.stop - span.start
        return min(size - 1, int(self.ratio * size + 1e-9))


def _keep_largest(values: np.ndarray, kept: np.ndarray, dropped: int) -> None:
    """Fill `kept` with `values`, zeroing the `dropped` smallest magnitudes."""
    # Magnitudes order as their bit patterns do, and integers are partitioned faster.
    np.abs(values, out=kept).view(np.int32).partition(dropped)
    threshold = kept[dropped]
    if (surplus := dropped - _zero_below(values, threshold, kept)) > 0 and threshold > 0:
        kept[np.flatnonzero(np.abs(kept) == threshold)[:surplus]] = 0


@kernel
def _zero_below(values: np.ndarray, threshold: np.float32, result: np.ndarray) -> int:
    zeroed = 0
    for i in range(len(values)):
        small = abs(values[i]) < threshold
        result[i] = 0 if small else values[i]
        zeroed += small
    return zeroed
