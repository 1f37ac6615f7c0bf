"""CTC prefix beam search without a language model, for many clips at once. Symbol 0 is blank."""

from typing import NamedTuple

import numpy as np

_MIXER = np.uint64(0x9E3779B97F4A7C15)


class Hypothesis(NamedTuple):
    symbols: tuple[int, ...]
    score: float
    """The log probability of those of its alignments that stayed in the beam."""


def beam_search(
    log_probabilities: np.ndarray, frames: np.ndarray, width: int, count: int
) -> list[list[Hypothesis]]:
    """Up to `count` transcripts of each clip, best first, from (clips, frames, symbols)."""
    order = np.argsort(-frames, stable=True)
    beams = _Beams(len(frames), width)
    for frame in range(frames.max(initial=0)):
        unfinished = order[frames[order] > frame]
        beams.advance(np.exp(log_probabilities[unfinished, frame], dtype=np.float64))
    hypotheses = beams.list_best(count)
    return [hypotheses[index] for index in np.argsort(order)]


class _Beams:
    """Each array is (clips, width). A prefix is known by a 64-bit hash; 0 marks an unused index."""

    def __init__(self, clips: int, width: int) -> None:
        # The probabilities of a prefix's alignments that end in a blank, and of the others.
        self.closed, self.open = np.zeros((2, clips, width))
        self.name, self.parent = np.zeros((2, clips, width), np.uint64)
        self.last = np.zeros((clips, width), np.int64)
        self.closed[:, 0], self.name[:, 0] = 1, 1
        self.log_scale = np.zeros(clips)
        self.history: list[tuple[np.ndarray, np.ndarray]] = []

    def advance(self, probabilities: np.ndarray) -> None:
        """Take one frame of the first `len(probabilities)` clips."""
        clips, symbols = probabilities.shape
        arrays: list[np.ndarray] = [
            array[:clips] for array in (self.closed, self.open, self.name, self.parent, self.last)
        ]
        closed, open_, name, parent, last = arrays
        clip, width = np.arange(clips)[:, None], last.shape[1]
        repeat = probabilities[clip, last]
        # Column 0 is for prefixes that stay as they are. A doubled symbol needs a blank between.
        options = (closed + open_)[..., None] * probabilities[:, None]
        stays_closed, stays_open = options[..., 0].copy(), open_ * repeat
        options[clip, np.arange(width), last] = closed * repeat
        # A longer prefix that is in the beam already takes its share there.
        row, child, parent_index = np.nonzero(
            (parent[..., None] == name[:, None]) & (last > 0)[..., None]
        )
        stays_open[row, child] += options[row, parent_index, last[row, child]]
        options[row, parent_index, last[row, child]] = 0
        options[..., 0] = stays_closed + stays_open

        options = options.reshape(clips, -1)
        kept = np.argpartition(options, -width, axis=1)[:, -width:]
        probability, (source, added) = options[clip, kept], np.divmod(kept, symbols)
        grown, alive, scale = added > 0, probability > 0, probability.max(1, keepdims=True)
        before = name[clip, source]
        following = (
            np.where(grown, 0, stays_closed[clip, source]) / scale,
            np.where(grown, probability, stays_open[clip, source]) / scale,
            np.where(grown, _extend_hashes(before, added), before) * alive,
            np.where(grown, before, parent[clip, source]),
            np.where(grown, added, last[clip, source]) * alive,
        )
        for array, values in zip(arrays, following, strict=True):
            array[:] = values
        self.log_scale[:clips] += np.log(scale[:, 0])
        self.history.append((source, added))

    def list_best(self, count: int) -> list[list[Hypothesis]]:
        totals = self.closed + self.open
        indices = np.argsort(-totals, axis=1, stable=True)[:, :count]
        probabilities = np.take_along_axis(totals, indices, 1)
        paths = np.zeros((*indices.shape, len(self.history)), np.int64)
        for frame, (source, added) in reversed(list(enumerate(self.history))):
            active = indices[: len(source)]
            paths[: len(active), :, frame] = np.take_along_axis(added, active, 1)
            active[:] = np.take_along_axis(source, active, 1)
        scores = np.log(
            probabilities, where=probabilities > 0, out=np.full(probabilities.shape, -np.inf)
        )
        scores += self.log_scale[:, None]
        return [
            [
                Hypothesis(tuple(filter(None, path)), score)
                for path, score in zip(clip_paths, scored, strict=True)
                if score > -np.inf
            ]
            for clip_paths, scored in zip(paths.tolist(), scores.tolist(), strict=True)
        ]


def _extend_hashes(names: np.ndarray, symbols: np.ndarray) -> np.ndarray:
    mixed = (names * _MIXER + symbols.astype(np.uint64)) * _MIXER
    return mixed ^ (mixed >> np.uint64(29))
