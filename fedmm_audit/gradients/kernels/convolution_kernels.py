"""The loops of `convolution`. Unsigned indices spare them the check for negative ones."""

import numpy as np
from numpy import uintp

from fedmm_audit.gradients.kernels.compilation import kernel
from fedmm_audit.gradients.kernels.lanes import (
    LANES,
    add_product,
    broadcast,
    load_lanes,
    select_if_greater,
    store_lanes,
)

_TILE = 64
"""Windows whose inputs stay in the nearest cache while every filter reads them."""
_AT_ONCE = 8
"""Outputs in progress, which is as many as keep the processor's multipliers busy."""


@kernel
def copy_maps(
    maps: np.ndarray, padded: np.ndarray, widths: np.ndarray, top: int, left: int, back: bool
) -> None:
    """Into (records, height, width, channels) with margins, or `back` out of that."""
    records, height, width, channels = padded.shape
    packed, flat, here = maps.reshape(-1), padded.reshape(-1), uintp(0)
    for record in range(records):
        run = uintp(widths[record] * channels)
        for y in range(top, height - top):
            there = uintp(((record * height + y) * width + left) * channels)
            for i in range(run):
                if back:
                    packed[here + i] = flat[there + i]
                else:
                    flat[there + i] = packed[here + i]
            here += run


@kernel
def copy_filters(weight: np.ndarray, lines: np.ndarray, back: bool) -> None:
    """Into the order of the maps, with channels last, or `back`."""
    outputs, channels, tall, wide = weight.shape
    for output in range(outputs):
        for y in range(tall):
            for x in range(wide):
                for c in range(channels):
                    if back:
                        weight[output, c, y, x] = lines[output, y, uintp(x * channels + c)]
                    else:
                        lines[output, y, uintp(x * channels + c)] = weight[output, c, y, x]


@kernel
def fill_blocks(weight: np.ndarray, bias: np.ndarray, blocks: np.ndarray) -> None:
    """A block has a filter in each lane: its weights in the order of the maps, then its bias."""
    outputs, channels, tall, wide = weight.shape
    taps = weight.reshape(outputs, channels, tall * wide)
    for output in range(outputs):
        block, lane = uintp(output // LANES), uintp(output % LANES)
        blocks[block, -1, lane] = bias[output]
        for tap in range(tall * wide):
            for c in range(channels):
                blocks[block, uintp(tap * channels + c), lane] = taps[output, c, tap]


@kernel
def find_corners(
    narrowed: np.ndarray, lines: int, tall: int, wide: int, height: int, width: int, channels: int
) -> np.ndarray:
    """Where in the padded inputs each output's patch starts, window after window. Spare ones at
    the end make up whole sets of `_AT_ONCE`."""
    count = narrowed.sum() * lines * tall * wide
    found, offset = np.zeros(count + -count % _AT_ONCE, uintp), 0
    for record in range(len(narrowed)):
        for line in range(lines):
            for column in range(narrowed[record]):
                for y in range(line * tall, (line + 1) * tall):
                    for x in range(column * wide, (column + 1) * wide):
                        found[uintp(offset)] = ((record * height + y) * width + x) * channels
                        offset += 1
    return found


@kernel
def convolve_windows(
    inputs: np.ndarray,
    starts: np.ndarray,
    cells: int,
    blocks: np.ndarray,
    tall: int,
    pitch: int,
    pooled: np.ndarray,
    winners: np.ndarray,
) -> None:
    """Fills in each window's largest output, and the first of its cells that has it."""
    size, results = blocks.shape[1], np.empty(_AT_ONCE * LANES, np.float32)
    run, windows_at_once = uintp((size - 1) // tall), _AT_ONCE // cells
    for tile in range(0, len(pooled), _TILE):
        for block in range(len(blocks)):
            for first in range(tile, min(tile + _TILE, len(pooled)), windows_at_once):
                s0, s1, s2, s3, s4, s5, s6, s7 = starts[first * cells : first * cells + _AT_ONCE]
                offset = block * size * LANES
                t0 = t1 = t2 = t3 = t4 = t5 = t6 = t7 = load_lanes(
                    blocks, offset + (size - 1) * LANES
                )
                for y in range(tall):
                    for i in range(uintp(y * pitch), uintp(y * pitch) + run):
                        weights = load_lanes(blocks, offset)
                        offset += LANES
                        t0 = add_product(t0, broadcast(inputs[s0 + i]), weights)
                        t1 = add_product(t1, broadcast(inputs[s1 + i]), weights)
                        t2 = add_product(t2, broadcast(inputs[s2 + i]), weights)
                        t3 = add_product(t3, broadcast(inputs[s3 + i]), weights)
                        t4 = add_product(t4, broadcast(inputs[s4 + i]), weights)
                        t5 = add_product(t5, broadcast(inputs[s5 + i]), weights)
                        t6 = add_product(t6, broadcast(inputs[s6 + i]), weights)
                        t7 = add_product(t7, broadcast(inputs[s7 + i]), weights)
                for number, total in enumerate((t0, t1, t2, t3, t4, t5, t6, t7)):
                    store_lanes(results, number * LANES, total)
                for window in range(windows_at_once):
                    best, winner = load_lanes(results, window * cells * LANES), broadcast(0)
                    for cell in range(1, cells):
                        other = load_lanes(results, (window * cells + cell) * LANES)
                        winner = select_if_greater(other, best, broadcast(cell), winner)
                        best = select_if_greater(other, best, other, best)
                    offset = ((first + window) * len(blocks) + block) * LANES
                    store_lanes(pooled, offset, best)
                    store_lanes(winners, offset, winner)


@kernel
def accumulate_gradients(
    grad: np.ndarray,
    inputs: np.ndarray,
    corners: np.ndarray,
    cells: int,
    winners: np.ndarray,
    pitch: int,
    parts: np.ndarray,
    filters: np.ndarray,
    sums: np.ndarray,
    spread: np.ndarray,
    spreads: bool,
) -> None:
    """Adds each part's gradient of the filters to `sums`, and that of the inputs to `spread`."""
    starts, factors = np.empty(_TILE + 4, np.intp), np.empty(_TILE + 4, np.float32)
    outputs, tall, run = filters.shape
    for part in range(len(sums)):
        for first in range(parts[part], parts[part + 1], _TILE):
            for output in range(outputs):
                used = 0
                for window in range(uintp(first), uintp(min(first + _TILE, parts[part + 1]))):
                    cell = uintp(np.int32(winners[window, output]))
                    starts[uintp(used)] = corners[window * uintp(cells) + cell]
                    factors[uintp(used)] = grad[window, output]
                    used += grad[window, output] != 0
                for spare in range(used, used + 3):
                    starts[spare], factors[spare] = starts[0], 0
                # Four at a time, since loading and storing the filter is what costs most.
                for k in range(0, used, 4):
                    a, b, c, d = starts[k], starts[k + 1], starts[k + 2], starts[k + 3]
                    f, g = broadcast(factors[k]), broadcast(factors[k + 1])
                    h, j = broadcast(factors[k + 2]), broadcast(factors[k + 3])
                    start, total = output * tall * run, (part * outputs + output) * tall * run
                    for y in range(tall):
                        for i in range(y * pitch, y * pitch + run, LANES):
                            added = add_product(
                                load_lanes(sums, total), f, load_lanes(inputs, a + i)
                            )
                            added = add_product(added, g, load_lanes(inputs, b + i))
                            added = add_product(added, h, load_lanes(inputs, c + i))
                            store_lanes(
                                sums, total, add_product(added, j, load_lanes(inputs, d + i))
                            )
                            if spreads:
                                line = load_lanes(filters, start)
                                store_lanes(
                                    spread, a + i, add_product(load_lanes(spread, a + i), f, line)
                                )
                                store_lanes(
                                    spread, b + i, add_product(load_lanes(spread, b + i), g, line)
                                )
                                store_lanes(
                                    spread, c + i, add_product(load_lanes(spread, c + i), h, line)
                                )
                                store_lanes(
                                    spread, d + i, add_product(load_lanes(spread, d + i), j, line)
                                )
                            start, total = start + LANES, total + LANES
