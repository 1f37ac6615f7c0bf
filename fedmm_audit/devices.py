"""Where a job's heavy arithmetic runs.

States, uploads and all that defenses and plug-ins are handed stay on the CPU. Local training and
attacks' searches move their tensors to `current()`, and bring the results back.
"""

import os
from collections.abc import Iterator
from contextlib import contextmanager

import torch

_current = torch.device("cpu")


def available() -> str:
    """The type of device that `device=auto` stands for here."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def use(name: str) -> None:
    global _current
    _current = torch.device(name)
    if _current.type == "cuda":
        # Attacks replay rounds, so a round must repeat bit for bit. They also solve for inputs
        # from small singular values, which TF32's ten bits would drown.
        os.environ.setdefault("CUBLAS_WORKSPACE_CONFIG", ":4096:8")
        torch.use_deterministic_algorithms(True, warn_only=True)
        torch.backends.cudnn.allow_tf32 = False


@contextmanager
def use_cpu() -> Iterator[None]:
    """Makes the CPU the current device inside the block."""
    global _current
    previous, _current = _current, torch.device("cpu")
    try:
        yield
    finally:
        _current = previous


def current() -> torch.device:
    return _current
