"""Descriptions of the layers that solvers invert, independent of how a model is written.

Parameters are given by their names in the model's layout. Feature maps are (records, height,
width, channels); a signal has height 1.
"""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from itertools import count

import torch
from torch import Tensor
from torch.nn import functional

Pair = tuple[int, int]
Weights = Mapping[str, Tensor]


@dataclass(frozen=True, eq=False)
class AffineSpec:
    """A weight with a row or a filter for each output, and its bias if it has one."""

    weight: str
    bias: str | None
    columns: slice | Tensor = field(default_factory=lambda: slice(None))
    """The weight's input columns that belong to the encoder, in the order of its features."""

    @property
    def parameter_names(self) -> frozenset[str]:
        return frozenset(name for name in (self.weight, self.bias) if name)

    def select_columns(self, weight: Tensor) -> Tensor:
        """Of the weight, or of a tensor of its shape, as (outputs, inputs)."""
        return weight.flatten(1)[:, self.columns]

    def build_matrix(self, tensors: Weights) -> Tensor:
        """(outputs, inputs + 1), with the bias last. A missing bias is a column of zeros."""
        weight = self.select_columns(tensors[self.weight])
        bias = tensors[self.bias] if self.bias else weight.new_zeros(len(weight))
        return torch.column_stack((weight, bias))


@dataclass(frozen=True)
class ConvBlockSpec:
    """A zero-padded convolution, then ReLU, non-overlapping max pooling and dropout in any order.
    Each pair is (height, width)."""

    affine: AffineSpec
    kernel: Pair
    padding_before: Pair
    padding_after: Pair
    stride: Pair = (1, 1)
    dilation: Pair = (1, 1)
    window: Pair = (1, 1)
    dropout: float = 0.0
    drops_before_pooling: bool = False
    """Then a window's output need not be its largest activation."""

    @property
    def extent(self) -> int:
        """The steps from a filter's first tap to its last, along the width."""
        return self.dilation[1] * (self.kernel[1] - 1) + 1

    @property
    def symmetric_padding(self) -> Pair:
        (top, left), (bottom, right) = self.padding_before, self.padding_after
        return min(top, bottom), min(left, right)

    def pad_asymmetric(self, maps: Tensor, sign: int = 1) -> Tensor:
        """Adds the padding beyond `symmetric_padding`, or with `sign` -1 removes it."""
        amounts = [
            sign * (side[axis] - self.symmetric_padding[axis])
            for axis in (1, 0)
            for side in (self.padding_before, self.padding_after)
        ]
        return functional.pad(maps, (0, 0, *amounts)) if any(amounts) else maps

    def convolve(self, weights: Weights, maps: Tensor) -> Tensor:
        weight, bias = weights[self.affine.weight], self.affine.bias
        return functional.conv2d(
            self.pad_asymmetric(maps).contiguous().permute(0, 3, 1, 2),
            weight.view(*weight.shape[:2], *self.kernel),
            weights[bias] if bias else None,
            self.stride,
            self.symmetric_padding,
            self.dilation,
        ).permute(0, 2, 3, 1)

    def pool_and_rectify(self, maps: Tensor) -> Tensor:
        pooled = functional.max_pool2d(maps.permute(0, 3, 1, 2), self.window)
        return pooled.permute(0, 2, 3, 1).relu()

    def count_outputs(self, steps: int) -> int:
        """The pooled outputs along the width, for `steps` inputs."""
        padded = steps + self.padding_before[1] + self.padding_after[1]
        return ((padded - self.extent) // self.stride[1] + 1) // self.window[1]

    def count_inputs(self, outputs: int, skips_padding: bool) -> int:
        """The most input steps on which a record's first `outputs` pooled steps depend. With
        `skips_padding`, the record ends there, and inputs past its end are zero."""
        stride, window, left = self.stride[1], self.window[1], self.padding_before[1]
        read = (outputs * window - 1) * stride + self.extent - left
        longest = read + window * stride - 1 - self.padding_after[1]
        return min(read, longest) if skips_padding else read

    def extract_patches(self, maps: Tensor) -> Tensor:
        """(records, positions, values), in the order of a flattened filter."""
        padded = self.pad_asymmetric(maps).permute(0, 3, 1, 2)
        return functional.unfold(
            padded, self.kernel, self.dilation, self.symmetric_padding, self.stride
        ).mT


@dataclass(frozen=True)
class GruSpec:
    """The first layer of a GRU that starts from a zero state, with torch's order of gates."""

    input: AffineSpec
    hidden: AffineSpec
    reverse: GruSpec | None = None
    """The backward direction of a bidirectional GRU."""

    @property
    def layers(self) -> list[AffineSpec]:
        return [self.input, self.hidden, *(self.reverse.layers if self.reverse else ())]


@dataclass(frozen=True, eq=False)
class InputScaling:
    """`scale * record + offset`. Both broadcast to a record of any length."""

    scale: Tensor = field(default_factory=lambda: torch.ones(()))
    offset: Tensor = field(default_factory=lambda: torch.zeros(()))

    def apply(self, values: Tensor) -> Tensor:
        return torch.addcmul(self.offset.to(values), self.scale.to(values), values)

    def invert(self, scaled: Tensor) -> Tensor:
        return (scaled - self.offset.to(scaled)) / self.scale.to(scaled)


@dataclass(frozen=True, eq=False)
class EncoderSpec:
    """The path from one modality to its projection, which is the first dense layer or the input
    weights of a GRU. The projection's gradient is a sum of outer products with the features."""

    projection: AffineSpec | None = None
    extract_features: Callable[[Weights, Tensor], Tensor] | None = None
    """From weights and records of equal length, to the projection's inputs as (records,
    positions, width), without dropout."""
    table: str | None = None
    """The embedding table that reads the tokens."""
    scaling: InputScaling | None = None
    """Set if the first block, or else the projection, reads the scaled input."""
    blocks: tuple[ConvBlockSpec, ...] = ()
    """The last one feeds the projection. If `unmatched` is set, only its convolution is known."""
    gru: GruSpec | None = None
    """Set if the projection is its input weights."""
    unmatched: str | None = None
    """The first layer that no solver matches, as in "LSTM at `encoder.rnn`"."""
    first_layer: AffineSpec | None = None
    """The first convolution or dense layer, whether or not a solver matches it."""
    flattens: bool = False
    """Whether the projection reads all positions of a record as one vector."""
    rectifies_projection: bool = False
    feature_dropout: float = 0.0
    """The rate between the projection and the layer before it."""
    has_signed_features: bool = False
    """Whether the GRU's inputs may be negative. Set only if `unmatched` is."""
    skips_padding: bool = False
    """Whether each block reads zeros past a record's end, or for text the GRU stops there."""

    @property
    def min_steps(self) -> int:
        """The shortest signal that gives an output. Shorter ones are padded with zeros."""
        steps = 1
        for block in reversed(self.blocks):
            steps = next(n for n in count(1) if block.count_outputs(n) >= steps)
        return steps


@dataclass(frozen=True, eq=False)
class OutputSpec:
    """The last dense layer, which has an output for each class."""

    affine: AffineSpec
    extract_features: Callable[[Weights, dict[str, Tensor], dict[str, Tensor]], Tensor] | None = (
        None
    )
    """From weights, values and lengths to the layer's inputs. None if the layer has a bias and
    its inputs are never negative."""


def trace_blocks(
    blocks: tuple[ConvBlockSpec, ...], weights: Weights, maps: Tensor
) -> tuple[Tensor, list[tuple[Tensor, Tensor]]]:
    """The last block's output without dropout, and each convolution's input and output."""
    activations = []
    for block in blocks:
        activations.append((maps, block.convolve(weights, maps)))
        maps = block.pool_and_rectify(activations[-1][1])
    return maps, activations


def to_maps(records: Tensor) -> Tensor:
    """Images as (records, channels, height, width), or signals as (records, steps, channels)."""
    return records.permute(0, 2, 3, 1) if records.dim() == 4 else records.unsqueeze(1)
