"""Small modules for one modality, each with a feature that pattern matching must handle."""

from math import prod

import torch
from torch import nn


class ConvRecurrent(nn.Module):
    activation, pooling, recurrent, has_bias = nn.ReLU, nn.MaxPool1d, nn.GRU, True

    def __init__(self, schema):
        super().__init__()
        self.features = nn.Sequential(
            nn.Conv1d(3, 32, 5, padding=2),
            self.activation(),
            self.pooling(2),
            nn.Conv1d(32, 64, 5, padding=2),
            self.activation(),
            self.pooling(2),
            nn.Dropout(0.2),
        )
        self.rnn = self.recurrent(64, 48, bias=self.has_bias, batch_first=True)
        self.output = nn.Linear(48, len(schema.classes))

    def encode(self, signals):
        return self.features(signals)

    def forward(self, inputs):
        return self.output(self.rnn(self.encode(inputs["signal"].mT).mT)[0].mean(1))


class GeluGru(ConvRecurrent):
    activation, pooling = nn.GELU, nn.AvgPool1d


class UnbiasedGru(ConvRecurrent):
    has_bias = False


class ConvLstm(ConvRecurrent):
    recurrent = nn.LSTM


class SkipConnection(ConvRecurrent):
    def encode(self, signals):
        maps = self.features[:3](signals)
        return self.features[3:](maps) + maps[:, :, ::2].repeat(1, 2, 1)


class ReversedTime(ConvRecurrent):
    def encode(self, signals):
        return self.features(signals).flip(2)


class SharedConvolutions(ConvRecurrent):
    def encode(self, signals):
        return self.features(signals) + self.features(-signals)


class InitialState(ConvRecurrent):
    def forward(self, inputs):
        features = self.encode(inputs["signal"].mT).mT
        return self.output(self.rnn(features, features.new_ones(1, len(features), 48))[1][0])


class FlattenedSignal(ConvRecurrent):
    def __init__(self, schema):
        super().__init__(schema)
        self.rnn = nn.Linear(64 * (schema.modalities[0].shape[0] // 4), 48)

    def forward(self, inputs):
        return self.output(self.rnn(self.encode(inputs["signal"].mT).flatten(1)).relu())


class RawLstm(nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.encoder = nn.ModuleDict({"rnn": nn.LSTM(3, 24, batch_first=True)})
        self.output = nn.Linear(24, len(schema.classes))

    def forward(self, inputs):
        return self.output(self.encoder["rnn"](inputs["signal"])[0].mean(1))


class Perceptron(nn.Module):
    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.name = modality.name
        self.hidden = nn.Linear(prod(modality.shape), 64)
        self.output = nn.Linear(64, len(schema.classes), bias=False)

    def forward(self, inputs):
        return self.output(self.hidden(3 * inputs[self.name].flatten(1) - 1).relu())


class StridedImage(nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.register_buffer("deviation", torch.tensor([0.2, 0.3, 0.4]).view(3, 1, 1))
        self.layers = nn.Sequential(
            nn.Conv2d(3, 24, 3, padding=1),
            nn.ReLU(),
            nn.ZeroPad2d((1, 2, 2, 1)),
            nn.Conv2d(24, 48, 4, stride=2, bias=False),
            nn.ReLU(),
            nn.Flatten(),
            nn.Linear(48 * 25, 32),
            nn.ReLU(),
            nn.Linear(32, len(schema.classes)),
        )

    def forward(self, inputs):
        return self.layers((inputs["pixels"] - 0.5) / self.deviation)


class DroppedFeatures(StridedImage):
    def __init__(self, schema):
        super().__init__(schema)
        self.layers.insert(6, nn.Dropout(0.3))


class PositionalText(nn.Module):
    def __init__(self, schema):
        super().__init__()
        (modality,) = schema.modalities
        self.positions = nn.Embedding(modality.shape[0], 8)
        self.words = nn.Embedding(len(modality.vocabulary), 8)
        self.rnn = nn.GRU(8, len(schema.classes), batch_first=True)

    def forward(self, inputs):
        positions = self.positions(torch.arange(inputs["tokens"].shape[1]))
        return self.rnn(positions + self.words(inputs["tokens"]))[1][0]
