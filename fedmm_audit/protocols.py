"""What the parts of an audit promise each other. Importing this does not import torch."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import TYPE_CHECKING, Literal, Protocol

import numpy as np

from fedmm_audit.limitations import Limitations
from fedmm_audit.streams import torch_generator

if TYPE_CHECKING:
    from torch import Generator, Tensor

    from fedmm_audit.layout import Layout

    Message = dict[str, Tensor]
    """Named flat tensors. In a cohort's message each has one row per client."""

ProgressCallback = Callable[[float], None]
"""Takes the completed fraction of some work, from 0 to 1."""


def scale_progress(
    report_progress: ProgressCallback, before: float, size: float
) -> ProgressCallback:
    """The callback of one part of the work, which spans `size` from the fraction `before`."""
    return lambda share: report_progress(before + size * share)


@dataclass(frozen=True)
class Context:
    """What a defense may use besides the update."""

    layout: Layout
    round: int
    client: int
    randomness: np.random.Generator
    """Seeded for this defense, round and client."""
    state: dict[str, Tensor] = field(default_factory=dict)
    """What this client kept from its last round. Assign to it to keep more."""

    @cached_property
    def generator(self) -> Generator:
        """A torch generator, seeded from `randomness`."""
        return torch_generator(self.randomness)


@dataclass(frozen=True)
class Evidence:
    """What an upload tells an attacker about the update behind it.

    Each entry lay between `low` and `high`, give or take noise of the stated `deviation`.
    """

    estimate: Tensor
    low: Tensor
    high: Tensor
    deviation: Tensor
    rescaled: bool = False
    """Whether all of that holds only up to an unknown positive factor."""
    limitations: Limitations = ()
    """What a defense did that this does not describe."""

    def with_limitations(self, limitations: Limitations) -> Evidence:
        return replace(self, limitations=self.limitations + limitations)

    def noised(self, deviation: Tensor | float) -> Evidence:
        return replace(self, deviation=(self.deviation**2 + deviation**2) ** 0.5)

    def widened(self, slack: Tensor | float) -> Evidence:
        return replace(self, low=self.low - slack, high=self.high + slack)


@dataclass(frozen=True)
class LabelCounts:
    """How much of each class a FedGen client says it holds."""

    values: Tensor
    deviation: float
    """Of the Gaussian noise on each."""
    unit: Literal["record", "subject", "client"]
    """What counts as one. Its weight is spread over the labels of its records."""

    def in_records(self, records: int) -> tuple[np.ndarray, float]:
        """The counts and their deviation, for a client of that size."""
        units = {"record": records, "client": 1}.get(self.unit, float(self.values.sum()))
        scale = records / min(max(units, 1), max(records, 1))
        return scale * self.values.double().numpy(), scale * self.deviation


@dataclass(frozen=True)
class Upload:
    """One vector that the observer sees: a client's update, or the weighted mean of several."""

    update: Tensor
    """Zero outside the head, where only that is shared."""
    clients: tuple[int, ...]
    sizes: tuple[int, ...]
    """How many records each of those clients holds."""
    shares: tuple[float, ...]
    """Their weights in the mean."""
    correction: Tensor | None = None
    """SCAFFOLD's term in each local step, which follows from earlier uploads."""
    silenced: tuple[float, ...] = ()
    """The weights of further clients in the mean, of whose updates only the noise is left."""
    label_counts: LabelCounts | None = None

    @property
    def noise_factor(self) -> float:
        """What averaging leaves of noise that each client adds on its own."""
        return sum(share**2 for share in self.shares + self.silenced) ** 0.5


@dataclass(frozen=True)
class Observation:
    """All that the observer sees of one round. It holds no record, label or client's seed."""

    round: int
    weights: Tensor
    """The model that was broadcast. Where only the head is shared, its body is the initial one."""
    uploads: tuple[Upload, ...]
    broadcast: dict[str, Tensor] = field(default_factory=dict)
    """What else was: SCAFFOLD's `control`, or FedGen's `generator` and `prior`."""


@dataclass(frozen=True)
class ModalityReconstruction:
    """What an attacker makes of one modality, or of the labels, behind one upload."""

    values: np.ndarray
    """A row for each guessed record, in no particular order. For tokens it is the set of all
    that were found, and for labels the number of records in each class."""
    limitations: Limitations = ()
    """Why a poor guess would be no evidence of protection."""
    loss: float = 0.0
    """The attacker's matching loss. It is not finite if the search failed or could not run."""
    texts: tuple[np.ndarray, ...] = ()
    """For tokens, the texts whose order was recovered."""
    tensors_read: frozenset[str] | None = None
    """The parameters without whose gradients `values` could not be found, or None if the attack
    reads all of them. For tokens these give the set of words, not their order."""

    def with_limitations(self, limitations: Limitations) -> ModalityReconstruction:
        return replace(self, limitations=self.limitations + limitations)


Reconstruction = dict[str, ModalityReconstruction]
"""By modality, and under `LABELS`."""


def encoded_bytes(values: Tensor, bits: int) -> int:
    """The cheapest of sending every value, or the nonzero ones with indices or with a bitmap."""
    size, nonzero = values.numel(), int(np.count_nonzero(values.numpy() != 0))
    return (min(size * bits, nonzero * bits + min(32 * nonzero, size)) + 7) // 8


@dataclass(frozen=True)
class Guarantee:
    """An (epsilon, delta) bound over all rounds, for the client that spent the most."""

    epsilon: float
    delta: float
    unit: Literal["record", "subject", "client"]
    observer: Literal["server", "model"]
    noise_multiplier: float
    unit_count: int
    """The number of protected units in the whole federation."""


@dataclass(frozen=True)
class Aggregate:
    """The outcome of combining a cohort's messages."""

    total: Message | None
    """The weighted sums, or None if the round aborted."""
    costs: dict[str, float] = field(default_factory=dict)
    """What a protocol measured of itself, where it does more than receive and add."""


class Aggregator(Protocol):
    hides_updates: bool

    def combine(
        self, message: Message, weights: Tensor, absent: int, received: Sequence[Tensor] = ()
    ) -> Aggregate:
        """Sum the rows of those who uploaded; `absent` more were chosen but left. `received` is
        the model that each uploader was sent."""


class UploadMonitor(Protocol):
    """The auditor's view of a round. Nothing that it is shown may reach an attack."""

    def record_update(
        self,
        round_number: int,
        cohort: Sequence[int],
        client: int,
        share: float,
        undefended: np.ndarray,
        sent: np.ndarray,
    ) -> None:
        """`undefended` is what the client would have sent without any defense, and `share` its
        weight in the cohort's mean."""

    def record_aggregate(
        self, round_number: int, cohort: Sequence[int], mean: np.ndarray | None
    ) -> None:
        """`mean` is None if the round aborted."""


@dataclass(frozen=True)
class Assignment:
    """One client's local work in one round."""

    batches: list[np.ndarray]
    """The rows of each step."""
    randomness: np.random.Generator
    logit_scale: Tensor | None = None
    contexts: tuple[Context, ...] = ()
    """One for each defense."""


class LocalProcedure(Protocol):
    """How a client forms batches, and how it turns one into a gradient."""

    def batches(self, rows: np.ndarray, randomness: np.random.Generator) -> list[np.ndarray]: ...

    def gradient(self, assignments: list[Assignment], step: int, weights: Tensor) -> Tensor:
        """One row for each row of `weights`, which belong to the first assignments."""
