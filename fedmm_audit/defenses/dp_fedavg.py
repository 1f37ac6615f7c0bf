"""Client-level differential privacy: clip each update, and add noise to it or to the sum.

Neighbouring runs differ in one client's updates being replaced by zeros. No amplification by
the choice of clients is claimed, so each bound holds against someone who knows who took part.
"""

from dataclasses import dataclass, replace
from functools import cached_property
from math import inf, sqrt

from torch import Tensor

from fedmm_audit.config.defenses import DpFedAvgSettings
from fedmm_audit.defenses import accounting
from fedmm_audit.defenses.noise import Gaussian
from fedmm_audit.defenses.secagg import SecureAggregator
from fedmm_audit.errors import InputError
from fedmm_audit.federation.local import clip_rows
from fedmm_audit.protocols import Context, Evidence, Guarantee, Upload

# Quantized noise shares sum like Gaussians only if each spans many steps and never saturates.
_MARGIN_DEVIATIONS = 10


class ClippedGaussian(Gaussian):
    clip: float

    def client_update(self, update: Tensor, context: Context) -> Tensor:
        clipped = clip_rows(update, self.clip)
        return super().client_update(clipped, context) if self.deviation else clipped

    def explain(self, evidence: Evidence, upload: Upload, context: Context) -> Evidence:
        return replace(super().explain(evidence, upload, context), rescaled=True)


@dataclass(frozen=True)
class ClientPrivacy:
    settings: DpFedAvgSettings
    max_rounds: int
    client_count: int
    parameters: int
    secure_aggregator: SecureAggregator | None

    @cached_property
    def noise_multiplier(self) -> float:
        return accounting.resolve_noise_multiplier(
            self.settings, 1.0, self.max_rounds, self.client_count
        )

    @property
    def deviation(self) -> float:
        """The standard deviation of the total noise. Fixed-point rounding adds to the
        sensitivity."""
        sensitivity = self.settings.clip
        if self.secure_aggregator and self.settings.noise != "clients":
            sensitivity += self.secure_aggregator.encoding.max_rounding_norm(self.parameters)
        return self.noise_multiplier * sensitivity

    @property
    def server_noise(self) -> float:
        return self.deviation if self.settings.noise == "server" else 0.0

    def as_defense(self) -> ClippedGaussian:
        share = self.deviation if self.settings.noise == "clients" else 0.0
        if self.secure_aggregator and self.settings.noise == "shared":
            share = self._compute_noise_share(self.secure_aggregator)
        return ClippedGaussian(name=self.settings.name, clip=self.settings.clip, deviation=share)

    def compute_guarantees(self, rounds: int) -> list[Guarantee]:
        delta, noise = self.settings.get_delta(self.client_count), self.noise_multiplier
        epsilon = accounting.epsilon(noise, 1.0, rounds, delta)
        bound = Guarantee(epsilon, delta, "client", "server", noise, self.client_count)
        if self.settings.noise != "server":
            return [bound]
        return [replace(bound, observer="model"), replace(bound, epsilon=inf, noise_multiplier=0.0)]

    def _compute_noise_share(self, secure_aggregator: SecureAggregator) -> float:
        """Per-client deviation such that the minimum number of honest clients in a revealed sum
        supplies the total noise."""
        honest = secure_aggregator.threshold - self.settings.colluders
        if honest < 1:
            raise InputError(
                f"dp_fedavg: colluders={self.settings.colluders} leaves no honest client among "
                f"secagg's threshold of {secure_aggregator.threshold}."
            )
        share, encoding = self.deviation / sqrt(honest), secure_aggregator.encoding
        needed = self.settings.clip + _MARGIN_DEVIATIONS * share
        if needed > encoding.range or 0 < share < _MARGIN_DEVIATIONS * encoding.step:
            raise InputError(
                f"secagg's range={encoding.range:g} would cut off or round away dp_fedavg's noise "
                f"of {share:.3g} a client, which voids epsilon. Set range to {1.2 * needed:.2g}."
            )
        return share
