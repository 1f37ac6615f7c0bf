"""Ways from a defense's output back to its input, the cheapest first."""

from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor

from fedmm_audit.attacks.unknown.oracle import Oracle

Inverse = Callable[[Tensor], Tensor]

_DRAWS = 8
_MATCHING_STEPS = 40
_FIXED_POINT_STEPS = 60
_LOUD = 100.0
"""Probes are this much larger than real entries, so that noise hides less of them."""
_REACH = 30.0
"""No entry is sought beyond this multiple of the largest auxiliary one."""


def generate_inverses(oracle: Oracle, examples: Tensor, random: bool) -> Iterator[Inverse]:
    """`examples` are the attacker's own updates, as rows."""
    yield lambda sent: sent

    typical = float(examples.square().mean().sqrt()) + 1e-30
    permutation = _infer_permutation(oracle, _LOUD * typical)
    yield _learned_affine(oracle, permutation, examples, random)
    if not random:
        yield partial(
            _invert_by_bisection, oracle, permutation, _REACH * float(examples.abs().max()), typical
        )
    yield partial(_invert_by_matching, oracle, typical, random)


def _infer_permutation(oracle: Oracle, size: float) -> Tensor:
    """For each entry, where the defense puts it. Each probe spells one bit of every position."""
    count = oracle.layout.size
    positions, ones = torch.arange(count), torch.full((count,), size)
    high, low = oracle(ones), oracle(-ones)
    sources = torch.zeros(count, dtype=torch.int64)
    for bit in range(max(1, (count - 1).bit_length())):
        sent = oracle(torch.where(positions >> bit & 1 > 0, ones, -ones))
        sources |= ((sent - high).abs() < (sent - low).abs()).long() << bit
    permutation = sources.argsort()
    return permutation if torch.equal(sources[permutation], positions) else positions


def _learned_affine(oracle: Oracle, permutation: Tensor, examples: Tensor, random: bool) -> Inverse:
    """A slope and an offset for each entry, fitted on auxiliary updates and their opposites."""
    size = examples.square().mean().sqrt() + 1e-30
    inputs = torch.where(examples < 0, -size, size) + examples
    responses = torch.stack([(oracle(probe) - oracle(-probe))[permutation] / 2 for probe in inputs])
    slope = (responses * inputs).sum(0) / inputs.square().sum(0)
    zeros = torch.zeros_like(slope)
    offset = torch.stack(
        [oracle(zeros, draw)[permutation] for draw in range(_DRAWS if random else 1)]
    )
    fixed = offset.mean(0)
    if random:
        # The mean of mere noise would only add more.
        fixed *= (1 - offset.var(0).mean() / _DRAWS / (fixed.square().mean() + 1e-30)).clamp(min=0)
    return lambda sent: ((sent[permutation] - fixed) / slope).nan_to_num(0, 0, 0)


def _invert_by_bisection(
    oracle: Oracle, permutation: Tensor, reach: float, typical: float, sent: Tensor
) -> Tensor:
    """For maps that treat each entry alone and monotonically: the input nearest zero that gives
    the output, found for all entries at once among the bit patterns of floats."""
    expected, zeros = sent[permutation], torch.zeros_like(sent)
    rising = (oracle(zeros + typical) - oracle(zeros - typical))[permutation].sign()
    outwards = (expected - oracle(zeros)[permutation]).sign()
    side = outwards * rising
    short = zeros.view(torch.int32).clone()
    far = (zeros + reach).view(torch.int32)
    for _ in range(31):
        middle = short + (far - short) // 2
        reached = (
            oracle(side * middle.view(torch.float32))[permutation] - expected
        ) * outwards >= 0
        short, far = torch.where(reached, short, middle), torch.where(reached, middle, far)
    return side * far.view(torch.float32)


def _invert_by_matching(oracle: Oracle, typical: float, random: bool, sent: Tensor) -> Tensor:
    """Matching through the defense, averaged over its randomness. Where it has no gradient, the
    identity's is taken in its place."""
    draws, norm = range(_DRAWS // 2 if random else 1), sent.square().sum() + 1e-30
    guess = torch.zeros_like(sent, requires_grad=True)

    def compute_matching_loss() -> Tensor:
        mean = torch.stack([oracle(typical * guess, draw) for draw in draws]).mean(0)
        loss = len(sent) * (mean - sent).square().sum() / norm
        (guess.grad,) = torch.autograd.grad(loss, guess)
        return loss.detach()

    try:
        compute_matching_loss()
        if guess.grad is not None and guess.grad.nan_to_num().any():
            search = torch.optim.LBFGS(
                [guess], max_iter=_MATCHING_STEPS, history_size=10, line_search_fn="strong_wolfe"
            )
            search.step(compute_matching_loss)
            return typical * guess.detach().nan_to_num()
    except RuntimeError:
        pass  # The defense leaves autograd, for NumPy or another process.
    estimate, gap = sent, torch.inf
    for _ in range(_FIXED_POINT_STEPS):
        mean = torch.stack([oracle(estimate, draw) for draw in draws]).mean(0)
        if not (remaining := float((sent - mean).norm())) < 0.98 * gap:
            break
        estimate, gap = estimate + (sent - mean) / 2, remaining
    return estimate.nan_to_num()
