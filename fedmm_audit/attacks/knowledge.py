"""What an attacker has besides the observation, and what it hands back."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field

from torch import Tensor

from fedmm_audit.config.defense_interface import Defense
from fedmm_audit.config.training import TrainSettings
from fedmm_audit.data.records import Records
from fedmm_audit.protocols import ProgressCallback
from fedmm_audit.target.audit_target import AuditTarget


@dataclass(frozen=True)
class AttackerKnowledge:
    """Public facts about the federation."""

    model: AuditTarget
    """The architecture. The weights are in the observation."""
    train: TrainSettings
    defenses: tuple[Defense, ...]
    aux: Records
    """Records that no client holds."""
    fixed_steps: int | None = None
    """Every client's number of local steps, where that does not follow from its size."""
    priors: dict[str, Tensor] = field(default_factory=dict)
    """What the attack's `fit_priors` returned."""
    rounding_error: tuple[Tensor, Tensor] | None = None
    """How far each exact entry may lie below and above an update that is a difference of saved
    weights."""
    report_progress: ProgressCallback = lambda share: None


def group_indices_by_key[Key](
    keys: Sequence[Key], guesses: Callable[[Key], int], most: int
) -> Iterator[list[int]]:
    """Positions with equal keys, in groups that make at most `most` guesses together."""
    for key in dict.fromkeys(keys):
        indices = [index for index, other in enumerate(keys) if other == key]
        size = max(1, most // guesses(key))
        yield from (indices[start : start + size] for start in range(0, len(indices), size))
