"""The words behind an embedding table's gradient, and their order if a GRU reads them."""

from dataclasses import replace

import numpy as np
import torch

from fedmm_audit.attacks.reconstruction.analytic import words_present
from fedmm_audit.attacks.reconstruction.evidence import GradientBounds
from fedmm_audit.attacks.reconstruction.recurrent.chain import recover_sequences
from fedmm_audit.attacks.reconstruction.recurrent.gru import Gru
from fedmm_audit.attacks.reconstruction.recurrent.word_order import Text, order_words
from fedmm_audit.data.records import Modality
from fedmm_audit.limitations import Cause, Limitation
from fedmm_audit.protocols import ModalityReconstruction
from fedmm_audit.tracing.specs import EncoderSpec, Weights

_MAX_ORDERED_WORDS = 128
_EXACT_LOSS = 1e-6
_ZERO_SHARE = 1e-4
"""Of the largest gradient in a word's row."""
_DROP_COST = 1e-3
"""Without it, a zero input would match every word."""
_PADDING_TOKEN = 0


def solve_texts(
    modality: Modality,
    encoder: EncoderSpec,
    weights: Weights,
    evidence: GradientBounds,
    record_count: int,
) -> ModalityReconstruction:
    if not encoder.table:
        return skip_text(modality, encoder)
    words = modality.swap_padding(
        words_present(evidence.tensors[encoder.table], modality.padding_id)
    )
    words = words[words < len(modality.vocabulary)]  # A table may have unused rows.
    guess = ModalityReconstruction(
        words, evidence.limitations, tensors_read=frozenset({encoder.table})
    )
    if not (encoder.gru and encoder.extract_features and 0 < len(words) <= _MAX_ORDERED_WORDS):
        return guess
    tokens = words if encoder.skips_padding else np.append(words, _PADDING_TOKEN)
    with torch.no_grad():
        features = encoder.extract_features(weights, torch.from_numpy(tokens)[:, None])
    embeddings = features[:, 0].double().numpy() / (1 - encoder.feature_dropout)
    gru, max_steps = Gru.read(encoder.gru, weights, evidence), modality.shape[0]

    masked = embeddings
    token_ids = modality.swap_padding(tokens)
    gradient = evidence.tensors[encoder.table].map_fields(lambda field: field[token_ids])
    if encoder.feature_dropout and gradient.low.shape == embeddings.shape:
        # A dropped unit has no gradient. A word that occurs twice has two masks, which this merges.
        limits = _ZERO_SHARE * gradient.estimate.abs().amax(1, keepdim=True)
        is_dropped = gradient.variance.sqrt() + gradient.certain.abs() < limits
        masked = embeddings * ~is_dropped.numpy()
    texts, matching_loss = order_words(gru, masked, record_count, max_steps, len(words))
    if encoder.feature_dropout and matching_loss > _EXACT_LOSS:
        solution = recover_sequences(gru, record_count, max_steps)
        if solution and solution[1] < matching_loss:
            texts, matching_loss = [_decode_tokens(x, embeddings) for x in solution[0]], solution[1]
    ordered = tuple(_strip_padding(tokens[list(text)]) for text in texts)
    return replace(guess, loss=matching_loss, texts=ordered)


def skip_text(modality: Modality, encoder: EncoderSpec) -> ModalityReconstruction:
    """An empty guess, for a text that no trained embedding table reads."""
    limitation = Limitation(Cause.UNSUPPORTED_LAYER, encoder.unmatched or modality.name)
    return ModalityReconstruction(np.zeros(0, np.int64), (limitation,))


def _strip_padding(tokens: np.ndarray) -> np.ndarray:
    """States converge during padding, so later steps are not told apart, and are discarded."""
    return tokens[np.logical_and.accumulate(tokens != _PADDING_TOKEN)]


def _decode_tokens(inputs: np.ndarray, embeddings: np.ndarray) -> Text:
    """For each step, the nearest embedding if any of its units may have been dropped."""
    if_kept = np.square(inputs[:, None] - embeddings)
    if_dropped = np.square(inputs[:, None]) + _DROP_COST * np.square(embeddings)
    return tuple(np.minimum(if_kept, if_dropped).sum(2).argmin(1).tolist())
