"""The masking graph: the random Harary graph of SecAgg+ (Bell et al., 2020), and its degree.

Clients form a ring in random order, each adjacent to the nearest on both sides. To dropouts and
colluders who are chosen without regard to that order, a client's neighbours are a sample without
replacement, so their counts are hypergeometric.
"""

import math
import secrets
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray

from fedmm_audit.errors import InputError
from fedmm_audit.secure_sum.rounds import check_threshold

ABORT_RISK = 1e-6
EXPOSURE_RISK = 2**-40
COLLUDING_FRACTION = 0.05


@dataclass(frozen=True)
class Plan:
    """A round's public parameters."""

    clients: int
    threshold: int  # the minimum number of remaining clients in the whole cohort
    neighbours: int
    shares_needed: int  # to recover a secret, of those held by its owner and their neighbours

    @property
    def is_complete(self) -> bool:
        return self.neighbours == self.clients - 1

    @property
    def abort_risk(self) -> float:
        """Bounds the probability that the round aborts although `threshold` clients remain."""
        if self.is_complete:
            return 0.0
        remaining = min(self.threshold, self.clients - 1)
        share_loss_risk = self._bound_neighbour_count_risk(remaining, range(self.shares_needed))
        return share_loss_risk + self._bound_disconnection_risk(self.clients - self.threshold)

    def compute_exposure_risk(self, colluders: int) -> float:
        """Bounds the probability that the server and `colluders` clients learn beyond the sum."""
        if self.is_complete:
            return float(colluders >= self.shares_needed)
        collusion_risk = self._bound_neighbour_count_risk(
            colluders, range(self.shares_needed, self.neighbours + 1)
        )
        return collusion_risk + self._bound_disconnection_risk(
            self.clients - self.threshold + colluders
        )

    @property
    def colluders(self) -> int:
        """The maximum number of clients colluding with the server at an exposure risk of 2^-40."""
        count = 0
        while count + 1 < self.threshold and self.compute_exposure_risk(count + 1) <= EXPOSURE_RISK:
            count += 1
        return count

    def _bound_neighbour_count_risk(self, marked: int, counts: range) -> float:
        """Bounds the probability that some client's number of marked neighbours is in `counts`."""
        others, degree = self.clients - 1, self.neighbours
        combinations = sum(
            math.comb(marked, n) * math.comb(others - marked, degree - n) for n in counts
        )
        return self.clients * combinations / math.comb(others, degree)

    def _bound_disconnection_risk(self, removed: int) -> float:
        """Disconnection requires two runs of `neighbours / 2` removed clients on the ring."""
        combinations = math.comb(self.clients, 2) * math.comb(removed, self.neighbours)
        return combinations / math.comb(self.clients, self.neighbours)


@lru_cache(maxsize=1024)
def make_plan(clients: int, threshold: int, neighbours: int | None = None) -> Plan:
    """Return the plan of degree `neighbours`, or the sparsest that meets both risk bounds."""
    check_threshold(clients, threshold)
    if neighbours is None:
        colluders = min(math.ceil(COLLUDING_FRACTION * clients), threshold - 1)
        for degree in range(2, clients - 1, 2):
            plan = _maximize_share_threshold(clients, threshold, degree)
            if (
                plan.abort_risk <= ABORT_RISK
                and plan.compute_exposure_risk(colluders) <= EXPOSURE_RISK
            ):
                return plan
    elif neighbours < clients - 1:
        if neighbours < 2 or neighbours % 2:
            raise InputError(
                f"The number of neighbours must be even and at least 2, or else cover the "
                f"other {clients - 1} clients; got {neighbours}."
            )
        return _maximize_share_threshold(clients, threshold, neighbours)
    return Plan(clients, threshold, clients - 1, shares_needed=threshold)


def _maximize_share_threshold(clients: int, threshold: int, neighbours: int) -> Plan:
    """Maximize `shares_needed` subject to `ABORT_RISK`, to tolerate more colluders."""
    # One share would be the secret itself, which only a threshold of one has to accept.
    low, high = min(2, threshold), neighbours
    while low < high:
        middle = (low + high + 1) // 2
        if Plan(clients, threshold, neighbours, middle).abort_risk <= ABORT_RISK:
            low = middle
        else:
            high = middle - 1
    return Plan(clients, threshold, neighbours, low)


class Ring:
    """One round's graph. It is public."""

    def __init__(self, plan: Plan) -> None:
        self.plan = plan
        self._order = secrets.SystemRandom().sample(range(plan.clients), plan.clients)
        self.positions = np.argsort(self._order).astype(np.int32)

    def get_neighbours(self, client: int) -> list[int]:
        size, radius = self.plan.clients, self.plan.neighbours // 2
        if self.plan.is_complete:
            return [other for other in range(size) if other != client]
        position = int(self.positions[client])
        return [
            self._order[(position + offset) % size]
            for offset in range(-radius, radius + 1)
            if offset
        ]

    def is_connected(self, members: NDArray[np.bool_]) -> bool:
        """Whether the subgraph induced by the mask `members` is connected."""
        if self.plan.is_complete:
            return True
        ring_indices = np.sort(self.positions[members])
        gaps = np.diff(ring_indices, append=ring_indices[:1] + self.plan.clients)
        # One gap wider than the radius leaves a connected path; a second disconnects it.
        return int(np.count_nonzero(gaps > self.plan.neighbours // 2)) < 2
