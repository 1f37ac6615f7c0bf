"""Speech recognition with the CTC loss. Labels are transcripts, and the classes their alphabet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from torch import Tensor
from torch.nn import functional

from fedmm_audit.data import transcripts
from fedmm_audit.tasks.beam_search import Hypothesis, beam_search
from fedmm_audit.tasks.error_rates import error_rates, select_baseline_transcript
from fedmm_audit.tasks.task import Lengths, Task

_LOG_PROBABILITY_RANGE = (-1e4, -1e-12)


@dataclass(frozen=True)
class CtcTask(Task):
    """Logits are (records, frames, symbols)."""

    frames_for_length: Callable[[Tensor], Tensor] | None = None
    """Set if the module reads waveforms, whose lengths count samples."""
    logit_rank = 3

    def count_frames(self, lengths: Lengths) -> Tensor:
        (stored,) = (values.cpu() for values in lengths.values())
        return self.frames_for_length(stored) if self.frames_for_length else stored

    def encode_targets(self, labels: np.ndarray) -> np.ndarray:
        return labels

    def generate_labels(self, count: int) -> np.ndarray:
        return transcripts.pack([[(1, [1])]] * count)

    def scale_logits(self, logits: Tensor, scales: Tensor) -> Tensor:
        # No client lacks the blank.
        return logits * functional.pad(scales[..., 1:], (1, 0), value=1.0).unsqueeze(-2)

    def compute_losses(self, logits: Tensor, targets: Tensor, lengths: Lengths) -> Tensor:
        """The weighted sum over a clip's transcripts of their loss per symbol. So a clip is one
        record however many it has, and DP-SGD clips the gradient of that sum."""
        # CUDA's kernel for this loss adds in no fixed order, and the logits are small.
        log_probabilities, targets = logits.cpu().log_softmax(-1), targets.cpu()
        losses = _compute_ctc_losses(log_probabilities, self.count_frames(lengths), targets, True)
        weights = targets[..., 0] / targets[..., 1:].count_nonzero(-1).clamp(min=1)
        return (losses * weights).sum(1).to(logits.device)

    def decode_logits(self, logits: Tensor, lengths: Lengths) -> Sequence:
        """Each clip's likeliest alignment as a label, or None if the logits are not finite."""
        if not logits.isfinite().all():
            return [None] * len(logits)
        paths = logits.argmax(-1).numpy()
        is_symbol = (paths > 0) & (np.diff(paths, prepend=0) != 0)
        is_symbol &= np.arange(paths.shape[1]) < self.count_frames(lengths).numpy()[:, None]
        return [[(1, path[mask])] for path, mask in zip(paths, is_symbol, strict=True)]

    def stack_predictions(self, predictions: list) -> np.ndarray:
        if any(prediction is None for prediction in predictions):
            return np.full((len(predictions), 1, 2), np.nan, np.float32)
        return transcripts.pack(predictions)

    def search_hypotheses(
        self, logits: Tensor, lengths: Lengths, beam: int, count: int
    ) -> list[list[Hypothesis]]:
        frame_counts = self.count_frames(lengths).numpy()
        return beam_search(logits.log_softmax(-1).numpy(), frame_counts, beam, count)

    def compute_confidences(
        self, logits: Tensor, labels: np.ndarray, lengths: Lengths
    ) -> np.ndarray:
        """The log odds of each clip's transcript, or of the prediction if it is unlabelled."""
        if len(rows := np.flatnonzero(~transcripts.is_transcribed(labels))):
            predictions = self.stack_predictions(list(self.decode_logits(logits, lengths)))
            labels = transcripts.replace_rows(labels, rows, predictions[rows])
        first, frame_counts = torch.from_numpy(labels[:, :1]), self.count_frames(lengths)
        losses = _compute_ctc_losses(logits.double().log_softmax(-1), frame_counts, first, False)
        log_probabilities = np.clip(-losses[:, 0].numpy(), *_LOG_PROBABILITY_RANGE)
        return log_probabilities - np.log(-np.expm1(log_probabilities))

    def predict_baseline(self, training_labels: np.ndarray, count: int) -> np.ndarray:
        texts = self._decode_labels(training_labels[transcripts.is_transcribed(training_labels)])
        baseline = select_baseline_transcript(texts)
        return transcripts.encode_transcripts([baseline] * count, self.schema.classes)

    def score_predictions(
        self, predictions: np.ndarray, labels: np.ndarray, weights: np.ndarray | None = None
    ) -> dict[str, np.ndarray]:
        return error_rates(self._decode_labels(predictions), self._decode_labels(labels), weights)

    def _decode_labels(self, labels: np.ndarray) -> list[str]:
        return transcripts.decode_transcripts(labels, self.schema.classes)


def _compute_ctc_losses(
    log_probabilities: Tensor, frame_counts: Tensor, targets: Tensor, zero_infinity: bool
) -> Tensor:
    """The negative log likelihood of each clip's transcripts, and 0 where it has none."""
    clip, index = ((targets[..., 0] > 0) & (frame_counts[:, None] > 0)).nonzero(as_tuple=True)
    # Through the logits, so that a batch without transcripts has a gradient too.
    losses = (0 * log_probabilities[:, 0, :1]).expand(targets.shape[:2])
    if not len(clip):
        return losses
    symbols = targets[clip, index, 1:].long()
    values = functional.ctc_loss(
        log_probabilities.index_select(0, clip).transpose(0, 1),
        symbols,
        frame_counts[clip],
        symbols.count_nonzero(1),
        reduction="none",
        zero_infinity=zero_infinity,
    )
    return losses.index_put((clip, index), values)
