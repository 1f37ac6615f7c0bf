"""A small network that removes noise from images or signals, trained on auxiliary data."""

from math import log
from typing import cast

import torch
from torch import Tensor, nn
from torch.nn import functional

from fedmm_audit.attacks.reconstruction.optimizers import Adam, Muon
from fedmm_audit.protocols import ProgressCallback

_WIDTH = 32
_BATCH = 16
_VALUES_PER_BATCH = 50_000
_NOISE_RANGE = (0.04, 4.0)
_ADAM_RATE, _MUON_RATE = 5e-3, 0.012


class Denoiser(nn.Module):
    """Works on standardized (records, channels, height, width); a signal has height 1."""

    def __init__(self, shape: tuple[int, ...]) -> None:
        super().__init__()
        channels, height, width = shape
        self.half_size = (1, 2) if height == 1 else (2, 2)
        kernel = (1, 5) if height == 1 else (3, 3)
        self.padding = (0, -width % 4, 0, -height % self.half_size[0] ** 2)
        folded = channels * self.half_size[0] * self.half_size[1]
        widths = [(folded + 1, _WIDTH), *[(_WIDTH, _WIDTH)] * 4, (_WIDTH, folded)]
        self.layers = nn.ModuleList(nn.Conv2d(*pair, kernel, padding="same") for pair in widths)
        # Where a pixel lies says much about it; where a sample lies in a window does not.
        grid = (1, 1) if height == 1 else ((height + 3) // 4 * 2, (width + 3) // 4 * 2)
        # The name is a key in the cached state dict.
        self.place = nn.Parameter(torch.zeros(1, _WIDTH, *grid))
        for parameter in self.layers[-1].parameters():
            nn.init.zeros_(parameter)
        self.to(memory_format=torch.channels_last)

    def forward(self, noisy: Tensor, deviation: Tensor) -> Tensor:
        first, fine, coarse, coarser, joining, last = self.layers
        deviation = deviation.view(-1, 1, 1, 1)
        total = (1 + deviation**2).sqrt()
        folded = self._space_to_depth(functional.pad(noisy / total, self.padding))
        level = (deviation.log() / 2 + 0.4).expand(len(noisy), 1, *folded.shape[2:])
        hidden = torch.cat((folded, level), dim=1).contiguous(memory_format=torch.channels_last)
        hidden = first(hidden).add_(self.place).relu_()
        hidden = hidden + fine(hidden).relu_()
        context = coarser(coarse(functional.avg_pool2d(hidden, self.half_size)).relu_())
        hidden = joining(functional.interpolate(context, hidden.shape[2:]).add_(hidden)).relu_()
        detail = self._depth_to_space(last(hidden))[..., : noisy.shape[2], : noisy.shape[3]]
        # The best linear guess, plus a correction of unit size at every noise level.
        return (noisy / total**2).addcmul(detail, deviation / total)

    def _space_to_depth(self, maps: Tensor) -> Tensor:
        cells = maps.unflatten(3, (-1, self.half_size[1])).unflatten(2, (-1, self.half_size[0]))
        return cells.permute(0, 1, 3, 5, 2, 4).flatten(1, 3)

    def _depth_to_space(self, maps: Tensor) -> Tensor:
        cells = maps.unflatten(1, (-1, *self.half_size)).permute(0, 1, 4, 2, 5, 3)
        return cells.flatten(4, 5).flatten(2, 3)


def train_denoiser(examples: Tensor, steps: int, report_progress: ProgressCallback) -> Denoiser:
    """Draws from torch's global generator for the CPU, wherever `examples` lie."""
    denoiser = Denoiser(examples.shape[1:]).to(examples.device)
    inner = [cast(Tensor, layer.weight) for layer in denoiser.layers[1:-1]]
    outer = [
        parameter
        for parameter in denoiser.parameters()
        if not any(parameter is other for other in inner)
    ]
    muon, adam = Muon(inner), Adam(outer, (0.9, 0.99))
    batch = max(2, min(_BATCH, _VALUES_PER_BATCH // examples[0].numel()))
    for step in range(steps):
        clean = examples[torch.randint(len(examples), (batch,))]
        if examples.shape[2] > 1 and step % 2:
            clean = clean.flip(3)
        deviation = torch.empty(batch, 1, 1, 1).uniform_(*map(log, _NOISE_RANGE)).exp().to(clean)
        error = denoiser(clean + deviation * torch.randn(clean.shape).to(clean), deviation) - clean
        loss = (error.square() * (1 + deviation**-2)).mean()
        gradients = torch.autograd.grad(loss, inner + outer)
        pace = min(20 * (step + 1) / steps, 1 - step / steps)
        muon.step(gradients[: len(inner)], _MUON_RATE * pace)
        adam.step(gradients[len(inner) :], [_ADAM_RATE * pace] * len(outer))
        report_progress(step / steps)
    return denoiser.requires_grad_(False)
