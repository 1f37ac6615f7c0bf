"""The default built-in networks for one modality, written independently as plain modules."""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence, pad_packed_sequence

HIDDEN, EMBEDDING, HEADS, DROPOUT = 128, 32, 6, 0.1


class AttentionHead(nn.Module):
    def __init__(self, class_count):
        super().__init__()
        self.scores = nn.Sequential(
            nn.Linear(HIDDEN, 4 * HIDDEN), nn.Tanh(), nn.Linear(4 * HIDDEN, HEADS)
        )
        self.classifier = nn.Sequential(
            nn.Linear(HEADS * HIDDEN, 64),
            nn.ReLU(),
            nn.Dropout(DROPOUT),
            nn.Linear(64, class_count),
        )

    def forward(self, states, lengths):
        is_padding = torch.arange(states.shape[1]) >= lengths[:, None]
        weights = self.scores(states).masked_fill(is_padding[..., None], -torch.inf).softmax(1)
        return self.classifier(torch.einsum("bsh,bsw->bhw", weights, states).flatten(1))


class SensorTwin(nn.Module):
    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name, widths = modality.name, (modality.shape[1], 32, 64, 128)
        self.blocks = nn.ModuleList(
            nn.Sequential(
                nn.Conv1d(widths[depth], widths[depth + 1], 5, padding=2),
                nn.ReLU(),
                nn.MaxPool1d(2),
                nn.Dropout(DROPOUT),
            )
            for depth in range(3)
        )
        self.rnn = nn.GRU(widths[-1], HIDDEN, batch_first=True)
        self.head = AttentionHead(len(schema.classes))

    def forward(self, inputs):
        maps, lengths = inputs[self.name].transpose(1, 2), inputs[f"{self.name}_length"]
        for block in self.blocks:
            maps, lengths = block(maps), (lengths // 2).clamp(min=1)
            mask = torch.arange(maps.shape[2]) < lengths[:, None]
            maps = maps * mask[:, None]
        states, _ = self.rnn(maps.transpose(1, 2))
        return self.head(states, lengths)


class TextTwin(nn.Module):
    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name = modality.name
        self.words = nn.Embedding(len(modality.vocabulary), EMBEDDING)
        self.rnn = nn.GRU(EMBEDDING, HIDDEN)
        self.head = AttentionHead(len(schema.classes))

    def forward(self, inputs):
        lengths = inputs[f"{self.name}_length"].clamp(min=1)
        vectors = self.words(inputs[self.name].T)
        packed = pack_padded_sequence(vectors, lengths.cpu(), enforce_sorted=False)
        states, _ = pad_packed_sequence(self.rnn(packed)[0])
        return self.head(states.transpose(0, 1), lengths)


class ImageTwin(nn.Module):
    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name, (channels, side, _) = modality.name, modality.shape
        narrow, wide = 16, 32
        self.first = nn.Conv2d(channels, narrow, 3, padding=1)
        self.second = nn.Conv2d(narrow, wide, 3, padding="same")
        self.dense = nn.Linear(wide * (side // 4) ** 2, HIDDEN)
        self.projection = nn.Linear(HIDDEN, HIDDEN)
        self.head = AttentionHead(len(schema.classes))

    def forward(self, inputs):
        maps = (inputs[self.name] - 0.5) / 0.5
        for convolution in (self.first, self.second):
            maps = functional.max_pool2d(functional.relu(convolution(maps)), 2)
        hidden = self.dense(maps.permute(0, 2, 3, 1).flatten(1)).relu()
        hidden = self.projection(functional.dropout(hidden, DROPOUT, self.training))
        return self.head(hidden[:, None], torch.ones(len(hidden)))


def convert_weights(builtin, weights, twin):
    """The built-in model's flat `weights` in the twin's layout, which differs only in a GRU."""
    tensors = builtin.layout.split(weights)
    names = list(tensors)
    for index, name in enumerate(builtin.layout.shapes):
        if name.endswith("recurrence.weight"):
            names[index - 1], names[index] = name, names[index - 1]
    assert [tensors[name].numel() for name in names] == twin.layout.sizes
    return torch.cat([tensors[name].flatten() for name in names])
