from collections import defaultdict
from itertools import groupby, product

import numpy as np
import pytest
from scipy.special import log_softmax

from fedmm_audit.tasks.beam_search import beam_search

FRAMES = np.array([3, 6, 1, 5, 6, 0])


def random_clips(symbols, frames=6, sharpness=1.5):
    logits = np.random.default_rng(symbols).normal(0, sharpness, (len(FRAMES), frames, symbols))
    return log_softmax(logits, -1)


def enumerated(log_probabilities):
    """Each transcript's log probability, summed over every alignment."""
    probabilities = defaultdict(float)
    for path in product(range(log_probabilities.shape[1]), repeat=len(log_probabilities)):
        symbols = tuple(symbol for symbol, _ in groupby(path) if symbol)
        probabilities[symbols] += np.exp(sum(log_probabilities[t, s] for t, s in enumerate(path)))
    return {symbols: np.log(chance) for symbols, chance in probabilities.items()}


def plain_search(log_probabilities, width):
    beam = {(): (1.0, 0.0)}
    for chances in np.exp(log_probabilities):
        following = defaultdict(lambda: np.zeros(2))
        for prefix, (closed, open_) in beam.items():
            following[prefix] += (closed + open_) * chances[0], 0
            for symbol, chance in enumerate(chances[1:], 1):
                doubled = prefix[-1:] == (symbol,)
                following[prefix] += 0, open_ * chance * doubled
                following[*prefix, symbol] += 0, (closed + open_ * (not doubled)) * chance
        beam = dict(sorted(following.items(), key=lambda item: -item[1].sum())[:width])
    return {prefix: np.log(sum(chances)) for prefix, chances in beam.items() if sum(chances)}


@pytest.mark.parametrize("symbols", [2, 3, 4])
def test_a_wide_beam_gives_the_scores_of_brute_force(symbols):
    clips = random_clips(symbols)
    for clip, frames, hypotheses in zip(
        clips, FRAMES, beam_search(clips, FRAMES, 512, 512), strict=True
    ):
        assert dict(hypotheses) == pytest.approx(enumerated(clip[:frames]), abs=1e-9)
        assert len(hypotheses) == len(dict(hypotheses))
        assert hypotheses == sorted(hypotheses, key=lambda hypothesis: -hypothesis.score)


@pytest.mark.parametrize("width", [1, 4, 9])
def test_a_narrow_beam_keeps_what_a_plain_search_keeps(width):
    clips, frames = random_clips(4, frames=30), 5 * FRAMES
    searched = beam_search(clips, frames, width, width)
    for clip, count, hypotheses in zip(clips, frames, searched, strict=True):
        assert dict(hypotheses) == pytest.approx(plain_search(clip[:count], width), abs=1e-9)


def test_a_long_unsure_clip_does_not_underflow():
    clip = random_clips(30, frames=600, sharpness=0.1)[:1]
    assert -3000 < beam_search(clip, np.array([600]), 4, 1)[0][0].score < -750
