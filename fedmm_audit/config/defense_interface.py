"""The interface of every defense, built in or plug-in."""

from inspect import isfunction
from typing import TYPE_CHECKING

from fedmm_audit.config.base import ComponentConfig
from fedmm_audit.errors import RunError
from fedmm_audit.limitations import Cause, Limitation
from fedmm_audit.protocols import Context, Evidence, Upload, encoded_bytes

if TYPE_CHECKING:
    from torch import Tensor


class Defense(ComponentConfig):
    """Changes what a client sends. Annotated class attributes are its settings."""

    name: str = ""

    def client_batch(
        self, inputs: dict[str, Tensor], targets: Tensor, context: Context
    ) -> tuple[dict[str, Tensor], Tensor]:
        """What the client trains on. Each has a row for each record, and keeps its shape."""
        return inputs, targets

    def client_loss(
        self, losses: Tensor, logits: Tensor, targets: Tensor, context: Context
    ) -> Tensor:
        """The number that a step lowers, given each record's usual loss."""
        return losses.mean()

    def client_gradient(self, gradient: Tensor, context: Context) -> Tensor:
        """What a step uses in place of its flat gradient."""
        return gradient

    def client_update(self, update: Tensor, context: Context) -> Tensor:
        """What the client sends in place of its flat update."""
        return update

    def server_aggregate(self, update: Tensor, context: Context) -> Tensor:
        """What the server applies in place of the mean update. Its context's client is -1."""
        return update

    def upload_bytes(self, update: Tensor, context: Context) -> int:
        """The size of what `client_update` returned."""
        return encoded_bytes(update, bits=32)

    def explain(self, evidence: Evidence, upload: Upload, context: Context) -> Evidence:
        """Turn evidence about this defense's output into evidence about its input."""
        return evidence.with_limitations((Limitation(Cause.DEFENSE_NOT_MODELLED, self.name),))

    @classmethod
    def hooks(cls) -> set[str]:
        """The methods that this class overrides."""
        defaults = {name: value for name, value in vars(Defense).items() if isfunction(value)}
        return {name for name, value in defaults.items() if getattr(cls, name) is not value}

    @classmethod
    def training_hooks(cls) -> set[str]:
        return cls.hooks() & {"client_batch", "client_loss", "client_gradient"}


def call_hook(defense: Defense, hook: str, vector: Tensor, context: Context) -> Tensor:
    """What a hook makes of a flat vector."""
    result = getattr(defense, hook)(vector, context)
    if not isinstance(result, type(vector)) or result.shape != vector.shape:
        raise RunError(
            f"{defense.name}: {hook} must return a flat tensor of {len(vector)} values, not "
            f"{getattr(result, 'shape', type(result).__name__)}."
        )
    return result.detach().float()
