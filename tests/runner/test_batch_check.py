import numpy as np
import pandas as pd
import pytest

from fedmm_audit import InputError
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data.prepare import prepare
from fedmm_audit.runner.train_job import check_setup

PLUGIN = """
from torch import nn

class Net(nn.Module):
    def __init__(self, schema):
        super().__init__()
        self.body = nn.Sequential(nn.Conv2d(1, 2, 1), nn.BatchNorm2d(2), nn.Flatten())

    def forward(self, inputs):
        return self.body(inputs["tabular"][:, :, None, None])
"""


@pytest.fixture
def check(tmp_path, monkeypatch, cache):
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "one_pixel_map.py").write_text(PLUGIN)
    table = pd.DataFrame({"label": np.arange(80) % 2, "age": np.arange(80) % 7})

    def check_sizes(client_sizes, **train):
        scenario = {"data": {"name": "DataFrame", "tabular": "auto"}, "train": train}
        loaded = load_scenario(scenario, {"model.architecture": "one_pixel_map:Net"})
        setup = loaded.variants[0].setup
        check_setup(
            tmp_path, print, setup, prepare(setup.data, cache, table=table), 0, client_sizes
        )
        return tmp_path / "result.json"

    return check_sizes


@pytest.mark.parametrize(
    ("client_sizes", "cause"),
    [([1, 8], "data.partition.min_records"), ([8, 17], "train.batch_size=16 .* 17 records")],
)
def test_batch_norm_on_one_value_is_refused(check, client_sizes, cause):
    with pytest.raises(InputError, match=rf"'body.1' \(BatchNorm2d\).*{cause}"):
        check(client_sizes)


@pytest.mark.parametrize(
    "train", [{"batch_size": 15}, {"optimizer": "fedsgd"}, {"local_steps": 1}], ids=str
)
def test_it_is_accepted_where_no_batch_has_one_record(check, train):
    assert check([2, 17], **train).is_file()
