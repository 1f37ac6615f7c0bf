"""FedAvg, the base class whose methods other algorithms override."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from fedmm_audit.config.training import TrainSettings
from fedmm_audit.federation.local import GradientFunction
from fedmm_audit.federation.state import State
from fedmm_audit.protocols import LabelCounts, Upload

Message = dict[str, Tensor]


@dataclass(frozen=True)
class FedAvg:
    settings: TrainSettings
    reads_uploads = False
    """Whether `learn_from_uploads` needs individual uploads."""

    def get_client_weight(self, size: int) -> float:
        """A client's weight in the mean."""
        return size ** {"size": 1.0, "sqrt": 0.5, "uniform": 0.0}[self.settings.weighting]

    def build_broadcast(self, state: State) -> Message:
        """The tensors that the server sends to every client besides the weights."""
        return {}

    def wrap_gradient(
        self, state: State, clients: Sequence[int], gradient: GradientFunction
    ) -> GradientFunction:
        """Return the gradient function of the local objective, given that of the data loss."""
        return gradient

    def logit_scale(self, targets: np.ndarray) -> Tensor | None:
        """Factors on the logits of a client whose records have these targets."""
        return None

    def compute_correction(self, state: State, client: int) -> Tensor | None:
        """A term that the client adds to every gradient."""
        return None

    def build_message(
        self, state: State, client: int, update: Tensor, steps: int
    ) -> tuple[Message, Message]:
        """Return the message for a defended `update`, and the client's new state."""
        return {"update": update}, {}

    def label_counts(self, labels: np.ndarray, rows: np.ndarray, client: int) -> LabelCounts | None:
        """The label counts that `client` releases to the server, if any."""
        return None

    def learn_from_uploads(self, state: State, uploads: Sequence[Upload]) -> Message:
        """Return the server state that is computed from individual `uploads`."""
        return {}

    def server_step(self, state: State, mean: Message, participation: float) -> State:
        return replace(state, weights=state.weights + mean["update"])
