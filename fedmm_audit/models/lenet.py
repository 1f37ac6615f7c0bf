"""The network that the DLG paper attacks (Zhu, Liu and Han, 2019)."""

import torch
from torch import Tensor, nn

from fedmm_audit.config.training import ModelSettings
from fedmm_audit.data.records import Schema
from fedmm_audit.errors import InputError
from fedmm_audit.models.multimodal import initialize_layers

_CHANNELS = 12
_STRIDES = (2, 2, 1)


class LeNet(nn.Module):
    """Three convolutions with sigmoids, and the output layer."""

    def __init__(self, schema: Schema, settings: ModelSettings) -> None:
        super().__init__()
        if [modality.form for modality in schema.modalities] != ["pixels"]:
            found = ", ".join(f"{m.name} ({m.form})" for m in schema.modalities)
            raise InputError(
                f"model.architecture=lenet needs one modality of pixels; the data have {found}. "
                "Choose one with data.modalities, as in 'data.modalities=[image]'."
            )
        (modality,) = schema.modalities
        channels, height, width = modality.shape
        with torch.random.fork_rng(devices=[]):
            convolutions = nn.ModuleDict()
            for depth, stride in enumerate(_STRIDES, 1):
                convolutions[f"conv{depth}"] = nn.Conv2d(channels, _CHANNELS, 5, stride, padding=2)
                channels, height, width = _CHANNELS, -(-height // stride), -(-width // stride)
            self.name = modality.name
            self.encoder = nn.ModuleDict({self.name.replace(".", "_"): convolutions})
            output = nn.Linear(channels * height * width, len(schema.classes))
            self.head = nn.ModuleDict({"output": output})
        # A seed's weights, and so stored baselines, depend on the draws that this takes.
        initialize_layers(self)
        for parameter in self.parameters():
            nn.init.uniform_(parameter, -0.5, 0.5)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        (convolutions,) = self.encoder.values()
        maps = inputs[self.name]
        for convolution in convolutions.children():
            maps = convolution(maps).sigmoid()
        return self.head["output"](maps.permute(0, 2, 3, 1).flatten(1))
