"""Putting the words that a gradient gives away in order."""

from collections.abc import Callable
from itertools import combinations, permutations

import numpy as np

from fedmm_audit.attacks.reconstruction.recurrent.gru import Gru

Text = tuple[int, ...]
"""Positions in the list of words."""
LossFunction = Callable[[list[list[Text]]], np.ndarray]

_EXACT = 1e-6
_SPANNED = 1e-9
_MOST_WORDS_ARRANGED, _MOST_RECORDS_ARRANGED = 24, 4
_MOST_ENDINGS_TRIED = 200
"""These bound the time, which grows with the fifth power of the steps."""
_UNITS = 32
"""Arrangements are compared on this many of the gradient's rows."""
_SCREENING_UNITS, _FINALISTS = 8, 16
"""Many arrangements are first narrowed down on fewer rows."""
_SWEEPS = 4


def order_words(
    gru: Gru, embeddings: np.ndarray, records: int, longest: int, word_count: int
) -> tuple[list[Text], float]:
    """At most `records` texts from the words' embeddings, and the loss that they leave. A row
    after the first `word_count` is the padding token's, which the GRU may have read too."""
    units = np.argsort(-(np.square(gru.gradient) / gru.variance.mean(1)[:, None]).sum(1))[:_UNITS]

    def compute_losses(options: list[list[Text]]) -> np.ndarray:
        words = np.array([[word for text in texts for word in text] for texts in options])
        starts = np.array(
            [[not i for text in texts for i in range(len(text))] for texts in options]
        )
        inputs = embeddings[words]
        states, best = gru.compute_states(inputs, starts), np.arange(len(options))
        if len(options) > 2 * _FINALISTS:
            rough = gru.fit(inputs, states, units[:: _UNITS // _SCREENING_UNITS])[1]
            best = np.argsort(rough, stable=True)[:_FINALISTS]
        result = np.full(len(options), np.inf)
        result[best] = gru.fit(inputs[best], states[best], units)[1]
        return result

    texts = _search_prefix_tree(gru, embeddings, records, longest, units)
    matching_loss = float(compute_losses([texts])[0]) if texts else 1.0
    most = _MOST_WORDS_ARRANGED if records <= _MOST_RECORDS_ARRANGED else _MOST_WORDS_ARRANGED // 2
    if matching_loss > _EXACT and word_count <= most:
        arranged = _search_permutations(compute_losses, word_count, records)
        if (arranged_loss := float(compute_losses([arranged])[0])) < matching_loss:
            return arranged, arranged_loss
    return texts, matching_loss


def _search_prefix_tree(
    gru: Gru, embeddings: np.ndarray, records: int, longest: int, units: np.ndarray
) -> list[Text]:
    """Grows a tree of texts by the word whose row is most clearly in the span, as DAGER (Petrov
    et al., 2024) does for transformers. It finds repeated words, but needs a clean gradient."""
    if not 0 < gru.rank < min(2 * gru.hidden, gru.width + gru.hidden):
        return []
    outside, words = gru.outside, gru.append_bias(embeddings)
    states: dict[Text, np.ndarray] = {}
    options: list[Text] = []
    chosen: list[Text] = []
    # Each option's row without its part in the chosen rows, which is in the span in any case.
    rows, basis = np.empty((2, 0, outside.shape[1]))
    misses = np.empty(0)
    spanned: list[Text] = [()]
    for _ in range(gru.rank):
        for text in spanned:
            if text in states:
                continue
            states[text] = (
                gru.step(embeddings[text[-1]], states[text[:-1]]) if text else np.zeros(gru.hidden)
            )
            if len(text) < longest:
                more = np.hstack((words, np.tile(gru.append_bias(states[text]), (len(words), 1))))
                misses = np.append(misses, np.linalg.norm(more @ outside.T, axis=1))
                rows = np.vstack((rows, more - more @ basis.T @ basis))
                options += [(*text, word) for word in range(len(words))]
        novelty = np.linalg.norm(rows, axis=1)
        if novelty.max() < _SPANNED:
            break
        best = int(np.where(novelty < _SPANNED, np.inf, misses / (novelty + 1e-300)).argmin())
        chosen.append(options[best])
        basis = np.vstack((basis, rows[best] / novelty[best]))
        rows -= np.outer(rows @ basis[-1], basis[-1])
        # A word that follows two states makes mixtures of true rows look like further steps.
        spanned = [options[i] for i in np.flatnonzero(np.linalg.norm(rows, axis=1) < _SPANNED)]

    # A state in the span is true. Among last words, only the reset gate tells true from mixed.
    inner = sorted({text[:end] for text in chosen for end in range(1, len(text))})
    last = [text for text in spanned if text not in inner and text[:-1] in [(), *inner]]

    def compute_losses(endings: list[list[Text]]) -> np.ndarray:
        inputs = embeddings[[[text[-1] for text in ending + inner] for ending in endings]]
        before = np.array([[states[text[:-1]] for text in ending + inner] for ending in endings])
        return gru.fit(inputs, before, units)[1]

    size = min(records, max(1, gru.rank - len(inner)))
    if size * len(last) > _MOST_ENDINGS_TRIED:
        return [text for text in chosen if text not in inner][:size]
    return _best_subset(last, size, compute_losses)


def _best_subset(texts: list[Text], size: int, compute_losses: LossFunction) -> list[Text]:
    """Adds the best text until there are enough, and then lets each give way to a better one."""
    if len(texts) <= size:
        return texts
    chosen: list[Text] = []
    for turn in range(_SWEEPS * size):
        kept = chosen[1:] if turn >= size else chosen
        options = [[*kept, text] for text in texts if text not in kept]
        scores = compute_losses(options)
        chosen = options[scores.argmin()]
        if len(chosen) == size and scores.min() < _EXACT**2:
            break
    return chosen


def _search_permutations(compute_losses: LossFunction, words: int, records: int) -> list[Text]:
    """Uses each word once. Joins the two pieces that fit best, and then moves runs of words."""
    texts: list[Text] = [(word,) for word in range(words)]
    best = compute_losses([texts])[0]
    while len(texts) > 1:
        options = [
            [head + tail, *(text for text in texts if text not in (head, tail))]
            for head, tail in permutations(texts, 2)
        ]
        scores = compute_losses(options)
        if len(texts) <= records and scores.min() >= best:
            break
        texts, best = options[scores.argmin()], scores.min()
    for _ in range(_SWEEPS):
        options = _list_neighbours(texts, records)
        if not options or (scores := compute_losses(options)).min() >= best:
            break
        texts, best = options[scores.argmin()], scores.min()
    return texts


def _list_neighbours(texts: list[Text], records: int) -> list[list[Text]]:
    """Every swap of two adjacent runs, of which one is short or both reach the ends."""
    line = [word for text in texts for word in (*text, -1)]
    line = line[: -1 if len(texts) >= records else None]
    found = set()
    for start, middle, end in combinations(range(len(line) + 1), 3):
        if min(middle - start, end - middle) == 1 or end - start == len(line):
            moved = np.array(line[:start] + line[middle:end] + line[start:middle] + line[end:])
            pieces = (piece[piece >= 0] for piece in np.split(moved, np.flatnonzero(moved < 0)))
            found.add(tuple(sorted(tuple(piece.tolist()) for piece in pieces if len(piece))))
    return [list(option) for option in sorted(found)]
