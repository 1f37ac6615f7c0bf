"""The arithmetic that no contender can avoid, and the best rate at which this machine does it."""

import os
from collections.abc import Callable
from time import process_time
from timeit import repeat

import numpy as np
import torch
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from plain import PlainClassifier
from tasks import Aggregation, Training, Workload
from torch.utils.flop_counter import FlopCounterMode

_SIDE = 768
_KEYSTREAM_BYTES = 2**17


def count_product_operations(task: Training) -> int:
    """Of every record's forward and backward pass, without padding."""
    model, rows = PlainClassifier(task, channels_last=False), np.concatenate(task.batches)
    lengths = np.stack([column[rows] for column in task.lengths.values()], axis=1)
    _, firsts, counts = np.unique(lengths, axis=0, return_index=True, return_counts=True)
    total = 0
    for row, count in zip(rows[firsts], counts, strict=True):
        with FlopCounterMode(display=False) as counter:
            model.compute_loss(*model.build_batch(row[None])).backward()
        total += int(count) * counter.get_total_flops()
    return total


def build_product_floor(task: Training) -> Workload:
    """The seconds that the task's products take at the rate of large float32 matrices."""
    operations, matrix = count_product_operations(task), torch.rand(_SIDE, _SIDE)
    array, blocked = matrix.numpy(), matrix.to_mkldnn()
    implementations = [
        lambda: array @ array,
        lambda: matrix @ matrix,
        lambda: torch._C._nn.mkldnn_linear(blocked, blocked),
    ]
    return lambda: np.array(
        operations / (2 * _SIDE**3) * min(_time_calls(multiply, 1) for multiply in implementations)
    )


def build_mask_floor(task: Aggregation) -> Workload:
    """The seconds that AES takes to expand each pair's mask once and each self mask twice."""
    size = 4 * task.values * task.clients * (task.neighbours / 2 + 2)
    cipher = Cipher(algorithms.AES(os.urandom(32)), modes.GCM(bytes(12))).encryptor()
    zeros, output = bytes(_KEYSTREAM_BYTES), bytearray(_KEYSTREAM_BYTES + 16)
    return lambda: np.array(
        size / _KEYSTREAM_BYTES * _time_calls(lambda: cipher.update_into(zeros, output), 200)
    )


def _time_calls(function: Callable[[], object], calls: int) -> float:
    return min(repeat(function, timer=process_time, repeat=8, number=calls)) / calls
