"""The backward pass of pooling and ReLU, with a softmax in the place of their hard choice.

The hard choice has no slope, so it could never tell a search to choose otherwise. Maps are
(records, height, width, channels).
"""

from math import log

import torch
from torch import Tensor
from torch.nn import functional


class SoftPooling:
    def __init__(self, outputs: Tensor, window: tuple[int, int], temperature: float) -> None:
        self.window, self.shape, self.sharpness = window, outputs.shape, 1 / temperature
        # Powers of two are several times faster than those of e.
        factor = self.sharpness / log(2)
        top = functional.max_pool2d(outputs.permute(0, 3, 1, 2), window).permute(0, 2, 3, 1)
        shift = top.mul_(-factor)[:, :, None, :, None]
        self.odds = torch.add(shift, self._split_windows(outputs), alpha=factor).exp2_()
        self.among_cells = self._sum_windows(self.odds)
        self.total = shift.exp2_().add_(self.among_cells)

    def route(self, upstream: Tensor) -> Tensor:
        """The outputs' gradient, from that of the features."""
        return self._merge_windows(self.odds * (upstream.reshape(self.total.shape) / self.total))

    def route_past_relu(self, upstream: Tensor) -> Tensor:
        return self._merge_windows(
            self.odds * (upstream.reshape(self.total.shape) / self.among_cells)
        )

    def backward(self, for_features: Tensor, routed: Tensor, for_routed: Tensor) -> Tensor:
        """`route_past_relu(for_features)`, plus the outputs' gradient through what `route` gave.
        Uses up `for_routed`."""
        moved = self._split_windows(for_routed.mul_(routed))
        shared = for_features.reshape(self.total.shape) / self.among_cells
        shared.addcdiv_(self._sum_windows(moved), self.total, value=-self.sharpness)
        return self._merge_windows(moved.mul_(self.sharpness).addcmul_(self.odds, shared))

    def _split_windows(self, maps: Tensor) -> Tensor:
        height, width = (self.shape[axis + 1] // self.window[axis] for axis in (0, 1))
        used = maps[:, : height * self.window[0], : width * self.window[1]]
        return used.unflatten(2, (width, -1)).unflatten(1, (height, -1))

    def _merge_windows(self, cells: Tensor) -> Tensor:
        maps = cells.flatten(3, 4).flatten(1, 2)
        spare = (0, 0, 0, self.shape[2] - maps.shape[2], 0, self.shape[1] - maps.shape[1])
        return functional.pad(maps, spare) if any(spare) else maps

    def _sum_windows(self, cells: Tensor) -> Tensor:
        maps = cells.flatten(3, 4).flatten(1, 2).permute(0, 3, 1, 2)
        sums = functional.avg_pool2d(maps, self.window, divisor_override=1)
        return sums.permute(0, 2, 3, 1)[:, :, None, :, None]
