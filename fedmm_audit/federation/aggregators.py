"""Aggregation rules for plaintext updates."""

from collections.abc import Sequence
from dataclasses import dataclass
from math import ceil

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.config.training import AggregatorSettings
from fedmm_audit.products import multiply_matrices
from fedmm_audit.protocols import Aggregate


class PlainSum:
    hides_updates = False

    def combine(
        self,
        message: dict[str, Tensor],
        weights: Tensor,
        absent: int,
        received: Sequence[Tensor] = (),
    ) -> Aggregate:
        return Aggregate({name: self.sum_rows(rows, weights) for name, rows in message.items()})

    def sum_rows(self, rows: Tensor, weights: Tensor) -> Tensor:
        return weights @ rows


@dataclass(frozen=True)
class RobustSum(PlainSum):
    """Clients have equal weights, since a malicious one could report any size."""

    settings: AggregatorSettings

    def sum_rows(self, rows: Tensor, weights: Tensor) -> Tensor:
        suspects = min(ceil(self.settings.suspects * len(rows) - 1e-9), (len(rows) - 1) // 2)
        match self.settings.name:
            case "median":
                centre = _trimmed_mean(rows, (len(rows) - 1) // 2)
            case "trimmed_mean":
                centre = _trimmed_mean(rows, suspects)
            case "krum":
                centre = _multi_krum(rows, suspects)
            case _:
                centre = _norm_bounded(rows, self.settings.bound)
        return centre * weights.sum()


def build_aggregator(settings: AggregatorSettings) -> PlainSum:
    return PlainSum() if settings.name == "mean" else RobustSum(settings)


def _trimmed_mean(rows: Tensor, trimmed: int) -> Tensor:
    """The coordinate-wise mean, excluding the `trimmed` smallest and largest values."""
    columns = rows.numpy().T.copy()
    columns.sort()
    return torch.from_numpy(columns[:, trimmed : len(rows) - trimmed].mean(1, np.float32))


def _multi_krum(rows: Tensor, suspects: int) -> Tensor:
    """The mean, excluding the `suspects` rows farthest from their nearest neighbours."""
    products = multiply_matrices(rows, rows.T).double()
    distances = products.diag()[:, None] + products.diag() - 2 * products
    nearest = distances.sort(1).values[:, 1 : 1 + max(1, len(rows) - suspects - 2)]
    return rows[nearest.sum(1).argsort(stable=True)[: len(rows) - suspects]].mean(0)


def _norm_bounded(rows: Tensor, bound: float | None) -> Tensor:
    norms = torch.linalg.vector_norm(rows, dim=1)
    limit = bound or float(norms.median())
    return (limit / norms.clamp(min=max(limit, 1e-30))) @ rows / len(rows)
