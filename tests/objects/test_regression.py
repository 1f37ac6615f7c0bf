import numpy as np
import pandas as pd
import pytest
import torch
from sklearn.metrics import r2_score, root_mean_squared_error
from torch import nn
from torch.utils.data import TensorDataset, random_split

from fedmm_audit import InputError, audit
from fedmm_audit.config.compatibility import check_regression
from fedmm_audit.config.data import DataSettings
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data.prepare import prepare
from fedmm_audit.tasks.utility import compute_regression_utility


def test_utility_matches_scikit_learn():
    rng = np.random.default_rng(0)
    predictions, targets = 1000 + rng.normal(size=(2, 40)).astype(np.float32)
    weights = rng.integers(0, 3, (4, 40))
    scores = compute_regression_utility(predictions, targets, weights)
    for metric, reference in {"rmse": root_mean_squared_error, "r2": r2_score}.items():
        expected = [reference(targets, predictions, sample_weight=row) for row in weights]
        assert scores[metric] == pytest.approx(expected, rel=1e-4)


def test_a_regression_learns_and_its_records_are_reconstructed(tmp_path):
    features = torch.randn(300, 6)
    dataset = TensorDataset(features, 3 + features[:, 0] - 2 * features[:, 1])
    *clients, test, public = random_split(dataset, [1] * 12 + [47] * 4 + [40, 60])
    scenario = {
        "train": {"rounds": 12, "evaluations": 2, "optimizer": "fedavg", "clients_per_round": 1.0},
        "attacks": [{"name": "adaptive", "steps": 20}, {"name": "dlg", "steps": 30}, "loss"],
        "victims": {"rounds": [1], "bands": {1: 3, "2-4": 0, "5-16": 0, "17+": 0}},
        "seeds": [0],
    }
    result = audit(
        scenario,
        {"out": tmp_path / "run", "workers": 1},
        model=nn.Sequential(nn.Linear(6, 16), nn.Tanh(), nn.Linear(16, 1), nn.Flatten(0)),
        client_datasets=clients,
        test_dataset=test,
        aux_dataset=public,
    )
    table = result.table
    utility = table[table.attack.isna()].set_index("metric")
    assert utility.value["rmse"] < utility.baseline["rmse"] / 2
    assert utility.ci_low["r2"] < utility.value["r2"] > 0.75
    cells = table.query("metric == 'cell_accuracy' and victims == '1'").set_index("attack").value
    assert cells["adaptive"] == 1
    assert cells["dlg"] > 0.6
    assert table.query("attack == 'loss' and metric == 'auc'").value.between(0, 1).tolist() == [
        True
    ]
    assert "label_overlap" not in set(table.metric)
    assert any("targets is not scored" in finding for finding in result.findings)


def read_targets(cache, labels, **settings):
    table = pd.DataFrame({"label": labels, "age": np.arange(len(labels)) % 7})
    settings |= {"task": "regression", "tabular": "auto", "partition": {"clients": 2}}
    return prepare(DataSettings(**settings), cache, table=table).open().labels.tolist()


def test_a_manifests_labels_are_read_as_numbers(cache):
    assert read_targets(cache, ["1", "1.0", "", "-2.5e1"] * 20) == [1, 1, -25] * 20
    assert read_targets(cache, np.arange(80) / 4) == (np.arange(80) / 4).tolist()
    assert read_targets(cache, ["1,5", "2"] * 20, decimal_mark="comma") == [1.5, 2] * 20


@pytest.mark.parametrize("label", ["high", "1,234", "1e99"])
def test_a_label_that_is_no_number_is_located_but_not_quoted(cache, label):
    with pytest.raises(InputError, match=r"(?s)one number as each label.*row 40") as raised:
        read_targets(cache, ["1"] * 40 + [label])
    assert label not in str(raised.value)


@pytest.mark.parametrize(
    "overrides",
    [
        {"train.optimizer": "fedgen"},
        {"train.optimizer": "fedrs"},
        {"noise.label_error": 0.1},
        {"poisoning": "label_flip"},
        {"poisoning": "backdoor"},
        {"attacks": "attribute"},
    ],
)
def test_settings_that_need_classes_are_refused(overrides):
    scenario = load_scenario({}, overrides)
    with pytest.raises(InputError, match="needs classes"):
        check_regression(scenario.variants[0].setup, scenario.plan.attacks)
