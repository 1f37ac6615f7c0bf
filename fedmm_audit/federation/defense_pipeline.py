"""The defense pipeline that a round applies."""

from collections.abc import Callable
from dataclasses import dataclass, field

from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.federation.aggregators import PlainSum
from fedmm_audit.federation.fedgen.counts import CountRelease
from fedmm_audit.protocols import Aggregator, Guarantee, LocalProcedure


@dataclass(frozen=True)
class DefensePipeline:
    procedure: LocalProcedure
    defenses: tuple[Defense, ...] = ()
    aggregator: Aggregator = field(default_factory=PlainSum)
    fixed_steps: int | None = None
    """Every client's local step count, where that must not depend on its size."""
    server_noise: float = 0.0
    """The standard deviation of the noise that the server adds to the sum."""
    accountants: tuple[Callable[[int], list[Guarantee]], ...] = ()
    """Each maps a client's participation count to guarantees. With any accountant, sizes are
    private: clients have equal weights, and the sum is divided by the number sampled."""
    label_counts: CountRelease = field(default_factory=CountRelease)
    """The mechanism that releases label counts, for algorithms that need them."""

    @property
    def changes_training(self) -> bool:
        return bool(self.fixed_steps) or any(d.training_hooks() for d in self.defenses)
