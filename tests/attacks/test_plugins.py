"""A new attack of any goal, or a new defense, is one class and one preset."""

import subprocess
import sys
from dataclasses import fields, replace
from pathlib import Path

import numpy as np
import pytest
import torch
from sklearn.metrics import roc_auc_score

import toy
from fedmm_audit import (
    AttributeAttack,
    InputError,
    MembershipAttack,
    RunError,
    ThreatRequirements,
    audit,
)
from fedmm_audit.cache import Cache
from fedmm_audit.config.attacks import BuiltInAttack
from fedmm_audit.config.presets import find_presets
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.runner.plan import Planner
from fedmm_audit.runner.variant_jobs import VariantJobs
from fedmm_audit.runner.variant_results import VariantResults
from output_versions import run_job

PLUGIN_SOURCE = """
from fedmm_audit import Defense, MembershipAttack

class Halving(Defense):
    factor: float = 1.0

    def client_update(self, update, context):
        return self.factor * update

    def upload_bytes(self, update, context):
        return round(100 * self.factor)

class ScaledLoss(MembershipAttack):
    description = "scales the released confidences"
    scale: float = 1.0

    def run_attack(self, observation, knowledge, rng):
        return self.scale * observation.confidences[knowledge.candidate_rows]
"""
RECEIVED_INPUTS = []


class GradientRegression(MembershipAttack):
    requirements = ThreatRequirements(reads_uploads=True)

    def run_attack(self, observation, knowledge, rng):
        scores = np.zeros(len(knowledge.records))
        for item in observation.rounds:
            for upload in item.uploads:
                rows = knowledge.client_rows[upload.clients[0]]
                gradients = knowledge.model.compute_record_gradients(
                    item.weights, knowledge.records, rows
                )
                scores[rows] += np.linalg.lstsq(gradients.T.cpu().numpy(), -upload.update.numpy())[
                    0
                ]
        return scores[knowledge.candidate_rows]


class InputRecorder(MembershipAttack):
    requirements = ThreatRequirements(shadow_models=True)
    shadows: int = 2

    def run_attack(self, observation, knowledge, rng):
        RECEIVED_INPUTS.append((observation, knowledge))
        return torch.zeros(len(knowledge.candidate_rows))


class WrongShape(MembershipAttack):
    def run_attack(self, observation, knowledge, rng):
        return observation.confidences


class NearestShadow(AttributeAttack):
    def run_attack(self, observation, knowledge, rng):
        shadows = {u.clients[0]: u.update for u in observation.shadow_uploads}
        victims = {u.clients[0]: u.update for u in observation.uploads}
        nearest = [
            min(shadows, key=lambda shadow: torch.dist(shadows[shadow], victims[victim]))
            for victim in observation.victims
        ]
        scores = {name: values[nearest] for name, values in knowledge.attributes.items()}
        return scores | {"label_distribution": knowledge.label_shares[nearest]}


@pytest.fixture
def data(tmp_path):
    return toy.dataset(tmp_path / "data", (6,) * 12, toy.schema_of(["vector"]), missing=0)


@pytest.fixture
def collect_samples(tmp_path):
    def collect(attack_class, data, **settings):
        train = {"rounds": 1, "evaluations": 1, "clients_per_round": 1.0, "optimizer": "fedavg"}
        defaults = {"model": toy.SMALL, "train": train, "variants": {}, "seeds": [0]}
        defaults["attacks"] = [f"{__name__}:{attack_class.__name__}"]
        scenario, cache = load_scenario("smoke", defaults | settings), Cache.from_root(tmp_path)
        jobs = VariantJobs(scenario.plan, scenario.variants[-1], data, Planner(cache, "cpu"))
        for *_, job in jobs.attack_jobs:
            run_job(job, cache)
        return VariantResults(jobs).collect_rows("samples")

    return collect


def compute_auc(samples):
    return roc_auc_score([row["member"] for row in samples], [row["value"] for row in samples])


def test_an_attack_and_a_defense_are_one_class_and_one_preset_each(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    files = {
        "plugins_under_test.py": PLUGIN_SOURCE,
        "attacks/doubled.yaml": "{name: 'plugins_under_test:ScaledLoss', scale: 2}",
        "defenses/halving.yaml": "{name: 'plugins_under_test:Halving', factor: 0.5}",
    }
    for name, text in files.items():
        Path(name).parent.mkdir(exist_ok=True)
        Path(name).write_text(text)
    settings = {"attacks": ["loss", "doubled"], "variants": {"halved": {"defense": "halving"}}}
    settings |= {"train.rounds": 1, "train.evaluations": 1, "seeds": [0], "workers": 1}
    result = audit("smoke", settings | {"membership": "client"})

    table = result.table.query("variant == 'halved'").set_index("metric")
    assert table.value["upload_bytes"] == 50
    halved = table.loc["auc"].set_index("attack")
    assert halved.value["doubled"] == halved.value["loss"]
    assert halved.observer["doubled"] == "model"
    assert "defense_ignored" in halved.limitations["doubled"]
    page = (result.folder / "report.html").read_text()
    assert "The attack doubled scales the released confidences." in page
    assert "gradient inversion). They are paired" not in page


def test_a_plugin_infers_membership_from_uploads(collect_samples, data):
    samples = collect_samples(GradientRegression, data)
    assert compute_auc(samples) > 0.95
    assert {(row["observer"], row["limitations"]) for row in samples} == {("server", "")}


def test_a_plugin_that_ignores_a_sum_is_limited(collect_samples, data):
    samples = collect_samples(GradientRegression, data, observer="aggregate")
    assert {row["limitations"] for row in samples} == {"defense_ignored"}


def test_the_knowledge_of_a_membership_attack_is_independent_of_the_mask(collect_samples, data):
    RECEIVED_INPUTS.clear()
    samples = collect_samples(InputRecorder, data, seeds=[0, 1])
    masks = [[row["member"] for row in samples if row["seed"] == seed] for seed in (0, 1)]
    assert masks[0] != masks[1]
    (observation, first), (_, second) = RECEIVED_INPUTS
    assert observation.weights.shape == (first.model.layout.size,)
    assert list(observation.rounds) == []
    assert first.shadow_masks[:, first.candidate_rows].sum(0).tolist() == [1] * len(masks[0])
    for name in {field.name for field in fields(first)} - {"build_model", "records"}:
        np.testing.assert_equal(getattr(first, name), getattr(second, name))
    assert len(first.records) == len(second.records) == len(data.open())


def test_scores_of_the_wrong_shape_are_an_error(collect_samples, data):
    with pytest.raises(RunError, match=r"WrongShape: the scores must have shape \(60,\)"):
        collect_samples(WrongShape, data)


def test_a_plugin_infers_attributes(collect_samples, tmp_path):
    data = toy.dataset(tmp_path / "data", (1,) * 80, toy.schema_of(["vector"]), missing=0)
    records = data.open().take(np.arange(len(data.open())))
    is_shifted = np.arange(len(records)) % 2 == 0
    records.values["vector"][:, 0] += 20 * is_shifted
    records.save(data.directory)
    data = replace(data, clients=data.clients[:40], aux_clients=data.clients[40:])
    data = replace(data, attributes={"shifted": is_shifted.astype(str)})
    samples = collect_samples(NearestShadow, data)
    assert compute_auc([row for row in samples if row["modality"] == "attr_shifted"]) > 0.9


def test_the_requirements_of_a_plugin_are_checked_before_training():
    with pytest.raises(InputError, match="reads uploads"):
        load_scenario("smoke", {"attacks": [f"{__name__}:GradientRegression"], "observer": "model"})


def test_an_attack_on_uploads_cannot_declare_that_it_reads_none():
    with pytest.raises(TypeError, match="needs reads_uploads=True"):

        class Undeclared(AttributeAttack):
            requirements = ThreatRequirements()


def test_a_built_in_class_is_registered_by_its_definition():
    class Registered(BuiltInAttack, MembershipAttack):
        name: str = "registered"

    try:
        assert load_scenario("smoke", {"attacks": ["registered"]}).plan.attacks == (
            Registered(label="registered"),
        )
    finally:
        del BuiltInAttack.get_classes()["registered"]


def test_validating_built_in_components_imports_no_torch():
    script = (
        "import sys; from fedmm_audit.config.parts import resolve_attacks, resolve_defenses\n"
        f"resolve_attacks({list(find_presets('attacks'))})\n"
        f"resolve_defenses({list(find_presets('defenses'))})\n"
        "assert 'torch' not in sys.modules"
    )
    subprocess.run([sys.executable, "-c", script], check=True)
