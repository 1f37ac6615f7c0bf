"""Reading the arguments of traced torch functions as layer descriptions."""

from dataclasses import replace
from math import prod
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from fedmm_audit.tracing.graph import Operation, ParameterName
from fedmm_audit.tracing.specs import AffineSpec, ConvBlockSpec, GruSpec, Pair, Weights
from fedmm_audit.tracing.tracer import DROPOUT_FUNCTIONS

CONVOLUTION_FUNCTIONS = ("conv1d", "conv2d")
POOLING_FUNCTIONS = ("max_pool1d", "max_pool2d")
RELU_FUNCTIONS = ("relu", "relu_")
TRANSPOSING_FUNCTIONS = ("permute", "transpose", "movedim", "mT", "T")
LAYOUT_FUNCTIONS = (
    *TRANSPOSING_FUNCTIONS,
    *("view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze", "contiguous"),
    *("__getitem__", "to", "float", "clone", "pad", "cat", "index_select", "masked_fill"),
    *("_pack_padded_sequence", "unbind", "split", "chunk", "stack", "add", "sub", "mul", "div"),
)
"""Rearrangements, masks and scalings."""


def parse_affine(layer: Operation) -> AffineSpec | None:
    """Of `linear` or a convolution. None unless its weight is a trainable parameter."""
    return _build_affine(layer.get_argument(1, "weight"), layer.get_argument(2, "bias"))


def parse_conv_block(
    layer: Operation, following: list[Operation], weights: Weights
) -> ConvBlockSpec | None:
    """`following` are the operations up to the next layer. The caller verifies the result."""
    if layer.name not in CONVOLUTION_FUNCTIONS or not (affine := parse_affine(layer)):
        return None
    inputs, weight = layer.get_argument(0, "input"), weights[affine.weight]
    if layer.get_argument(6, "groups", 1) != 1 or inputs.dim() != weight.dim():
        return None
    # A bias that is frozen or computed is not part of the description.
    if not affine.bias and layer.get_argument(2, "bias") is not None:
        return None
    rank = weight.dim() - 2
    kernel = _to_pair(weight.shape[2:], rank)
    dilation = _to_pair(layer.get_argument(5, "dilation", 1), rank)
    padding = layer.get_argument(4, "padding", 0)
    if padding == "same":
        totals = [step * (size - 1) for step, size in zip(dilation, kernel, strict=True)]
    else:
        totals = [2 * size for size in _to_pair(0 if padding == "valid" else padding, rank, 0)]
    left, right, top, bottom = get_explicit_padding(layer)
    block = ConvBlockSpec(
        affine,
        kernel,
        (top + totals[0] // 2, left + totals[1] // 2),
        (bottom + (totals[0] + 1) // 2, right + (totals[1] + 1) // 2),
        _to_pair(layer.get_argument(3, "stride", 1), rank),
        dilation,
        dropout=compute_dropout_rate(following),
    )
    for index, operation in enumerate(following):
        if operation.name in POOLING_FUNCTIONS:
            return replace(
                block,
                window=_to_pair(operation.get_argument(1, "kernel_size"), rank),
                drops_before_pooling=compute_dropout_rate(following[:index]) > 0,
            )
    return block


def get_explicit_padding(convolution: Operation) -> tuple[int, ...]:
    """(left, right, top, bottom) of a zero `pad` directly before the convolution."""
    for source in convolution.sources:
        is_constant = source.name == "pad" and source.get_argument(2, "mode") in (None, "constant")
        if is_constant and not source.get_argument(3, "value"):
            amounts = tuple(source.get_argument(1, "pad"))
            if len(amounts) <= 2 * (convolution.get_argument(0, "input").dim() - 2):
                return (*amounts, 0, 0)[:4]
    return 0, 0, 0, 0


def get_input_maps(convolution: Operation) -> Tensor:
    """Its input as (records, height, width, channels), without explicit padding."""
    maps = convolution.get_argument(0, "input")
    maps = maps.unsqueeze(2) if maps.dim() == 3 else maps
    cropping = [-amount for amount in get_explicit_padding(convolution)]
    return functional.pad(maps, cropping).permute(0, 2, 3, 1)


def compute_dropout_rate(operations: list[Operation]) -> float:
    """The joint rate of the active dropout calls among `operations`."""
    return 1 - prod(
        1 - operation.get_argument(1, "p", 0.5)
        for operation in operations
        if operation.name in DROPOUT_FUNCTIONS
        and operation.get_argument(2, "training", operation.kwargs.get("train", True))
    )


def is_packed(gru: Operation) -> bool:
    """torch.gru takes (data, batch_sizes, state, weights, ...) or (input, state, weights, ...)."""
    return not isinstance(gru.args[2], list | tuple)


def parse_gru(layer: Operation) -> GruSpec | None:
    """None unless the first layer is trainable and starts from a zero state."""
    if layer.name != "gru":
        return None
    state, weights, has_bias, _, _, _, bidirectional = layer.args[1 + is_packed(layer) :][:7]
    count = 4 if has_bias else 2
    weights = weights[: count * (1 + bidirectional)]
    if not isinstance(state, Tensor) or state.any() or layer.args[0].dim() + is_packed(layer) != 3:
        return None
    if is_packed(layer) and layer.args[1][-1] != layer.args[1][0]:
        return None
    if not all(isinstance(weight, ParameterName) for weight in weights):
        return None

    def parse_direction(parameters: list[ParameterName]) -> GruSpec:
        names = [parameter.name for parameter in parameters]
        biases = [*names[2:], None, None]
        return GruSpec(AffineSpec(names[0], biases[0]), AffineSpec(names[1], biases[1]))

    reverse = parse_direction(weights[count:]) if bidirectional else None
    return replace(parse_direction(weights[:count]), reverse=reverse)


def get_input_features(layer: Operation) -> Tensor:
    """The input of `linear` or `gru`, as (records, positions, width). Packed records must be
    equally long."""
    inputs = layer.get_argument(0, "input")
    if layer.name != "gru":
        return torch.atleast_2d(inputs).unsqueeze(1).flatten(1, -2)
    if is_packed(layer):
        return inputs.unflatten(0, (len(layer.args[1]), -1)).transpose(0, 1)
    batch_first = layer.args[8]
    return inputs if batch_first else inputs.transpose(0, 1)


def _build_affine(weight: Any, bias: Any) -> AffineSpec | None:
    if not isinstance(weight, ParameterName):
        return None
    return AffineSpec(weight.name, bias.name if isinstance(bias, ParameterName) else None)


def _to_pair(size: Any, rank: int, unused_axis: int = 1) -> Pair:
    sizes = [size] if isinstance(size, int) else list(size)
    return (unused_axis, sizes[0]) if rank == 1 else (sizes[0], sizes[-1])
