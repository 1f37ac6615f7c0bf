"""Speech recognizers: a linear CTC head on a pretrained encoder, frozen or fine-tuned."""

from copy import deepcopy

import torch
from torch import Tensor, nn

from fedmm_audit.config.speech import SpeechSettings
from fedmm_audit.data.records import Schema
from fedmm_audit.data.speech_model import speech_model
from fedmm_audit.models.encoders import build_step_mask
from fedmm_audit.models.multimodal import initialize_layers


def _build_head(schema: Schema, settings: SpeechSettings, width: int) -> nn.ModuleDict:
    with torch.random.fork_rng(devices=[]):
        output = nn.Linear(width, len(schema.classes))
    initialize_layers(output)
    if settings.head == "pretrained":
        weight, bias = speech_model(settings.name, settings.layers).head()
        output.load_state_dict({"weight": weight, "bias": bias})
    return nn.ModuleDict({"output": output})


class Recognizer(nn.Module):
    """Reads cached features, and returns logits of (records, frames, symbols)."""

    def __init__(self, schema: Schema, settings: SpeechSettings) -> None:
        super().__init__()
        (self.audio,) = schema.modalities
        self.head = _build_head(schema, settings, self.audio.shape[-1])

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        logits = self.head["output"](inputs[self.audio.name])
        is_frame = build_step_mask(inputs[f"{self.audio.name}_length"], logits.shape[1])
        return logits * is_frame[..., None]


class FineTunedRecognizer(nn.Module):
    """Reads waveforms, one clip at a time and without dropout or masking."""

    def __init__(self, schema: Schema, settings: SpeechSettings) -> None:
        super().__init__()
        (self.audio,) = schema.modalities
        pretrained = speech_model(settings.name, settings.layers)
        self.encoder, self.width = deepcopy(pretrained.encoder), pretrained.width
        for name, parameter in self.encoder.named_parameters():
            is_frozen = name.startswith(("feature_extractor.", "masked_spec_embed"))
            parameter.requires_grad_(not is_frozen)
        self.head = _build_head(schema, settings, self.width)

    def count_frames(self, lengths: Tensor) -> Tensor:
        return self.encoder._get_feat_extract_output_lengths(lengths).clamp(min=0)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        waveforms, lengths = inputs[self.audio.name], inputs[f"{self.audio.name}_length"]
        frame_counts = self.count_frames(lengths)
        features = waveforms.new_zeros(len(lengths), max(1, int(frame_counts.max())), self.width)
        for row in frame_counts.nonzero()[:, 0].tolist():
            states = self.encoder.eval()(waveforms[row, : lengths[row]].T).last_hidden_state
            features[row, : frame_counts[row]] = states[0]
        return self.head["output"](features)
