"""The peers' model: ours once more, from torch's own modules, on padded batches."""

from collections.abc import Callable

import numpy as np
import torch
from tasks import Training
from torch import Tensor, nn
from torch.nn import functional


class PlainClassifier(nn.Module):
    """Attention fusion over pixels, tokens and signals. Only tokens may differ in length."""

    def __init__(
        self, task: Training, channels_last: bool, gru: Callable[..., nn.Module] = nn.GRU
    ) -> None:
        super().__init__()
        self.task, self.channels_last, self.gru = task, channels_last, gru
        self.parameter_owners: dict[str, tuple[nn.Module, str]] = {}
        self.feature_extractors, self.backbones = nn.ModuleDict(), nn.ModuleDict()
        for name, form in task.forms.items():
            self.feature_extractors[name] = self._build_feature_extractor(f"encoder.{name}", form)
            self.backbones[name] = self._build_backbone(f"encoder.{name}", form)
        self.scores = nn.Sequential(
            self._build_linear("fusion.keys"), nn.Tanh(), self._build_linear("fusion.scores")
        )
        self.head = self._build_mlp("head.hidden", "head.output")
        with torch.no_grad():
            for name, value in task.weights.items():
                self._get_parameter(name).copy_(
                    torch.from_numpy(value).view_as(self._get_parameter(name))
                )
        if channels_last:
            self.to(memory_format=torch.channels_last)
        self.inputs = [self._convert_layout(name, form) for name, form in task.forms.items()]

    def build_batch(self, rows: np.ndarray) -> list[Tensor]:
        """The labels, each modality's values, and which steps are padding."""
        values, padding = [], []
        for (name, form), stored in zip(self.task.forms.items(), self.inputs, strict=True):
            if form == "tokens":
                lengths = self.task.lengths[name][rows]
                stored = stored[:, : max(1, lengths.max())]
                padding.append(np.arange(stored.shape[1]) >= lengths[:, None])
            values.append(stored[rows])
        return [torch.from_numpy(part) for part in (self.task.labels[rows], *values, *padding)]

    def forward(self, *inputs: Tensor) -> Tensor:
        hidden, padding = [], list(inputs[len(self.inputs) :])
        for (name, form), values in zip(self.task.forms.items(), inputs, strict=False):
            if self.channels_last and form != "tokens":
                values = values.permute(0, 3, 1, 2)
            features = self.feature_extractors[name](values)
            if form == "pixels":
                hidden.append(
                    self.backbones[name](features.permute(0, 2, 3, 1).flatten(1))[:, None]
                )
            else:
                steps = features if form == "tokens" else features.flatten(2).mT
                hidden.append(self.backbones[name](steps)[0])
        steps = torch.cat(hidden, dim=1)
        scores = self.scores(steps).mT
        if padding:
            absent = [
                padding.pop(0)
                if form == "tokens"
                else encoded.new_zeros(encoded.shape[:2], dtype=bool)
                for form, encoded in zip(self.task.forms.values(), hidden, strict=True)
            ]
            scores = scores.masked_fill(torch.cat(absent, dim=1)[:, None], -1e5)
        return self.head((scores.softmax(-1) @ steps).flatten(1))

    def compute_loss(self, labels: Tensor, *inputs: Tensor) -> Tensor:
        return functional.cross_entropy(self(*inputs), labels)

    def compute_update(self) -> np.ndarray:
        return np.concatenate(
            [
                self._get_parameter(name).detach().numpy().ravel() - start.ravel()
                for name, start in self.task.weights.items()
            ]
        )

    def _convert_layout(self, name: str, form: str) -> np.ndarray:
        values = self.task.values[name]
        if form == "pixels":
            values = 2 * (values.transpose(0, 2, 3, 1) if self.channels_last else values) - 1
        elif form == "signal":
            values = values[:, None] if self.channels_last else values.transpose(0, 2, 1)
        return np.ascontiguousarray(values)

    def _build_feature_extractor(self, prefix: str, form: str) -> nn.Module:
        if form == "tokens":
            name = f"{prefix}.embedding"
            return self._register_layer(name, nn.Embedding(*self._get_shape(name)))
        layers: list[nn.Module] = []
        for key in self.task.weights:
            if key.startswith(f"{prefix}.conv") and key.endswith(".weight"):
                layers += self._build_block(key.removesuffix(".weight"), form)
        return nn.Sequential(*layers)

    def _build_block(self, name: str, form: str) -> list[nn.Module]:
        outputs, inputs, *kernel = self._get_shape(name)
        padding = [side // 2 for side in kernel]
        if form == "signal" and not self.channels_last:
            convolution = nn.Conv1d(inputs, outputs, kernel[1], padding=padding[1])
            pool = nn.MaxPool1d(2)
        else:
            convolution = nn.Conv2d(inputs, outputs, tuple(kernel), padding=tuple(padding))
            pool = nn.MaxPool2d((1, 2) if form == "signal" else 2)
        # Pooling before the ReLU gives the same result sooner.
        layers = [self._register_layer(name, convolution), pool, nn.ReLU()]
        return [*layers, nn.Dropout(self.task.dropout)] if form == "signal" else layers

    def _build_backbone(self, prefix: str, form: str) -> nn.Module:
        if form == "pixels":
            return self._build_mlp(f"{prefix}.entry", f"{prefix}.output")
        gates, inputs = self._get_shape(f"{prefix}.entry")
        gru = self.gru(inputs, gates // 3, batch_first=True)
        self._register_layer(f"{prefix}.entry", gru, "_ih_l0")
        return self._register_layer(f"{prefix}.recurrence", gru, "_hh_l0")

    def _build_mlp(self, first: str, second: str) -> nn.Module:
        dropout = nn.Dropout(self.task.dropout)
        return nn.Sequential(
            self._build_linear(first), nn.ReLU(), dropout, self._build_linear(second)
        )

    def _build_linear(self, name: str) -> nn.Module:
        return self._register_layer(name, nn.Linear(*reversed(self._get_shape(name))))

    def _register_layer(self, name: str, module: nn.Module, suffix: str = "") -> nn.Module:
        self.parameter_owners |= {
            f"{name}.{kind}": (module, kind + suffix) for kind in ("weight", "bias")
        }
        return module

    def _get_shape(self, name: str) -> tuple[int, ...]:
        return self.task.weights[f"{name}.weight"].shape

    def _get_parameter(self, name: str) -> Tensor:
        return getattr(*self.parameter_owners[name])
