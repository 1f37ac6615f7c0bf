"""The side of `against_breaching.py` that runs in breaching's own environment.

Usage: python benchmarks/breaching_peer.py TASK RESULT
"""

import sys
from time import process_time
from types import SimpleNamespace

import breaching
import torch
from torch import Tensor, nn
from torch.nn import functional


class Network(nn.Module):
    """Reads one tensor, as breaching needs: an image, or signals end to end as one row."""

    def __init__(self, task: dict) -> None:
        super().__init__()
        self.layers, self.names = task["layers"], task["modalities"]
        self.scale = task["scale"]

    def forward(self, inputs: Tensor) -> Tensor:
        parts = zip(self.names, inputs.chunk(len(self.names), dim=3), strict=True)
        steps = torch.cat([self._encode_modality(name, part) for name, part in parts], dim=1)
        scores = self.layers["fusion_scores"](self.layers["fusion_keys"](steps).tanh())
        fused = (scores.softmax(1).mT @ steps).flatten(1)
        return self.layers["head_output"](self.layers["head_hidden"](fused).relu())

    def _encode_modality(self, name: str, maps: Tensor) -> Tensor:
        prefix = f"encoder_{name}_"
        layers = {k.removeprefix(prefix): v for k, v in self.layers.items() if k.startswith(prefix)}
        is_signal = "gru" in layers
        if not is_signal:
            maps = 2 * (self.scale[0] + self.scale[1] * maps) - 1
        for layer in (layer for key, layer in layers.items() if key.startswith("conv")):
            maps = functional.max_pool2d(layer(maps).relu(), (1, 2) if is_signal else 2)
        if is_signal:
            return layers["gru"](maps[:, :, 0].mT)[0]
        return layers["output"](layers["entry"](maps.permute(0, 2, 3, 1).flatten(1)).relu())[
            :, None
        ]


def main() -> None:
    task = torch.load(sys.argv[1], weights_only=False)
    torch.set_num_threads(1)
    torch.manual_seed(0)
    network = Network(task)
    check_inputs, check_logits = task["check"]
    torch.testing.assert_close(network(check_inputs), check_logits, atol=1e-4, rtol=1e-4)
    settings = breaching.get_attack_config("invertinggradients", task["overrides"])
    attacker = breaching.attacks.prepare_attack(network, nn.CrossEntropyLoss(), settings)
    mean, deviation = (statistic.flatten() for statistic in task["scale"])
    metadata = SimpleNamespace(
        shape=check_inputs.shape[1:], mean=mean, std=deviation, modality="vision"
    )
    payload = {"parameters": list(network.parameters()), "buffers": [], "metadata": metadata}

    started, reconstructions = process_time(), []
    for gradients, label in zip(task["gradients"], task["labels"], strict=True):
        given = {"num_data_points": 1, "labels": label[None], "local_hyperparams": None}
        shared = {"gradients": gradients, "buffers": None, "metadata": given}
        reconstructions.append(attacker.reconstruct([payload], [shared], {})[0]["data"])
    torch.save((torch.cat(reconstructions), process_time() - started), sys.argv[2])


if __name__ == "__main__":
    main()
