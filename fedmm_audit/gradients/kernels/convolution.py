"""A convolution and the max pooling after it, on maps stored as (positions, channels).

Pooling and ReLU leave a gradient at a quarter or an eighth of the convolution's outputs, so the
backward pass visits those alone.
"""

from math import prod

import numpy as np

from fedmm_audit.gradients.kernels import convolution_kernels as kernels
from fedmm_audit.gradients.kernels.compilation import allocate_aligned
from fedmm_audit.gradients.kernels.lanes import LANES
from fedmm_audit.gradients.kernels.layers import NO_GRADIENT, Result, Tape
from fedmm_audit.gradients.kernels.packing import Packing
from fedmm_audit.tracing.specs import ConvBlockSpec


def supports_block(block: ConvBlockSpec) -> bool:
    is_dense = block.stride == block.dilation == (1, 1)
    return is_dense and block.padding_before == block.padding_after and 8 % prod(block.window) == 0


def apply_conv_block(
    block: ConvBlockSpec,
    height: int,
    is_first: bool,
    tape: Tape,
    maps: np.ndarray,
    packing: Packing,
) -> Result:
    """A record that has any position keeps at least one."""
    weight, bias = tape.get_affine(block.affine)
    outputs, channels, weight_shape = *weight.shape[:2], weight.shape
    (tall, wide), (top, left), window = block.kernel, block.padding_before, block.window
    # The loops check no bounds.
    if maps.shape[1] != channels or (height > 1 and (packing.lengths % height).any()):
        raise ValueError(f"maps of shape {maps.shape} do not fit {block.affine.weight}")
    weight, widths = weight.reshape(outputs, channels, tall, wide), packing.lengths // height
    line_count = (height + 2 * top - tall + 1) // window[0]
    pooled_widths = np.maximum((widths + 2 * left - wide + 1) // window[1], 1) * (widths > 0)
    windows, cells = Packing(pooled_widths * line_count), prod(window)
    padded_width = max(int(widths.max()) + 2 * left, window[1] + wide - 1)
    shape = (len(widths), height + 2 * top, padded_width, channels)
    pitch, (inputs, padded) = padded_width * channels, _allocate_maps(shape)
    kernels.copy_maps(np.ascontiguousarray(maps), padded, widths, top, left, False)
    corners = kernels.find_corners(pooled_widths, line_count, *window, *shape[1:])
    blocks = allocate_aligned(_count_registers(outputs), tall * wide * channels + 1, LANES)
    kernels.fill_blocks(weight, bias, blocks)
    pooled, winners = allocate_aligned(2, len(corners) // cells, len(blocks) * LANES)
    kernels.convolve_windows(inputs, corners, cells, blocks, tall, pitch, pooled, winners)

    def restore_order(sums: np.ndarray) -> np.ndarray:
        restored = np.empty((len(sums) * outputs, channels, tall, wide), np.float32)
        kernels.copy_filters(restored, sums.reshape(len(restored), tall, -1), True)
        return restored.reshape(-1, *weight_shape)

    def run_backward(grad: np.ndarray) -> np.ndarray:
        accumulator = tape.accumulator
        lines = (outputs, tall, _count_registers(wide * channels) * LANES)
        sums = allocate_aligned(len(accumulator.bounds) - 1, *lines)
        filters = allocate_aligned(*lines)
        spread, by_position = _allocate_maps((0,) if is_first else shape)
        if not is_first:
            kernels.copy_filters(weight, filters, False)
        saved = (inputs, corners, cells, winners, pitch, windows.bounds[accumulator.bounds])
        kernels.accumulate_gradients(grad, *saved, filters, sums, spread, not is_first)
        sums[..., wide * channels :] = 0
        accumulator.add_explicit(block.affine.weight, sums, restore_order)
        if block.affine.bias:
            accumulator.add_bias(block.affine.bias, grad, windows)
        if is_first:
            return NO_GRADIENT
        input_gradient = np.empty(maps.shape, np.float32)
        kernels.copy_maps(input_gradient, by_position, widths, top, left, True)
        return input_gradient

    return np.ascontiguousarray(pooled[: windows.bounds[-1], :outputs]), windows, run_backward


def _count_registers(value_count: int) -> int:
    return -(-value_count // LANES)


def _allocate_maps(shape: tuple[int, ...]) -> tuple[np.ndarray, np.ndarray]:
    """Zeros: flat, with room for a register that reaches past the end, and in `shape`."""
    flat = allocate_aligned(prod(shape) + LANES)
    return flat, flat[:-LANES].reshape(shape)
