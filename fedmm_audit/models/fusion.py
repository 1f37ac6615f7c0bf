"""Joining the modalities' hidden sequences into one vector for each record."""

import torch
from torch import Tensor, nn

from fedmm_audit.config.plugins import load_plugin
from fedmm_audit.config.training import ModelSettings

ByModality = dict[str, Tensor]


class Concatenation(nn.Module):
    """Each modality's mean over its steps."""

    def forward(self, hidden: ByModality, present: ByModality) -> Tensor:
        counts = {name: mask.sum(1, keepdim=True).clamp(min=1) for name, mask in present.items()}
        return torch.cat([hidden[name].sum(1) / counts[name] for name in hidden], dim=1)


class Attention(nn.Module):
    """Each head takes a softmax over the steps of all modalities together."""

    def __init__(self, width: int, head_count: int) -> None:
        super().__init__()
        self.keys = nn.Linear(width, 4 * width)
        self.scores = nn.Linear(4 * width, head_count)

    def forward(self, hidden: ByModality, present: ByModality) -> Tensor:
        steps = torch.cat(list(hidden.values()), dim=1)
        is_padding = ~torch.cat(list(present.values()), dim=1)
        scores = self.scores(self.keys(steps).tanh()).mT
        return scores.masked_fill(is_padding[:, None], -1e5).softmax(-1) @ steps


def build_fusion(modalities: list[str], settings: ModelSettings) -> nn.Module:
    if settings.fusion == "attention":
        return Attention(settings.hidden, settings.heads)
    if settings.fusion == "concat":
        return Concatenation()
    return load_plugin(settings.fusion, nn.Module)(modalities, settings.hidden)
