"""The classifier once more, from torch's own modules and for one record without padding."""

import torch
from torch import nn
from torch.nn import functional


class PlainModel(nn.Module):
    def __init__(self, model, weights, gru=nn.GRU):
        super().__init__()
        self.schema, self.layers, self.order = model.schema, nn.ModuleDict(), []
        named = model.layout.split(weights.detach())
        for key, value in named.items():
            layer, kind = key.rsplit(".", 1)
            owner, attribute = layer.replace(".", "_"), kind
            if f"{layer.rsplit('.', 1)[0]}.recurrence.weight" in named and layer.endswith(
                ("entry", "recurrence")
            ):
                stem, part = layer.rsplit(".", 1)
                owner = f"{stem}_gru".replace(".", "_")
                attribute = f"{kind}_{'ih' if part == 'entry' else 'hh'}_l0"
                module = gru(value.shape[-1], len(value) // 3, batch_first=True)
            elif "conv" in layer and kind == "weight":
                kernel = value.shape[2:]
                module = nn.Conv2d(
                    value.shape[1], len(value), kernel, padding=[k // 2 for k in kernel]
                )
            elif "embedding" in layer:
                module = nn.Embedding(*value.shape)
            else:
                module = nn.Linear(value.shape[-1], len(value))
            if owner not in self.layers:
                self.layers[owner] = module
            self.order.append(getattr(self.layers[owner], attribute))
            self.order[-1].data.copy_(value)

    def flat(self, read=lambda parameter: parameter.grad):
        parts = ((p, read(p)) for p in self.order)
        return torch.cat(
            [(torch.zeros_like(p) if x is None else x).detach().flatten() for p, x in parts]
        )

    def forward(self, records, row):
        hidden = [self._encode(modality, records, row) for modality in self.schema.modalities]
        width = self.layers["head_hidden"].in_features
        if "fusion_keys" not in self.layers:
            empty = torch.zeros(1, width // len(hidden))
            fused = torch.cat([empty if steps is None else steps.mean(1) for steps in hidden], 1)
        elif present := [steps for steps in hidden if steps is not None]:
            steps = torch.cat(present, 1)
            scores = self.layers["fusion_scores"](self.layers["fusion_keys"](steps).tanh())
            fused = (scores.softmax(1).mT @ steps).flatten(1)
        else:
            fused = torch.zeros(1, width)
        return self.layers["head_output"](self.layers["head_hidden"](fused).relu())

    def loss(self, records, row, scale=1.0):
        logits, label = self(records, row) * scale, torch.tensor(records.labels[row])[None]
        if self.schema.multi_label:
            return functional.binary_cross_entropy_with_logits(logits, label)
        return functional.cross_entropy(logits, label)

    def _encode(self, modality, records, row):
        length = int(records.lengths[modality.name][row])
        if not length:
            return None
        prefix = f"encoder_{modality.name}_"
        layers = {k.removeprefix(prefix): v for k, v in self.layers.items() if k.startswith(prefix)}
        convolutions = [layer for name, layer in layers.items() if name.startswith("conv")]
        x = torch.tensor(records.values[modality.name][row])[None]
        if modality.form == "pixels":
            x = 2 * x - 1
            for convolution in convolutions:
                x = functional.max_pool2d(convolution(x).relu(), 2)
            x = x.permute(0, 2, 3, 1).flatten(1)
        if not modality.has_steps:
            return layers["output"](layers["entry"](x).relu())[:, None]
        x = x[:, :length]
        if modality.form == "tokens":
            x = layers["embedding"](x)
        for convolution in convolutions:
            x = functional.pad(x, (0, 0, 0, max(0, 2 - x.shape[1])))
            x = functional.max_pool1d(
                convolution(x.mT[:, :, None].contiguous())[:, :, 0].relu(), 2
            ).mT
        return layers["gru"](x)[0]
