"""Where each named tensor lies in a flat vector."""

from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from math import prod
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from numpy import ndarray
    from torch import Tensor


@dataclass(frozen=True)
class Layout:
    shapes: dict[str, tuple[int, ...]]
    buffer_names: tuple[str, ...] = ()
    """The last tensors, which a forward pass writes and no optimizer trains."""

    @cached_property
    def sizes(self) -> list[int]:
        return [prod(shape) for shape in self.shapes.values()]

    @cached_property
    def size(self) -> int:
        return sum(self.sizes)

    @cached_property
    def parameter_count(self) -> int:
        """The number of entries before the buffers."""
        return self.size - sum(prod(self.shapes[name]) for name in self.buffer_names)

    @cached_property
    def slices(self) -> dict[str, slice]:
        spans = zip(self.shapes, self.sizes, accumulate(self.sizes), strict=True)
        return {name: slice(end - size, end) for name, size, end in spans}

    def split(self, flat: Tensor) -> dict[str, Tensor]:
        """Views of the last axis as the named tensors."""
        pieces = zip(self.shapes.items(), flat.split(self.sizes, dim=-1), strict=True)
        return {name: piece.view((*flat.shape[:-1], *shape)) for (name, shape), piece in pieces}

    def arrays(self, flat: ndarray) -> dict[str, ndarray]:
        """`split` for NumPy."""
        lead, spans = flat.shape[:-1], self.slices
        return {name: flat[..., spans[name]].reshape(lead + s) for name, s in self.shapes.items()}
