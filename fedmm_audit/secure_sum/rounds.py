"""Input validation and result types that both backends share."""

from collections.abc import Mapping
from dataclasses import dataclass
from enum import IntEnum

import numpy as np

from fedmm_audit.errors import InputError
from fedmm_audit.secure_sum.encoding import Words
from fedmm_audit.secure_sum.messages import ServerView


class Stage(IntEnum):
    """The steps of a round, in order. A dropout names the first step that the client misses."""

    KEYS = 0
    SHARES = 1
    VECTOR = 2
    UNMASKING = 3


@dataclass(frozen=True)
class Outcome:
    """A round's result and its cost. Costs per client are means over the whole cohort."""

    total: Words | None  # modulo 2^32; None when the round aborted
    contributors: tuple[int, ...]  # the rows in `total`
    abort_reason: str | None
    view: ServerView | None  # None under CrypTen, where shares stay in the servers' processes
    client_seconds: float
    server_seconds: float
    upload_bytes: float
    download_bytes: float


class ProtocolAbort(Exception):
    """A party aborts the round."""


def require_quorum(remaining: int, threshold: int) -> None:
    if remaining < threshold:
        raise ProtocolAbort(f"clients remaining: {remaining}, below the threshold of {threshold}")


def list_present_clients(stage: Stage, clients: int, dropouts: Mapping[int, Stage]) -> list[int]:
    return [c for c in range(clients) if c not in dropouts or dropouts[c] > stage]


def check_threshold(clients: int, threshold: int) -> None:
    if not (1 <= threshold <= clients and isinstance(threshold, int | np.integer)):
        raise InputError(
            f"The threshold must be a count from 1 to the cohort's {clients}, got {threshold}."
        )


def check_round(vectors: Words, threshold: int, dropouts: Mapping[int, Stage]) -> None:
    if vectors.dtype != np.uint32 or vectors.ndim != 2:
        raise InputError(
            "A secure sum takes a uint32 matrix with a row for each client, "
            f"got {vectors.dtype} of shape {vectors.shape}."
        )
    check_threshold(len(vectors), threshold)
    for client, stage in dropouts.items():
        if client not in range(len(vectors)) or not isinstance(stage, Stage):
            raise InputError(
                f"A dropout maps one of the {len(vectors)} rows to a Stage, "
                f"got {client!r}: {stage!r}."
            )
