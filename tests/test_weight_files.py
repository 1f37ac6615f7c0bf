from pathlib import Path

import numpy as np
import pytest
import torch
from opacus import GradSampleModule
from safetensors.torch import save_file, save_model
from torch import nn

from fedmm_audit import InputError
from fedmm_audit.weight_files import match_weights, read_weights


class Net(nn.Module):
    """With frozen and tied parameters, an integer buffer and an infinite one."""

    def __init__(self):
        super().__init__()
        self.frozen = nn.Linear(4, 4).requires_grad_(False)
        self.embedding = nn.Embedding(5, 4)
        self.norm = nn.BatchNorm1d(4)
        self.head = nn.Linear(4, 5)
        self.head.weight = self.embedding.weight
        self.register_buffer("mask", torch.full((3, 3), -torch.inf).triu(1))


def get_trainable(module):
    return {name: value for name, value in module.named_parameters() if value.requires_grad}


def match_to_new_model(saved):
    model = Net()
    return match_weights(saved, model.state_dict(keep_vars=True), get_trainable(model))


def read_for_new_model(path):
    model = Net()
    return read_weights(path, model.state_dict(keep_vars=True), get_trainable(model))


def rename_keys(module, rename):
    return {rename(name): value for name, value in module.state_dict().items()}


def to_arrays(tensors):
    return [tensor.detach().numpy() for tensor in tensors]


def compile_head(module):
    return rename_keys(module, lambda name: name.replace("head.", "head._orig_mod."))


def build_checkpoint(module):
    optimizer = torch.optim.Adam(module.parameters())
    module.head.bias.grad = torch.zeros(5)
    optimizer.step()
    return {
        "epoch": 3,
        "loss": torch.tensor(0.5),
        "state": {"model": nn.DataParallel(module).state_dict()},
        "optimizer": optimizer.state_dict(),
    }


WHOLE_STATES = {
    "data parallel": lambda m: nn.DataParallel(m).state_dict(),
    "compiled submodule": compile_head,
    "lightning": lambda m: {"state_dict": rename_keys(m, "net._orig_mod.{}".format)},
    "checkpoint": build_checkpoint,
    "list": lambda m: to_arrays(m.state_dict().values()),
    "numbered keys in string order": lambda m: dict(
        sorted((str(index), value) for index, value in enumerate(m.state_dict().values()))
    ),
}
PARTIAL_STATES = {
    "trainable by name": get_trainable,
    "trainable by position": lambda m: to_arrays(get_trainable(m).values()),
    "parameters": lambda m: to_arrays(m.parameters()),
    "floats": lambda m: [value for value in m.state_dict().values() if value.is_floating_point()],
}


@pytest.mark.parametrize("kind", WHOLE_STATES | PARTIAL_STATES)
def test_saved_forms_give_the_same_tensors(kind):
    client = Net()
    weights = match_to_new_model((WHOLE_STATES | PARTIAL_STATES)[kind](client))
    state = client.state_dict()
    assert weights.keys() >= (state if kind in WHOLE_STATES else get_trainable(client)).keys()
    torch.testing.assert_close(weights, {name: state[name] for name in weights}, rtol=0, atol=0)


def test_the_prefix_of_opacus_is_removed():
    model = nn.Sequential(nn.Linear(2, 2))
    weights = match_weights(GradSampleModule(model).state_dict(), model.state_dict())
    torch.testing.assert_close(weights, dict(model.state_dict()), rtol=0, atol=0)


def test_an_adapter_saved_by_peft_matches_the_module_that_wraps_it():
    adapter = nn.ModuleDict({"default": nn.Linear(4, 2, bias=False)})
    layer = nn.ModuleDict({"base_layer": nn.Linear(4, 4).requires_grad_(False), "lora_A": adapter})
    model = nn.ModuleDict({"tuned": nn.ModuleDict({"query": layer})})
    saved = {"query.lora_A.weight": torch.ones(2, 4)}
    weights = match_weights(saved, model.state_dict(keep_vars=True), get_trainable(model))
    torch.testing.assert_close(weights, {"tuned.query.lora_A.default.weight": torch.ones(2, 4)})


def test_safetensors_omits_one_name_of_a_tied_tensor(tmp_path):
    client = Net()
    save_model(client, tmp_path / "weights.safetensors")
    weights = read_for_new_model(tmp_path / "weights.safetensors")
    torch.testing.assert_close(weights, dict(client.state_dict()), rtol=0, atol=0)


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
@pytest.mark.parametrize("suffix", [".safetensors", ".pt", ".npz"])
def test_half_precision_keeps_its_dtype(tmp_path, suffix, dtype):
    state = {name: value.detach().to(dtype) for name, value in get_trainable(Net()).items()}
    path = tmp_path / f"weights{suffix}"
    if suffix == ".npz":
        numpy_dtype = "V2" if dtype == torch.bfloat16 else "float16"
        np.savez(path, *(v.view(torch.int16).numpy().view(numpy_dtype) for v in state.values()))
    else:
        (torch.save if suffix == ".pt" else save_file)(state, path)
    weights = read_for_new_model(path)
    torch.testing.assert_close({name: weights[name] for name in state}, state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("change", "cause"),
    [
        (lambda w: w | {"head.bias": torch.zeros(3)}, r"head.bias has shape \(3,\), not \(5,\)"),
        (lambda w: w | {"head.bias": torch.full((5,), torch.inf)}, "head.bias is not finite"),
        (lambda w: w | {"mask": torch.full((3, 3), torch.nan)}, "mask is not finite"),
        (lambda w: w | {"head.bias": torch.zeros(5, dtype=torch.int8)}, "dequantized"),
        (lambda w: w | {"head.weight": torch.zeros(5, 4)}, "the model ties it to"),
        (lambda w: w | {"extra": torch.zeros(1)}, "extra is not in the model"),
        (lambda w: {f"module.{k}": w[k] for k in w if k != "head.bias"}, ": head.bias is missing"),
        (lambda w: list(w.values())[:3], "holds 3 arrays, but the state_dict has 11"),
        (lambda w: {"model": w, "ema": w}, r"several sets .* \['model'\], \['ema'\]"),
        (lambda w: {"epoch": 1}, "holds no state_dict"),
    ],
)
def test_weights_that_do_not_fit_are_rejected_by_name(change, cause):
    with pytest.raises(InputError, match=cause):
        match_to_new_model(change(Net().state_dict()))


class Payload:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return Path.touch, (self.path,)


def test_no_pickle_is_run(tmp_path):
    torch.save(Net().state_dict() | {"mask": Payload(tmp_path / "ran")}, tmp_path / "weights.pt")
    with pytest.raises(InputError, match="never unpickled"):
        read_for_new_model(tmp_path / "weights.pt")
    assert not (tmp_path / "ran").exists()
