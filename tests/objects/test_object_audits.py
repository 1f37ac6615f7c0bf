"""Whole audits of a module and datasets that are passed as objects."""

from copy import deepcopy

import pandas as pd
import pytest
import torch
from torch import nn
from torch.utils.data import TensorDataset

from fedmm_audit import InputError, audit, audit_update

MEAN = torch.tensor([0.485, 0.456, 0.406]).view(3, 1, 1)
STD = torch.tensor([0.229, 0.224, 0.225]).view(3, 1, 1)
SCENARIO = {
    "train": {"rounds": 2, "evaluations": 1},
    "attacks": [{"name": "adaptive", "steps": 20, "prior_steps": 2}, {"name": "dlg", "steps": 2}],
    "victims": {"rounds": [1], "bands": {1: 1, "2-4": 0, "5-16": 0, "17+": 0}},
    "seeds": [0],
    "workers": 1,
}


def make_images(count):
    pixels = torch.randint(256, (count, 3, 8, 12)) / 255
    return TensorDataset((pixels - MEAN) / STD, torch.arange(count) % 3)


def make_network():
    return nn.Sequential(nn.Flatten(), nn.Linear(288, 16), nn.ReLU(), nn.Linear(16, 3))


def make_datasets(*client_sizes):
    return {
        "client_datasets": [make_images(size) for size in client_sizes],
        "test_dataset": make_images(9),
        "aux_dataset": make_images(30),
    }


def get_score(result, metric):
    return result.table.query("attack == 'adaptive' and metric == @metric").value.max()


def test_normalized_non_square_images_are_reconstructed_and_the_module_is_unchanged(tmp_path):
    network, datasets = make_network(), make_datasets(1, 6, 6)
    state = deepcopy(network.state_dict())
    result = audit(SCENARIO, {"out": tmp_path / "run"}, model=network, **datasets)
    assert get_score(result, "psnr") > 50
    assert get_score(result, "ssim") > 0.99
    torch.testing.assert_close(network.state_dict(), state, rtol=0, atol=0)
    assert pd.read_json(result.folder / "run.json", typ="series")["data"].popitem()[1][
        "records"
    ] == {"train": 13, "dev": 0, "test": 9, "aux": 20}
    with pytest.raises(InputError, match="run on Python datasets"):
        audit(result.folder / "config.yaml")
    with pytest.raises(InputError, match="run on a Python module"):
        audit(result.folder / "config.yaml", **datasets)


def test_a_real_update_is_audited_from_a_state_dict_and_a_list_of_arrays(tmp_path):
    network, private = make_network(), make_images(1)
    before = deepcopy(network.state_dict())
    loss_function = nn.CrossEntropyLoss(label_smoothing=0.2)
    loss_function(network(private.tensors[0]), private.tensors[1]).backward()
    torch.optim.SGD(network.parameters(), lr=0.1).step()
    after = [tensor.numpy() for tensor in network.state_dict().values()]
    overrides = {"train.lr": 0.1, "attacks": SCENARIO["attacks"][:1], "workers": 1}
    result = audit_update(
        *(network, before, after, overrides | {"out": tmp_path / "run"}),
        private_dataset=private,
        aux_dataset=make_images(30),
        loss_function=loss_function,
    )
    assert get_score(result, "psnr") > 50


def test_a_last_batch_of_one_record_is_refused_during_checking(tmp_path):
    network = make_network().insert(2, nn.BatchNorm1d(16))
    overrides = {"attacks": [], "train.batch_size": 4, "out": tmp_path / "run"}
    expected = r"batch of size 1: '2' \(BatchNorm1d\).*train.batch_size=4.* 9 records.*GroupNorm"
    with pytest.raises(InputError, match=expected):
        audit(SCENARIO, overrides, model=network, **make_datasets(8, 9))


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"test_dataset": None}, "needs test_dataset"),
        ({"aux_dataset": None}, "need aux_dataset"),
        ({"client_datasets": None}, "need client_datasets"),
        ({"client_datasets": make_images(2)}, "must be a list"),
        ({"model": nn.Linear}, "must be an nn.Module instance"),
        ({"loss_function": nn.CrossEntropyLoss}, "must be an instance"),
    ],
)
def test_missing_and_mistaken_arguments_are_named(changes, message):
    with pytest.raises(InputError, match=message):
        audit(SCENARIO, **{"model": make_network()} | make_datasets(2) | changes)
