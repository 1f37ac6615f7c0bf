"""One encoder for each form of input.

Each maps values and lengths to hidden vectors of (records, steps, width), and their lengths.
"""

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedmm_audit.config.training import ModelSettings
from fedmm_audit.data.records import Modality
from fedmm_audit.errors import InputError


def build_step_mask(lengths: Tensor, step_count: int) -> Tensor:
    """True at the steps that are not padding."""
    return torch.arange(step_count, device=lengths.device) < lengths[:, None]


class _Encoder(nn.Module):
    def add_convolutions(self, widths: tuple[int, ...], kernel: tuple[int, int]) -> None:
        padding = (kernel[0] // 2, kernel[1] // 2)
        for depth in range(1, len(widths)):
            layer = nn.Conv2d(widths[depth - 1], widths[depth], kernel, padding=padding)
            self.add_module(f"conv{depth}", layer)

    def list_convolutions(self) -> list[nn.Conv2d]:
        return [layer for layer in self.children() if isinstance(layer, nn.Conv2d)]


class VectorEncoder(_Encoder):
    """FedMultimodal's two-layer projection of features. Pixels first pass trainable
    convolutions."""

    def __init__(self, modality: Modality, settings: ModelSettings) -> None:
        super().__init__()
        width = modality.shape[-1]
        if modality.form == "pixels":
            channels, height, width = modality.shape
            depth = len(filters := settings.image_filters)
            if min(height, width) < 2**depth:
                raise InputError(
                    f"data.image_size={min(height, width)} is too small for {depth} "
                    f"model.image_filters; it must be at least {2**depth}."
                )
            self.add_convolutions((channels, *filters), (3, 3))
            width = filters[-1] * (height >> depth) * (width >> depth)
        self.entry = nn.Linear(width, settings.hidden)
        self.dropout = nn.Dropout(settings.dropout)
        self.output = nn.Linear(settings.hidden, settings.hidden)

    def forward(self, values: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if convolutions := self.list_convolutions():
            # With the channels last in memory, where convolution and pooling are fastest.
            maps = (2 * values - 1).permute(0, 2, 3, 1).contiguous().permute(0, 3, 1, 2)
            for convolution in convolutions:
                # Pooling first gives the same result as ReLU first, on a quarter of the values.
                maps = functional.max_pool2d(convolution(maps), 2).relu()
            values = maps.permute(0, 2, 3, 1).flatten(1)
        return self.output(self.dropout(self.entry(values[:, None]).relu())), lengths


class SequenceEncoder(_Encoder):
    """A GRU over frozen features, over embedded tokens, or over convolutions of a signal, which is
    FedMultimodal's encoder of audio, motion and ECG."""

    def __init__(self, modality: Modality, settings: ModelSettings) -> None:
        super().__init__()
        self.form, width = modality.form, modality.shape[-1]
        if self.form == "tokens":
            width = settings.embedding
            self.embedding = nn.Embedding(len(modality.vocabulary), width)
        elif self.form == "signal":
            self.add_convolutions((width, *settings.filters), (1, 5))
            self.dropout = nn.Dropout(settings.dropout)
            width = settings.filters[-1]
        # Not an `nn.GRU`, because weight files name the GRU's parameters after these two layers.
        self.entry = nn.Linear(width, 3 * settings.hidden)
        self.recurrence = nn.Linear(settings.hidden, 3 * settings.hidden)

    def forward(self, values: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        if self.form == "tokens":
            values = self.embedding(values)
        elif self.form == "signal":
            values, lengths = self._convolve_signal(values, lengths)
        state = values.new_zeros(1, len(values), self.recurrence.in_features)
        weights = [self.entry.weight, self.recurrence.weight, self.entry.bias, self.recurrence.bias]
        # With biases, one layer, no dropout, a backward pass, one direction, records first.
        return torch.gru(values, state, weights, True, 1, 0.0, True, False, True)[0], lengths

    def _convolve_signal(self, values: Tensor, lengths: Tensor) -> tuple[Tensor, Tensor]:
        maps, convolutions = values.mT[:, :, None], self.list_convolutions()
        if (shortfall := 2 ** len(convolutions) - maps.shape[3]) > 0:
            maps = functional.pad(maps, (0, shortfall))
        for convolution in convolutions:
            maps = self.dropout(functional.max_pool2d(convolution(maps), (1, 2)).relu())
            lengths = torch.maximum(lengths // 2, lengths.clamp(max=1))
            # The next layer must see zeros past a record's end, however long the batch is.
            maps = maps * build_step_mask(lengths, maps.shape[3])[:, None, None]
        return maps[:, :, 0].mT, lengths
