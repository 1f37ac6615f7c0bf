"""A multilayer perceptron on the flattened inputs, by default as in TabLeak (Vero et al., 2023)."""

from itertools import pairwise
from math import prod

import torch
from torch import Tensor, nn

from fedmm_audit.config.training import ModelSettings
from fedmm_audit.data.records import Schema
from fedmm_audit.errors import InputError


class Mlp(nn.Module):
    def __init__(self, schema: Schema, settings: ModelSettings) -> None:
        super().__init__()
        self.names = [modality.name for modality in schema.modalities]
        if texts := [m.name for m in schema.modalities if m.form == "tokens"]:
            raise InputError(
                f"model.architecture=mlp cannot read the tokens of {texts[0]!r}. Use "
                "model.architecture=multimodal, or a frozen model in data.features.text."
            )
        widths = [sum(prod(modality.shape) for modality in schema.modalities), *settings.widths]
        self.hidden = nn.ModuleList(nn.Linear(*sizes) for sizes in pairwise(widths))
        self.output = nn.Linear(widths[-1], len(schema.classes))

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        features = torch.cat([inputs[name].flatten(1) for name in self.names], dim=1)
        for layer in self.hidden:
            features = layer(features).relu()
        return self.output(features)
