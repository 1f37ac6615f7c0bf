"""One CrypTen server, run as a script: it adds up the shares it is sent, and reveals the sum.

Its socket to the parent carries raw bytes. It sends READY once. Each round it then receives a
HEADER and that many shares, and answers with SECONDS, followed at rank 0 by the sum.
"""

import os
import shutil
import socket
import struct
import sys
import threading
import time
from types import ModuleType
from typing import Any

import numpy as np

READY = b"\x01"
HEADER = struct.Struct("<QQ")  # shares, and values in each
SECONDS = struct.Struct("<d")


def main(descriptor: int, parent_pid: int, rendezvous_directory: str) -> None:
    threading.Thread(
        target=_exit_with_parent, args=(parent_pid, rendezvous_directory), daemon=True
    ).start()
    crypten = _import_crypten()
    crypten.init()
    with socket.socket(fileno=descriptor) as connection, connection.makefile("rb") as reader:
        connection.sendall(READY)
        while header := reader.read(HEADER.size):
            connection.sendall(_sum_round(crypten, reader, *HEADER.unpack(header)))


def _sum_round(crypten: Any, reader: Any, share_count: int, size: int) -> bytes:
    import torch

    start_time = time.process_time()  # CPU time excludes waiting for the clients
    total = crypten.mpc.MPCTensor.from_shares(torch.zeros(size, dtype=torch.int64), precision=0)
    for _ in range(share_count):
        share = np.frombuffer(reader.read(4 * size), np.uint32, size)
        # CrypTen adds modulo 2^64. In the low half, the revealed carries would tell how many
        # clients' values were negative; in the high half they drop out.
        widened = np.left_shift(share, 32, dtype=np.int64)
        total.add_(crypten.mpc.MPCTensor.from_shares(torch.from_numpy(widened), precision=0))
    revealed = total.reveal(dst=0)  # undecoded: CrypTen's decoder misrounds large negatives
    words = b"" if revealed is None else (revealed.numpy() >> 32).astype(np.uint32).tobytes()
    return SECONDS.pack(time.process_time() - start_time) + words


def _import_crypten() -> Any:
    # Its model converter imports ONNX and parts of torch that are gone. Sums need neither.
    stub = ModuleType("crypten.nn.onnx_converter")
    vars(stub).update(from_onnx=None, from_pytorch=None, from_tensorflow=None, TF_AND_TF2ONNX=False)
    sys.modules[stub.__name__] = stub
    import crypten

    return crypten


def _exit_with_parent(parent_pid: int, rendezvous_directory: str) -> None:
    # A server blocked on its peers does not detect a closed socket, so poll the parent's PID.
    while os.getppid() == parent_pid:
        time.sleep(0.2)
    shutil.rmtree(rendezvous_directory, ignore_errors=True)
    os._exit(1)


if __name__ == "__main__":
    main(int(sys.argv[1]), int(sys.argv[2]), sys.argv[3])
