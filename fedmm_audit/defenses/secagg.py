"""Secure aggregation in the round: the server sees masked vectors and their sum."""

from collections.abc import Sequence
from contextlib import ExitStack
from functools import cached_property
from hashlib import sha256
from math import ceil
from statistics import fmean
from time import process_time

import numpy as np
import torch
from torch import Tensor

from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.config.defenses import SecAggSettings
from fedmm_audit.errors import InputError
from fedmm_audit.federation.aggregators import PlainSum
from fedmm_audit.protocols import Aggregate, Context, Evidence, Upload
from fedmm_audit.secure_sum import CryptenServers, FixedPoint, Stage, masked_sum, require_installed


class Rounding(Defense):
    """Describes to adaptive attacks the fixed-point rounding of secure aggregation."""

    step: float

    def explain(self, evidence: Evidence, upload: Upload, context: Context) -> Evidence:
        # Each sender rounds once, in units of the cohort's mean weight. Zeros need no rounding.
        return evidence.widened(
            self.step / 2 * len(upload.shares) * fmean(upload.shares + upload.silenced)
        )


class SecureAggregator:
    hides_updates = True

    def __init__(self, settings: SecAggSettings, cohort_size: int, cleanup: ExitStack) -> None:
        self.settings, self.cleanup = settings, cleanup
        self.encoding = FixedPoint(settings.range, cohort_size)
        count = settings.threshold
        self.threshold = (
            count if isinstance(count, int) else max(1, ceil(count * cohort_size - 1e-9))
        )
        if self.threshold > cohort_size:
            raise InputError(
                f"secagg's threshold={count} is above the {cohort_size} clients of a round, so "
                "every round would abort."
            )
        if settings.backend == "crypten":
            require_installed()

    def as_defense(self) -> Rounding:
        return Rounding(name=self.settings.name, step=self.encoding.step)

    def combine(
        self,
        message: dict[str, Tensor],
        weights: Tensor,
        absent: int,
        received: Sequence[Tensor] = (),
    ) -> Aggregate:
        if not all(rows.sum().isfinite() for rows in message.values()):
            # Fixed point cannot encode NaN. The plain sum lets the run end as diverged.
            return PlainSum().combine(message, weights, absent)
        started = process_time()
        widths = [rows.shape[1] for rows in message.values()]
        vectors = np.zeros((len(weights) + absent, sum(widths)), np.uint32)
        saturated = 0
        for index, weight in enumerate(weights / weights.mean()):
            vector = torch.cat([rows[index] for rows in message.values()]).mul_(weight)
            vectors[index], beyond_range = self.encoding.encode(vector.numpy())
            saturated += beyond_range
        encoding_seconds = (process_time() - started) / len(weights)

        # Dropping out after secret sharing is the case that requires mask recovery.
        dropouts = dict.fromkeys(range(len(weights), len(vectors)), Stage.VECTOR)
        if self.settings.backend == "crypten":
            outcome = self._servers.sum(vectors, self.threshold, dropouts)
        else:
            hashes = _hash_models(received, absent) if self.settings.bind_model else None
            outcome = masked_sum(vectors, self.threshold, dropouts, bindings=hashes)
        costs = {
            "client_seconds": outcome.client_seconds + encoding_seconds,
            "server_seconds": outcome.server_seconds,
            "upload_bytes": outcome.upload_bytes,
            "download_bytes": outcome.download_bytes,
            "saturated_values": saturated,
        }
        if outcome.total is None:
            return Aggregate(None, costs)
        total = torch.from_numpy(self.encoding.decode(outcome.total)).float() * weights.mean()
        return Aggregate(dict(zip(message, total.split(widths), strict=True)), costs)

    @cached_property
    def _servers(self) -> CryptenServers:
        return self.cleanup.enter_context(CryptenServers())


def _hash_models(received: Sequence[Tensor], absent: int) -> list[bytes]:
    """Hash each client's received model. Dropouts are assigned the first client's."""
    distinct = {id(model): model for model in received}
    digests = {
        key: sha256(model.contiguous().numpy().data).digest() for key, model in distinct.items()
    }
    return [digests[id(model)] for model in [*received, *[received[0]] * absent]]
