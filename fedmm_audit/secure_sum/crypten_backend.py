"""Secure aggregation by additive secret sharing, with CrypTen servers in subprocesses."""

import os
import secrets
import socket
import subprocess
import sys
import tempfile
import time
import weakref
from collections.abc import Callable, Mapping
from contextlib import suppress
from importlib.util import find_spec
from typing import Self

import numpy as np

from fedmm_audit.errors import InputError, RunError
from fedmm_audit.secure_sum import crypten_party
from fedmm_audit.secure_sum.crypten_party import HEADER, READY, SECONDS
from fedmm_audit.secure_sum.encoding import Words
from fedmm_audit.secure_sum.masks import KEY_BYTES, Mask, apply_masks
from fedmm_audit.secure_sum.meter import Meter
from fedmm_audit.secure_sum.rounds import (
    Outcome,
    ProtocolAbort,
    Stage,
    check_round,
    list_present_clients,
    require_quorum,
)

INSTALL_COMMAND = "pip install omegaconf && pip install --no-deps crypten==0.4.1"
_POLL_SECONDS = 0.1


def require_installed() -> None:
    """Raise an `InputError` unless the backend can run here. This imports nothing."""
    if os.name != "posix":
        raise InputError("CrypTen's servers need Linux or macOS. Use the masking backend.")
    if not (find_spec("crypten") and find_spec("omegaconf")):
        raise InputError(f"The crypten backend is not installed. Run: {INSTALL_COMMAND}")


def make_additive_shares(vector: Words, parties: int) -> Words:
    """Rows that sum to `vector` modulo 2^32. Without any one of them, the rest are random."""
    keys = [secrets.token_bytes(KEY_BYTES) for _ in range(parties - 1)]
    shares = np.zeros((parties, vector.size), np.uint32)
    shares[0] = vector
    apply_masks(shares, [[Mask(k, subtract=True) for k in keys], *([Mask(k)] for k in keys)])
    return shares


class CryptenServers:
    """Server processes that run from construction until `close`, or until this process exits.

    If a server exits, or sends nothing for `timeout` seconds, all stop and `RunError` is raised.
    """

    def __init__(self, parties: int = 3, timeout: float = 120.0) -> None:
        require_installed()
        if parties < 2:
            raise InputError(f"Secret sharing needs at least 2 servers, got {parties}.")
        self.timeout = timeout
        self._parties: list[_Party] = []
        self._finalizer = weakref.finalize(self, _stop_parties, self._parties)
        # File-based rendezvous avoids opening a port.
        with tempfile.TemporaryDirectory(prefix="fedmm-audit-crypten-") as rendezvous_directory:
            try:
                for rank in range(parties):
                    self._parties.append(_Party(rank, parties, rendezvous_directory))
                for party in self._parties:
                    self._receive_bytes(party, len(READY))
            except BaseException:
                self.close()
                raise

    @property
    def pids(self) -> list[int]:
        return [party.process.pid for party in self._parties]

    def sum(
        self, vectors: Words, threshold: int, dropouts: Mapping[int, Stage] | None = None
    ) -> Outcome:
        """As `masked_sum`, except that a client may drop out once it has sent its shares."""
        dropouts = dropouts or {}
        check_round(vectors, threshold, dropouts)
        if not self._finalizer.alive:
            raise RunError("The CrypTen servers have been closed.")
        meter = Meter(len(vectors))
        senders = list_present_clients(Stage.VECTOR, len(vectors), dropouts)
        try:
            require_quorum(len(senders), threshold)
            return meter.build_outcome(self._run_protocol(vectors, senders, meter), senders)
        except ProtocolAbort as abort:
            return meter.build_outcome(abort, senders)
        except BaseException:
            self.close()  # an interrupted round leaves unread bytes in the sockets
            raise

    def close(self) -> None:
        self._finalizer()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _run_protocol(self, vectors: Words, senders: list[int], meter: Meter) -> Words:
        size = vectors.shape[1]
        for party in self._parties:
            self._transfer_bytes(party.connection.send, memoryview(HEADER.pack(len(senders), size)))
        for client in senders:
            with meter.clients.measure():
                shares = make_additive_shares(vectors[client], len(self._parties))
            for party, share in zip(self._parties, shares, strict=True):
                self._transfer_bytes(party.connection.send, share.view(np.uint8).data)
            meter.upload_bytes += shares.nbytes
        for party in self._parties:
            meter.server.seconds += SECONDS.unpack(self._receive_bytes(party, SECONDS.size))[0]
        return np.frombuffer(self._receive_bytes(self._parties[0], 4 * size), np.uint32)

    def _receive_bytes(self, party: _Party, size: int) -> bytearray:
        buffer = bytearray(size)
        self._transfer_bytes(party.connection.recv_into, memoryview(buffer))
        return buffer

    def _transfer_bytes(
        self, transfer_chunk: Callable[[memoryview], int], data: memoryview
    ) -> None:
        """Send or fill all of `data`. Poll every server, since one may block on a dead peer."""
        deadline = time.monotonic() + self.timeout
        while data:
            byte_count = 0
            with suppress(TimeoutError, ConnectionError):
                byte_count = transfer_chunk(data)
            if byte_count:
                data, deadline = data[byte_count:], time.monotonic() + self.timeout
                continue
            if exit_messages := [
                p.format_exit_message() for p in self._parties if p.process.poll() is not None
            ]:
                raise RunError("\n".join(exit_messages))
            if time.monotonic() > deadline:
                raise RunError(f"A CrypTen server was silent for {self.timeout:g} seconds.")
            time.sleep(_POLL_SECONDS / 10)  # a socket fails before the exit status is set


class _Party:
    """One server's process, its socket and its output log."""

    def __init__(self, rank: int, parties: int, rendezvous_directory: str) -> None:
        self._rank = rank
        self._log = tempfile.TemporaryFile()  # noqa: SIM115 (closed in `stop`)
        self.connection, child_socket = socket.socketpair()
        self.connection.settimeout(_POLL_SECONDS)
        environment = {
            "RANK": str(rank),
            "WORLD_SIZE": str(parties),
            "DISTRIBUTED_BACKEND": "gloo",
            "RENDEZVOUS": f"file://{rendezvous_directory}/rendezvous",
            "GLOO_SOCKET_IFNAME": "lo" if sys.platform == "linux" else "lo0",
            "TORCH_GLOO_LAZY_INIT": "0",  # the rendezvous file is deleted after start-up
            "CUDA_VISIBLE_DEVICES": "",
            "OMP_NUM_THREADS": "1",
        }
        with child_socket:
            arguments = [str(child_socket.fileno()), str(os.getpid()), rendezvous_directory]
            self.process = subprocess.Popen(
                # -P keeps the script's directory off the import path.
                [sys.executable, "-P", crypten_party.__file__, *arguments],
                env=os.environ | environment,
                pass_fds=[child_socket.fileno()],
                stdin=subprocess.DEVNULL,
                stdout=self._log,
                stderr=subprocess.STDOUT,
            )

    def format_exit_message(self) -> str:
        self._log.seek(0)
        lines = self._log.read().decode(errors="replace").strip().splitlines()
        summary = f"CrypTen server {self._rank} ended with status {self.process.returncode}."
        return " ".join([summary, *lines[-1:]])

    def stop(self) -> None:
        self.process.kill()  # it has no state between rounds, and may be blocked
        self.process.wait()
        self.connection.close()
        self._log.close()


def _stop_parties(parties: list[_Party]) -> None:
    for party in parties:
        party.stop()
