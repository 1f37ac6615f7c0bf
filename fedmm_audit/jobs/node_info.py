"""Queries that validate each node before it receives a job."""

import platform
from dataclasses import dataclass
from functools import cache
from importlib.metadata import version
from pathlib import Path

from fedmm_audit.cache import file_digest, source_digest_without

_LIBRARIES = ("torch", "numpy", "numba", "scipy", "opacus", "scikit-learn", "transformers", "peft")


@dataclass(frozen=True)
class NodeInfo:
    software: dict[str, str]
    device: str
    """The device type that `device=auto` resolves to on the node."""
    free_gpu_bytes: int


@cache
def get_library_versions() -> dict[str, str]:
    """Return the versions of the libraries that can change a result."""
    return {name: version(name) for name in _LIBRARIES}


def get_software_versions() -> dict[str, str]:
    python = ".".join(platform.python_version_tuple()[:2])
    return {
        "Python": python,
        **get_library_versions(),
        "fedmm-audit source": source_digest_without("reporting"),
    }


def get_node_info(requested_device: str) -> NodeInfo:
    import torch

    from fedmm_audit import devices

    device = "cpu" if requested_device == "cpu" else devices.available()
    return NodeInfo(
        get_software_versions(), device, torch.cuda.mem_get_info()[0] if device == "cuda" else 0
    )


def find_unshared_path(files: dict[Path, str | None]) -> Path | None:
    """Return the first path that is missing or has another hash. None denotes a directory."""
    for path, expected in files.items():
        try:
            if not (path.is_dir() if expected is None else file_digest(path) == expected):
                return path
        except OSError:
            return path
    return None
