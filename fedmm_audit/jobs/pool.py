"""The interface between the scheduler and local processes or a cluster."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any, Protocol


@dataclass(frozen=True)
class Node:
    id: str
    name: str
    cores: int
    gpus: int
    """An upper bound. `get_node_info` checks whether PyTorch can use one."""


@dataclass(frozen=True)
class WorkerFailure:
    """The result of a call whose worker process died."""

    cause: str


class Pool(Protocol):
    def list_nodes(self) -> list[Node]: ...

    def submit_call(
        self, call_id: str, call: Callable[[], Any], nodes: list[Node], gpus: float
    ) -> None:
        """Run `call` on one of `nodes`, reserving the fraction `gpus` of a GPU."""

    def poll_results(self, timeout: float) -> dict[str, Any]:
        """Return new results by call ID, waiting up to `timeout` seconds for the first."""

    def close(self) -> None:
        """Terminate every process immediately."""
