"""Random streams that depend on their purpose alone, never on the order of work."""

import zlib
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    import torch


def derive_rng(seed: int, purpose: str, *position: int) -> np.random.Generator:
    """The generator for one purpose at one position, such as a round and a client."""
    key = (zlib.crc32(purpose.encode()), *position)
    return np.random.default_rng(np.random.SeedSequence(seed, spawn_key=key))


def torch_generator(randomness: np.random.Generator) -> torch.Generator:
    import torch

    return torch.Generator().manual_seed(int(randomness.integers(2**63)))


def standard_normal(randomness: np.random.Generator, size: int) -> torch.Tensor:
    """Twice as fast as NumPy's. Torch's has 32-bit seeds, which repeat in a long run."""
    import torch

    # Box and Muller's transform: a radius and an angle give two values.
    bits = randomness.bit_generator.random_raw(size // 2 + 1).view(np.uint32).reshape(2, -1)
    radius, angle = bits.astype(np.float32)
    radius += 0.5
    np.log(np.multiply(radius, 2**-32, out=radius), out=radius)
    np.sqrt(np.multiply(radius, -2, out=radius), out=radius)
    angle *= 2 * np.pi * 2**-32
    noise = bits.view(np.float32)
    np.sin(angle, out=noise[0])
    np.cos(angle, out=noise[1])
    noise *= radius
    return torch.from_numpy(noise.reshape(-1)[:size])
