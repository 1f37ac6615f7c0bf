"""The order of the positions in each pooling window under which neighbouring patches overlap."""

from itertools import combinations, permutations

import numpy as np
from scipy.spatial.distance import cdist

from fedmm_audit.tracing.specs import ConvBlockSpec

_MAX_ENUMERATED_WINDOW = 4
"""In wider windows, only swaps of two positions are tried."""


def find_permutations(
    block: ConvBlockSpec, patches: np.ndarray, variances: np.ndarray
) -> np.ndarray:
    """For each window and position, the index in that window of the patch that belongs there.
    `patches` is (positions, taps, channels), and each has one of `variances`."""
    window, (count, kernel, _) = block.window[1], patches.shape
    orders, windows = _list_orders(window), np.arange(count // window)
    unary = np.zeros((len(windows), len(orders)))
    pairwise = np.zeros((len(windows) - 1, len(orders), len(orders)))
    for lag in range(1, kernel):
        offset, remainder = divmod(lag * block.dilation[1], block.stride[1])
        if remainder:
            continue
        # A patch's later taps read the same steps as the earlier taps of one `offset` ahead.
        tails, heads = (part.reshape(count, -1) for part in (patches[:, lag:], patches[:, :-lag]))
        distances = cdist(tails, heads, "sqeuclidean") / tails.shape[1]
        costs = (kernel - lag) * np.log(distances + np.abs(variances[:, None] + variances))
        costs = costs.reshape(len(windows), window, len(windows), window)
        within, across = costs[windows, :, windows], costs[windows[:-1], :, windows[1:]]
        for position in range(window):
            other = position + offset
            if other < window:
                unary += within[:, orders[:, position], orders[:, other]]
            elif other < 2 * window:
                pairwise += across[:, orders[:, position, None], orders[:, other - window]]
    return orders[_run_viterbi(unary, pairwise)]


def _list_orders(window: int) -> np.ndarray:
    """The identity is first, so that it wins ties."""
    if window <= _MAX_ENUMERATED_WINDOW:
        return np.array(list(permutations(range(window))))
    swaps = [{}, *({a: b, b: a} for a, b in combinations(range(window), 2))]
    return np.array([[swap.get(index, index) for index in range(window)] for swap in swaps])


def _run_viterbi(unary: np.ndarray, pairwise: np.ndarray) -> list[int]:
    """The sequence of states with the lowest total cost."""
    totals, predecessors = unary[0], []
    for costs, transitions in zip(unary[1:], pairwise, strict=True):
        candidates = totals[:, None] + transitions
        predecessors.append(candidates.argmin(0))
        totals = candidates.min(0) + costs
    path = [int(totals.argmin())]
    for choices in predecessors[::-1]:
        path.append(int(choices[path[-1]]))
    return path[::-1]
