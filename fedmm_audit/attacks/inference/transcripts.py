"""The words behind a speech recognizer's upload, learned from uploads made of auxiliary clips.

A row of the head's update is a mixture of the frames where its symbol was said or wrongly
expected, so like words give like updates. Only words that auxiliary clips hold can be found.
"""

from collections.abc import Sequence
from itertools import product

import numpy as np
import torch
from scipy.linalg import solve
from torch import Tensor
from torch.nn.functional import normalize

from fedmm_audit.attacks.inference.inputs import ProbeObservation, ShadowClips
from fedmm_audit.config.attack_interface import Attack

Words = frozenset[str]
Views = list[np.ndarray]
"""Alternative features, each with a row of length about 1 for each upload."""

_RIDGES = (0.1, 1.0, 10.0)
_FOLDS = 4


def infer_words(
    attack: Attack, observation: ProbeObservation, shadows: ShadowClips, _: object
) -> list[Words]:
    layout, name = shadows.model.layout, shadows.model.last_layer[0]
    # Each head is copied, so that the rest of its update can be freed.
    defended, undefended, victims = (
        build_views(torch.stack([layout.split(upload.update)[name].clone() for upload in uploads]))
        for uploads in (observation.shadow_uploads, shadows.undefended_uploads, observation.uploads)
    )
    return guess_words(defended, undefended, shadows.words, victims)


def build_views(heads: Tensor) -> Views:
    """The update's direction, how much each row moved, and which rows moved together."""
    unit = normalize(heads.flatten(1), eps=1e-30).view_as(heads)
    sizes = unit.norm(dim=2, keepdim=True)
    softened = unit / sizes.sqrt().clamp(min=1e-15)
    direction, moved, together = (
        normalize(view.flatten(1), eps=1e-30).numpy()
        for view in (softened, sizes.sqrt(), softened @ softened.mT)
    )
    return [unit.flatten(1).numpy(), direction, np.hstack([moved, together]) / 2**0.5]


def guess_words(
    defended: Views, undefended: Views, said: Sequence[Words], victims: Views
) -> list[Words]:
    """By the ridge regression that does best on held-out shadows, as they look under the defense.

    It may learn from the same shadows without the defense, since noise only blurs what it learns.
    """
    words, truth = _build_word_matrix(said)
    folds, choices = np.arange(len(truth)) % _FOLDS, []
    for view, source in product(range(len(victims)), (defended, undefended)):
        centred_source = source[view] - source[view].mean(0)
        kernel, validation_kernel, queries = (
            ((each[view] - like[view].mean(0)) @ centred_source.T).astype(np.float64)
            for each, like in ((source, source), (defended, defended), (victims, defended))
        )
        for ridge in _RIDGES:
            held_out = np.empty(truth.shape)
            for kept in (folds != fold for fold in range(_FOLDS)):
                held_out[~kept] = _predict_kernel_ridge(
                    kernel[kept][:, kept], truth[kept], validation_kernel[~kept][:, kept], ridge
                )
            choices.append(
                (
                    *_best_count(held_out, truth),
                    _predict_kernel_ridge(kernel, truth, queries, ridge),
                )
            )
    _, count, scores = max(choices, key=lambda choice: choice[0])
    return [frozenset(words[row[:count]].tolist()) for row in np.argsort(-scores)]


def predict_baseline_words(said: Sequence[Words]) -> Words:
    """The commonest words, as many as score best without any upload."""
    words, truth = _build_word_matrix(said)
    _, count = _best_count(np.broadcast_to(truth.mean(0), truth.shape), truth)
    return frozenset(words[np.argsort(-truth.mean(0), stable=True)[:count]].tolist())


def _build_word_matrix(said: Sequence[Words]) -> tuple[np.ndarray, np.ndarray]:
    words = sorted(frozenset().union(*said))
    return np.array(words), np.array(
        [[word in transcript for word in words] for transcript in said], float
    )


def _predict_kernel_ridge(
    kernel: np.ndarray, truth: np.ndarray, queries: np.ndarray, ridge: float
) -> np.ndarray:
    regular = kernel + ridge * (kernel.diagonal().mean() + 1e-12) * np.eye(len(kernel))
    return truth.mean(0) + queries @ solve(regular, truth - truth.mean(0), assume_a="pos")


def _best_count(scores: np.ndarray, truth: np.ndarray) -> tuple[float, int]:
    """The best mean F1 that naming each upload's top words reaches, and with how many."""
    hits = np.take_along_axis(truth, np.argsort(-scores, stable=True), 1).cumsum(1)
    f1_scores = (2 * hits / (np.arange(1, truth.shape[1] + 1) + hits[:, -1:])).mean(0)
    return float(f1_scores.max()), int(f1_scores.argmax()) + 1
