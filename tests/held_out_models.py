"""Conv+GRU and Embedding+GRU modules that were written after the solvers.

`StridedPacked` and `CausalLastState` failed at first and prompted changes to the solvers. No solver
was changed for the others.
"""

import torch
from torch import nn
from torch.nn import functional
from torch.nn.utils.rnn import pack_padded_sequence


class WideKernels(nn.Module):
    """Pools before ReLU, rescales its input, and has a time-major GRU."""

    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name = modality.name
        self.first = nn.Conv1d(modality.shape[1], 48, 9, padding=4)
        self.second = nn.Conv1d(48, 96, 7, padding=3, bias=False)
        self.rnn = nn.GRU(96, 80)
        self.output = nn.Linear(80, len(schema.classes), bias=False)

    def forward(self, inputs):
        maps = (inputs[self.name].permute(0, 2, 1) - 0.2) / 1.5
        for convolution in (self.first, self.second):
            maps = functional.relu(functional.max_pool1d(convolution(maps), 2))
            maps = functional.dropout(maps, 0.15, self.training)
        return self.output(self.rnn(maps.permute(2, 0, 1))[0].mean(0))


class StridedPacked(nn.Module):
    """A strided convolution without pooling, dropout before pooling, and a packed two-way GRU."""

    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name = modality.name
        self.features = nn.Sequential(
            nn.Conv1d(modality.shape[1], 40, 8, stride=2, padding=3),
            nn.ReLU(inplace=True),
            nn.Dropout(0.1),
            nn.Conv1d(40, 72, 3, padding=1),
            nn.Dropout(0.1),
            nn.ReLU(),
            nn.MaxPool1d(4),
        )
        self.rnn = nn.GRU(72, 56, batch_first=True, bidirectional=True)
        self.output = nn.Linear(112, len(schema.classes))

    def forward(self, inputs):
        features = self.features(inputs[self.name].transpose(1, 2)).transpose(1, 2)
        lengths = (inputs[f"{self.name}_length"] // 8).clamp(min=1)
        _, states = self.rnn(pack_padded_sequence(features, lengths, True, enforce_sorted=False))
        return self.output(torch.cat(tuple(states), 1))


class ThreeBlocks(nn.Module):
    """Three kernel sizes, and a GRU of two layers."""

    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name, layers = modality.name, []
        for inputs, outputs, kernel in ((modality.shape[1], 24, 7), (24, 48, 5), (48, 96, 3)):
            convolution = nn.Conv1d(inputs, outputs, kernel, padding="same")
            layers += [convolution, nn.MaxPool1d(2), nn.Dropout(0.2), nn.ReLU()]
        self.features = nn.Sequential(*layers)
        self.rnn = nn.GRU(96, 72, 2, batch_first=True, dropout=0.2)
        self.output = nn.Linear(72, len(schema.classes))

    def forward(self, inputs):
        states, _ = self.rnn(self.features(inputs[self.name].mT).mT)
        return self.output(states.amax(1))


class CausalLastState(nn.Module):
    """Causal and dilated convolutions, two window sizes, and only the GRU's last state."""

    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name = modality.name
        self.first = nn.Conv1d(modality.shape[1], 36, 6)
        self.second = nn.Conv1d(36, 80, 4, dilation=2)
        self.dropout = nn.Dropout(0.1)
        self.rnn = nn.GRU(80, 100, batch_first=True)
        self.output = nn.Linear(100, len(schema.classes))

    def forward(self, inputs):
        maps = self.first(functional.pad(inputs[self.name].transpose(1, 2), (5, 0)))
        maps = functional.max_pool1d(self.dropout(maps.relu()), 2)
        maps = self.second(functional.pad(maps, (6, 0)))
        maps = self.dropout(functional.max_pool1d(maps, 4).relu())
        return self.output(self.rnn(maps.transpose(1, 2))[1][-1])


class StridedBlocks(nn.Module):
    """Two strides, one pooling, channel dropout, and attention over the GRU's states."""

    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name = modality.name
        self.features = nn.Sequential(
            nn.Conv1d(modality.shape[1], 28, 5, stride=2, padding=2, bias=False),
            nn.ReLU(),
            nn.Dropout1d(0.1),
            nn.Conv1d(28, 56, 4, stride=2, padding=1),
            nn.Dropout(0.1),
            nn.ReLU(),
            nn.Conv1d(56, 112, 3, padding=1),
            nn.ReLU(),
            nn.MaxPool1d(2),
        )
        self.rnn = nn.GRU(112, 48, batch_first=True)
        self.scores, self.output = nn.Linear(48, 1), nn.Linear(48, len(schema.classes))

    def forward(self, inputs):
        states, _ = self.rnn(self.features(2 * inputs[self.name].mT).mT)
        return self.output((self.scores(states).softmax(1) * states).sum(1))


class WideFirstWindow(nn.Module):
    """Pooling by 4 in the first block, and the last time step of the GRU's output."""

    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name = modality.name
        self.features = nn.Sequential(
            nn.Conv1d(modality.shape[1], 44, 7, padding=3),
            nn.ReLU(),
            nn.MaxPool1d(4),
            nn.Dropout(0.15),
            nn.Conv1d(44, 60, 3, padding=1),
            nn.Dropout(0.15),
            nn.MaxPool1d(2),
            nn.ReLU(),
        )
        self.rnn = nn.GRU(60, 88, batch_first=True)
        self.output = nn.Linear(88, len(schema.classes))

    def forward(self, inputs):
        return self.output(self.rnn(self.features(inputs[self.name].mT).mT)[0][:, -1])


class PoolingByThree(nn.Module):
    """Dropout before windows of 2 and 3, and the mean of a two-way GRU's states."""

    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name = modality.name
        self.first = nn.Conv1d(modality.shape[1], 30, 11, padding=5)
        self.second = nn.Conv1d(30, 68, 7, padding=3)
        self.rnn = nn.GRU(68, 64, bidirectional=True)
        self.output = nn.Linear(128, len(schema.classes))

    def forward(self, inputs):
        maps = inputs[self.name].mT
        for convolution, window in ((self.first, 2), (self.second, 3)):
            maps = functional.dropout(convolution(maps), 0.2, self.training)
            maps = functional.max_pool1d(maps.relu(), window)
        return self.output(self.rnn(maps.permute(2, 0, 1))[0].mean(0))


class DilatedMiddle(nn.Module):
    """A stride, a dilated block that pools by 4, a third block, and a stacked GRU's last state."""

    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name = modality.name
        self.features = nn.Sequential(
            nn.Conv1d(modality.shape[1], 26, 6, stride=2, padding=2),
            nn.Dropout(0.1),
            nn.ReLU(),
            nn.Conv1d(26, 52, 5, padding=4, dilation=2),
            nn.MaxPool1d(4),
            nn.ReLU(),
            nn.Dropout(0.1),
            nn.Conv1d(52, 84, 3, padding=1, bias=False),
            nn.ReLU(),
        )
        self.rnn = nn.GRU(84, 76, 2, batch_first=True, dropout=0.1)
        self.output = nn.Linear(76, len(schema.classes))

    def forward(self, inputs):
        return self.output(self.rnn(self.features(inputs[self.name].mT).mT)[1][-1])


class ScaledEmbedding(nn.Module):
    """Dropout on scaled embeddings, and a packed GRU's last state."""

    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name = modality.name
        self.embedding = nn.Embedding(len(modality.vocabulary), 50, padding_idx=0)
        self.dropout = nn.Dropout(0.25)
        self.rnn = nn.GRU(50, 96, batch_first=True)
        self.output = nn.Linear(96, len(schema.classes))

    def forward(self, inputs):
        vectors = self.dropout(0.3 * self.embedding(inputs[self.name]))
        lengths = inputs[f"{self.name}_length"].clamp(min=1)
        _, state = self.rnn(pack_padded_sequence(vectors, lengths, True, enforce_sorted=False))
        return self.output(self.dropout(state[0]))


class ProjectedEmbedding(nn.Module):
    """A dense layer before a stacked two-way GRU that also reads the padding."""

    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name = modality.name
        self.table = nn.Parameter(torch.randn(len(modality.vocabulary), 20))
        self.projection = nn.Linear(20, 40)
        self.rnn = nn.GRU(40, 72, 2, dropout=0.1, bidirectional=True)
        self.output = nn.Linear(144, len(schema.classes), bias=False)

    def forward(self, inputs):
        vectors = functional.embedding(inputs[self.name].t(), self.table)
        return self.output(self.rnn(self.projection(vectors).tanh())[0].mean(0))


class NormalizedEmbedding(nn.Module):
    """Layer normalization of each token, and the maximum over a GRU's states."""

    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name = modality.name
        self.embedding = nn.Embedding(len(modality.vocabulary), 36, padding_idx=0)
        self.norm = nn.LayerNorm(36)
        self.rnn = nn.GRU(36, 84, batch_first=True)
        self.head = nn.Sequential(nn.Dropout(0.3), nn.Linear(84, len(schema.classes)))

    def forward(self, inputs):
        return self.head(self.rnn(self.norm(self.embedding(inputs[self.name])))[0].amax(1))


class TwoWayEmbedding(nn.Module):
    """Dropout on wide embeddings, and both last states of a packed two-way GRU."""

    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name = modality.name
        self.embedding = nn.Embedding(len(modality.vocabulary), 100)
        self.dropout = nn.Dropout(0.1)
        self.rnn = nn.GRU(100, 60, bidirectional=True)
        self.head = nn.Sequential(nn.Linear(120, 32), nn.ReLU(), nn.Linear(32, len(schema.classes)))

    def forward(self, inputs):
        vectors = self.dropout(self.embedding(inputs[self.name].t()))
        lengths = inputs[f"{self.name}_length"].clamp(min=1)
        _, states = self.rnn(pack_padded_sequence(vectors, lengths, enforce_sorted=False))
        return self.head(torch.cat(tuple(states), 1))


SIGNAL_MODELS = (
    "WideKernels",
    "StridedPacked",
    "ThreeBlocks",
    "CausalLastState",
    "StridedBlocks",
    "WideFirstWindow",
    "PoolingByThree",
    "DilatedMiddle",
)
TEXT_MODELS = ("ScaledEmbedding", "ProjectedEmbedding", "NormalizedEmbedding", "TwoWayEmbedding")
