"""FedMultimodal's classifier: encoders, a fusion and a two-layer head."""

from collections import OrderedDict
from copy import deepcopy

import torch
from torch import Tensor, nn

from fedmm_audit.config.training import FUSIONS, ModelSettings
from fedmm_audit.data.records import Schema
from fedmm_audit.models.encoders import SequenceEncoder, VectorEncoder, build_step_mask
from fedmm_audit.models.fusion import build_fusion

_HEAD_WIDTH = 64


def initialize_layers(module: nn.Module) -> None:
    for layer in module.modules():
        if isinstance(layer, nn.Embedding):
            layer.weight.data = 0.1 * torch.randn(layer.weight.shape)
        elif isinstance(layer, nn.Linear | nn.Conv2d) and layer.bias is not None:
            nn.init.xavier_uniform_(layer.weight)
            nn.init.constant_(layer.bias, 0.01)


class Multimodal(nn.Module):
    def __init__(self, schema: Schema, settings: ModelSettings) -> None:
        super().__init__()
        self.names = names = [modality.name for modality in schema.modalities]
        # The layers' default weights are replaced, so they take no draws from the seed.
        with torch.random.fork_rng(devices=[]):
            self.encoder = nn.Module()
            for modality in schema.modalities:
                encoder_class = SequenceEncoder if modality.has_steps else VectorEncoder
                key = modality.name.replace(".", "_")
                self.encoder.add_module(key, encoder_class(modality, settings))
            self.fusion = build_fusion(names, settings)
            hidden = dict.fromkeys(names, torch.zeros(1, 2, settings.hidden))
            present = dict.fromkeys(names, torch.ones(1, 2, dtype=torch.bool))
            # A copy, because a user's fusion may write to its buffers.
            width = deepcopy(self.fusion).eval()(hidden, present).numel()
            self.head = nn.Sequential(
                OrderedDict(
                    hidden=nn.Linear(width, _HEAD_WIDTH),
                    activation=nn.ReLU(),
                    dropout=nn.Dropout(settings.dropout),
                    output=nn.Linear(_HEAD_WIDTH, len(schema.classes)),
                )
            )
        for part in self.children():
            if part is not self.fusion or settings.fusion in FUSIONS:
                initialize_layers(part)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        hidden, present = {}, {}
        for name, encoder in zip(self.names, self.encoder.children(), strict=True):
            steps, lengths = encoder(inputs[name], inputs[f"{name}_length"])
            present[name] = build_step_mask(lengths, steps.shape[1])
            hidden[name] = steps * present[name][..., None]
        return self.head(self.fusion(hidden, present).flatten(1))
