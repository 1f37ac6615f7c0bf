"""Models as users write them."""

import torch
from torch import nn


class Mixed(nn.Module):
    """A frozen layer, a GRU, attention, dropout and a loss of its own."""

    def __init__(self, schema):
        super().__init__()
        pixels, tokens, signal = schema.modalities
        self.frozen = nn.Conv2d(3, 4, 3).requires_grad_(False)
        self.words = nn.Embedding(len(tokens.vocabulary), 8, padding_idx=0)
        self.attention = nn.MultiheadAttention(8, 2, batch_first=True)
        self.gru = nn.GRU(signal.shape[1], 5, batch_first=True)
        self.hidden = nn.Linear(8 + 4 * (pixels.shape[1] - 2) ** 2 + 5, 32)
        self.output = nn.Linear(32, len(schema.classes))

    def forward(self, inputs):
        words = self.words(inputs["tokens"])
        words = self.attention(words, words, words, need_weights=False)[0].mean(1)
        parts = words, self.frozen(inputs["pixels"]).flatten(1), self.gru(inputs["signal"])[1][0]
        return self.output(self.hidden(torch.cat(parts, 1)).relu())

    def loss(self, logits, targets):
        return nn.functional.cross_entropy(logits, targets, reduction="none", label_smoothing=0.1)


class Normalized(nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.layers = nn.Sequential(
            nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4), nn.Flatten(), nn.Linear(256, 3)
        )

    def forward(self, inputs):
        return self.layers(inputs["pixels"])


class Transformer(nn.Module):
    """A frozen vision transformer with a trainable head."""

    def __init__(self, schema):
        from transformers import ViTConfig, ViTModel

        super().__init__()
        sizes = {"hidden_size": 48, "intermediate_size": 48, "num_attention_heads": 2}
        config = ViTConfig(image_size=10, patch_size=5, num_hidden_layers=1, **sizes)
        self.backbone = ViTModel(config, add_pooling_layer=False).requires_grad_(False)
        self.head = nn.Linear(5 * 48, len(schema.classes))

    def forward(self, inputs):
        return self.head(self.backbone(2 * inputs["pixels"] - 1).last_hidden_state.flatten(1))


class WrongShape(Normalized):
    def forward(self, inputs):
        return super().forward(inputs)[:, :2]


class Small(nn.Module):
    def __init__(self, schema=None):
        super().__init__()
        self.first = nn.Conv2d(3, 8, 3, padding=1)
        self.rest = nn.Sequential(nn.Tanh(), nn.Flatten(), nn.Linear(512, 24), nn.ReLU())
        self.last = nn.Linear(24, 2)

    def forward(self, inputs):
        return self.last(self.rest(self.first(inputs["image"])))


class Packed(nn.Module):
    """Works only on the CPU, where packing wants its lengths."""

    def __init__(self, schema):
        super().__init__()
        self.gru, self.output = nn.GRU(3, 5), nn.Linear(5, len(schema.classes))

    def forward(self, inputs):
        lengths = inputs["signal_length"].clamp(min=1)
        packed = nn.utils.rnn.pack_padded_sequence(inputs["signal"], lengths, True, False)
        return self.output(self.gru(packed)[1][0])


class Convolutional(nn.Module):
    dropout = 0.3

    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name, (channels, side, _) = modality.name, modality.shape
        self.layers = nn.Sequential(
            nn.Conv2d(channels, 16, 3, padding=1),
            nn.GroupNorm(2, 16),
            nn.ReLU(),
            nn.MaxPool2d(2),
            nn.Flatten(),
            nn.Dropout(self.dropout),
            nn.Linear(16 * (side // 2) ** 2, len(schema.classes)),
        )

    def forward(self, inputs):
        return self.layers(inputs[self.name])


class WithoutDropout(Convolutional):
    dropout = 0.0
