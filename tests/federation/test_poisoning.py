from pathlib import Path

import numpy as np
import pytest
import torch
from scipy.stats import trim_mean

import toy
from fedmm_audit import InputError, audit
from fedmm_audit.adversaries.poisoned_data import poison_dataset
from fedmm_audit.adversaries.poisoned_updates import Poisoners
from fedmm_audit.config.robustness import PoisoningSettings
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.config.training import AggregatorSettings
from fedmm_audit.federation.aggregators import build_aggregator
from fedmm_audit.tasks.utility import compute_worst_tenth


def reference_krum(rows):
    scores = [sum(sorted(((row - rows) ** 2).sum(1))[1 : len(rows) - 3]) for row in rows]
    return rows[np.argsort(scores)[:-2]].mean(0)


def reference_norm_bound(rows):
    return np.mean([row * min(1, 6 / np.linalg.norm(row)) for row in rows], axis=0)


@pytest.mark.parametrize("clients", [9, 10])
@pytest.mark.parametrize(
    ("name", "naive"),
    [
        ("median", lambda rows: np.median(rows, 0)),
        ("trimmed_mean", lambda rows: trim_mean(rows, 2.1 / len(rows))),
        ("krum", reference_krum),
        ("norm_bound", reference_norm_bound),
    ],
)
def test_aggregators_equal_their_definitions(name, naive, clients):
    rng = np.random.default_rng(0)
    rows = (rng.normal(size=(clients, 30)) * rng.uniform(0.5, 3, (clients, 1))).astype(np.float32)
    aggregator = build_aggregator(AggregatorSettings(name=name, suspects=0.2, bound=6))
    weights = torch.arange(1.0, clients + 1)
    total = aggregator.combine({"update": torch.from_numpy(rows)}, weights, 0).total["update"]
    np.testing.assert_allclose(total / weights.sum(), naive(rows), atol=1e-5)
    for few in (rows[:1], 0 * rows[:2]):
        alone = aggregator.combine({"update": torch.from_numpy(few)}, torch.ones(len(few)), 0)
        assert alone.total["update"].isfinite().all()


@pytest.mark.parametrize(
    ("defense", "cause"),
    [("secagg", "needs each update"), ({"name": "dp_fedavg", "noise": "server"}, "voids epsilon")],
)
def test_a_robust_aggregator_is_refused_where_it_cannot_work(defense, cause):
    with pytest.raises(InputError, match=cause):
        load_scenario(
            "smoke", {"train.aggregator": "krum", "variants": {"a": {"defense": defense}}}
        )


@pytest.mark.parametrize(
    ("name", "expected"),
    [("scale", [2, 5, 6]), ("sign_flip", [-2, 5, -6]), ("hidden", [2 - 8**0.5, 5, 2 - 8**0.5])],
)
def test_only_malicious_updates_change(name, expected):
    updates = torch.tensor([[1.0], [5.0], [3.0]])
    Poisoners(PoisoningSettings(name=name, strength=2), frozenset({7, 9}))(updates, (7, 8, 9))
    assert updates.flatten().tolist() == pytest.approx(expected)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize("modality", toy.MODALITIES)
def test_a_trigger_sits_in_one_modality_of_malicious_clients(tmp_path, modality, multi_label):
    data = toy.dataset(tmp_path, (8,) * 10, toy.schema_of(multi_label=multi_label))
    poisoned = poison_dataset(
        data, PoisoningSettings(name="backdoor", modality=modality, target="c"), 0
    )
    after, before = poisoned.open(), data.open()
    changed = {k: (v != before.values[k]).reshape(120, -1).any(1) for k, v in after.values.items()}
    rows = np.flatnonzero(changed.pop(modality))
    assert set(rows // 8) == poisoned.malicious
    assert len(poisoned.malicious) == 2
    assert not np.any(list(changed.values()))
    assert (data.schema.targets(after.labels[rows]) == [0, 0, 1]).all()
    assert after.lengths[modality][rows].all()


def test_the_worst_tenth_follows_each_clients_classes():
    targets = np.eye(2)[np.arange(100) % 2]
    always_first, counts = np.tile([1.0, 0.0], (100, 1)), np.array([[9, 1]] * 18 + [[1, 3], [1, 1]])
    assert compute_worst_tenth(always_first > 0, targets > 0, counts, np.arange(100))[0] == 0.375


def test_a_run_reports_and_gates_every_figure(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("policy.yaml").write_text(
        "rules: [{metric: backdoor_success, max: 0.2}, {metric: label_error_rate, max: 0.5},"
        " {metric: worst_tenth_accuracy, max: 1},"
        " {metric: score_without_modality, modality: text, max: 1}]"
    )
    trouble = {
        "noise": {"label_error": {"sweep": [0.2, 0.3]}},
        "poisoning": {"name": "backdoor", "fraction": 1, "target": "food"},
    }
    settings = {"data": "clipart_singles", "train.rounds": 6, "variants": {"bad": trouble}}
    result = audit("poisoning", settings | {"gate": "policy.yaml", "workers": 1})
    assert (result.exit_status, result.gate_summary.count("PASS")) == (1, 3)
    assert "the trigger turns" in "".join(result.findings)
    assert (result.folder / "figures" / "degradation-1.png").exists()
    drawn = result.table.query("metric == 'label_error_rate'")
    np.testing.assert_allclose(drawn.value, drawn["noise.label_error"], atol=0.03)
