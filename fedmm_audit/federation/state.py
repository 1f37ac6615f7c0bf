"""The federation's state between rounds."""

from dataclasses import dataclass, field
from pathlib import Path

from safetensors.torch import load_file, save_file
from torch import Tensor

from fedmm_audit.federation.client_states import ClientStates


@dataclass(frozen=True)
class State:
    weights: Tensor
    ledger: Tensor
    """The number of rounds in which each client has uploaded."""
    round: int = 1
    """The round that comes next."""
    server: dict[str, Tensor] = field(default_factory=dict)
    clients: ClientStates = field(default_factory=ClientStates)

    def save(self, path: Path) -> None:
        """Client state is written to separate files beside `path`."""
        tensors = {"weights": self.weights, "ledger": self.ledger}
        tensors |= {f"server/{name}": value for name, value in self.server.items()}
        save_file({name: value.contiguous().clone() for name, value in tensors.items()}, path)
        self.clients.save(path)

    @classmethod
    def load(cls, path: Path, next_round: int) -> State:
        tensors = load_file(path)
        weights, ledger = tensors.pop("weights"), tensors.pop("ledger")
        server = {key.removeprefix("server/"): value for key, value in tensors.items()}
        return cls(weights, ledger, next_round, server, ClientStates.open(path))
