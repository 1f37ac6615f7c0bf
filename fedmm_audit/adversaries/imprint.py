"""A malicious server's model, in which each record's gradient occupies a separate row.

The idea is from Robbing the Fed (Fowl et al., 2022): cut one projection of the input at its
quantiles. Here a record reaches only the row of its bin, so later local steps disturb nothing.
"""

from math import prod

import numpy as np
import torch
from torch import Tensor, nn
from torch.nn import functional

from fedmm_audit.data.records import Modality, Records, Schema
from fedmm_audit.gradients.batch import gather_batch
from fedmm_audit.layout import Layout
from fedmm_audit.target.audit_target import AuditTarget
from fedmm_audit.tracing.inputs import ModelDefinition

_MAX_WEIGHTS = 4_000_000
_LABEL_GAIN = 8.0
"""Makes a label as easy to read as many entries of its record."""


class RecordCode:
    """All of a record's modalities as one standardized vector, with tokens as bits."""

    def __init__(self, schema: Schema, aux: Records) -> None:
        self.schema = schema
        self.layout = Layout({m.name: _coded_shape(m) for m in schema.modalities})
        batch = gather_batch(schema, aux, [np.arange(len(aux))]).select_model(0)
        raw = self._flatten_inputs(batch.values)
        self.mean = raw.mean(0)
        parts = (raw - self.mean).split(self.layout.sizes, dim=1)
        self.spread = torch.cat(
            [part.std().clamp(min=0.01).expand(part.shape[1]) for part in parts]
        )
        self.examples = (raw - self.mean) / self.spread

    def encode(self, inputs: dict[str, Tensor]) -> Tensor:
        flat = self._flatten_inputs(inputs)
        return (flat - self.mean.to(flat)) / self.spread.to(flat)

    def decode(self, codes: Tensor) -> dict[str, np.ndarray]:
        parts = self.layout.split(codes * self.spread + self.mean)
        return {m.name: _decode_modality(m, parts[m.name]).numpy() for m in self.schema.modalities}

    def _flatten_inputs(self, inputs: dict[str, Tensor]) -> Tensor:
        parts = []
        for modality in self.schema.modalities:
            values = inputs[modality.name]
            if modality.form == "tokens":
                bits = torch.arange(_coded_shape(modality)[-1], device=values.device)
                values = values.unsqueeze(-1) >> bits & 1
            shortfall = prod(_coded_shape(modality)) - prod(values.shape[1:])
            parts.append(functional.pad(values.flatten(1).float(), (0, shortfall)))
        return torch.cat(parts, dim=1)


def _coded_shape(modality: Modality) -> tuple[int, ...]:
    if modality.form == "tokens":
        return (*modality.shape, (len(modality.vocabulary) - 1).bit_length())
    return modality.shape


def _decode_modality(modality: Modality, values: Tensor) -> Tensor:
    if modality.form == "tokens":
        tokens = ((values > 0.5).long() << torch.arange(values.shape[-1])).sum(-1)
        return tokens * (tokens < len(modality.vocabulary))
    return values.clamp(0, 1) if modality.form == "pixels" else values


class ImprintModule(nn.Module):
    """All its weights are zero. `original` has the tensors of the model that it replaces, which
    are still uploaded but never read."""

    def __init__(self, original: AuditTarget, aux: Records, bin_count: int) -> None:
        super().__init__()
        self.code = RecordCode(original.schema, aux)
        width, class_count = self.code.layout.size, len(original.schema.classes)
        self.bin_count = max(2, min(bin_count, _MAX_WEIGHTS // width))
        self.projection = torch.randn(width, generator=torch.Generator().manual_seed(0))
        # A fitted curve, since there may be far fewer auxiliary records than bins.
        projected = self.code.examples @ self.projection
        quantiles = torch.special.ndtri(torch.arange(1, self.bin_count) / self.bin_count)
        self.cuts = projected.mean() + projected.std(correction=0) * quantiles
        # Along this direction, a record's output gradient is nonzero for every label.
        self.direction = (-1.0) ** torch.arange(class_count)
        if original.schema.multi_label:
            self.direction = torch.eye(class_count)[0]

        self.original = nn.ParameterList(map(torch.zeros, original.layout.shapes.values()))
        self.rows = nn.Linear(width, self.bin_count)
        self.labels = nn.Linear(self.bin_count, class_count)
        for parameter in self.parameters():
            nn.init.zeros_(parameter)

    def forward(self, inputs: dict[str, Tensor]) -> Tensor:
        codes = self.code.encode(inputs)
        bins = torch.bucketize(codes @ self.projection.to(codes), self.cuts.to(codes))
        is_chosen = bins[:, None] == torch.arange(self.bin_count, device=bins.device)
        imprint = (self.rows(codes) * is_chosen).sum(1, keepdim=True) * self.direction.to(codes)
        return imprint + self.labels(_LABEL_GAIN * is_chosen)


def build_imprint_target(original: AuditTarget, aux: Records, bin_count: int) -> AuditTarget:
    with torch.random.fork_rng(devices=[]):
        module = ImprintModule(original, aux, bin_count)
    return AuditTarget(ModelDefinition(module, "imprint"), original.task)
