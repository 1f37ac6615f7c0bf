"""Messages between the clients and the server of the masking protocol."""

from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from fedmm_audit.secure_sum.encoding import Words

_ID_BYTES = 4


class PublicKeys(NamedTuple):
    """Two key pairs, so that recovering a dropout's mask key opens none of its ciphertexts."""

    channel: bytes
    mask: bytes


class UnmaskRequest(NamedTuple):
    """One flag for each client of the cohort."""

    contributed: NDArray[np.bool_]  # its masked vector arrived
    present: NDArray[np.bool_]  # it then passed the liveness check


class RevealedShares(NamedTuple):
    """One client's shares, by the client whose secret they belong to."""

    seeds: dict[int, bytes]  # of contributors' self-masks
    mask_keys: dict[int, bytes]  # of the private keys of clients whose vector did not arrive


@dataclass
class ServerView:
    """Everything that the server holds beside the sum. Each mapping is by sender."""

    positions: NDArray[np.int32]  # each client's index in the ring
    public_keys: dict[int, PublicKeys] = field(default_factory=dict)
    ciphertexts: dict[int, dict[int, bytes]] = field(default_factory=dict)
    masked: dict[int, Words] = field(default_factory=dict)
    revealed: dict[int, RevealedShares] = field(default_factory=dict)


def count_wire_bytes(message: object) -> int:
    """The size of a message without framing. Client IDs take four bytes, flags one."""
    if isinstance(message, bytes):
        return len(message)
    if isinstance(message, np.ndarray):
        return message.nbytes
    if isinstance(message, dict):
        return _ID_BYTES * len(message) + sum(map(count_wire_bytes, message.values()))
    if isinstance(message, tuple):
        return sum(map(count_wire_bytes, message))
    if isinstance(message, int):
        return _ID_BYTES
    raise TypeError(f"{type(message).__name__} is not a message")
