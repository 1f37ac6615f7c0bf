from dataclasses import replace

import numpy as np
import pytest
import torch

import toy
from fedmm_audit.adversaries.imprint import build_imprint_target
from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.config.parts import resolve_attacks, resolve_defenses
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.defenses.stack import build_defense_pipeline
from fedmm_audit.errors import InputError
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.runner.attack_job import sample_auxiliary_records
from fedmm_audit.runner.uploads import observe
from fedmm_audit.scoring.scorer import Scorer

BOUND = {"name": "secagg", "bind_model": True}


def test_silencing_turns_a_secure_sum_into_the_victims_update(tmp_path):
    data = toy.dataset(tmp_path)
    summed, schedule = toy.federation(data, ["secagg"], {"dropout": 0.2})
    state = toy.train(summed, schedule)[-1].state
    direct = toy.federation(data, model={"dropout": 0.2})[0].run_round(state, Cohort((1,)))
    upload, probe, _ = observe(summed, schedule, state, [1], replay=False, silencing=True)[1]
    error = summed.model.layout.split(upload.update - direct.observation.uploads[0].update)
    del error["head.output.bias"]
    assert max(part.abs().max() for part in error.values()) < 1e-7
    assert (upload.clients, upload.sizes, probe) == ((1,), (2,), True)


def test_binding_aborts_forged_rounds_and_changes_no_honest_one(tmp_path):
    data = toy.dataset(tmp_path, (1, 2) * 6)
    bound, schedule = toy.federation(data, [BOUND], client_dropout=0.15)
    plain = toy.federation(data, ["secagg"], client_dropout=0.15)
    outcomes = toy.train(bound, schedule)
    assert any(
        schedule.cohort(n).absent and o.observation.uploads for n, o in enumerate(outcomes, 1)
    )
    assert torch.equal(outcomes[-1].state.weights, toy.train(*plain)[-1].state.weights)
    assert not observe(bound, schedule, bound.initial_state(), [1], replay=False, silencing=True)


@pytest.mark.parametrize("multi_label", [False, True])
@pytest.mark.parametrize(
    "defense", [[], [BOUND], [{"name": "dp_sgd", "noise_multiplier": 0, "client_size": 4}]], ids=str
)
def test_an_imprint_returns_every_modality_of_a_multi_step_client(tmp_path, defense, multi_label):
    data = toy.dataset(tmp_path, (9, 3, 5), toy.schema_of(multi_label=multi_label), missing=0)
    federation, schedule = toy.federation(data, defense, lr=0.005)
    aux = sample_auxiliary_records(data)
    model = build_imprint_target(federation.model, aux, 4096)
    pipeline = build_defense_pipeline(resolve_defenses(defense), model, data, schedule, None)
    federation = replace(federation, model=model, pipeline=pipeline)
    observation = federation.run_round(federation.initial_state(), Cohort((0, 1))).observation
    knowledge = AttackerKnowledge(
        model, federation.settings, pipeline.defenses, aux, pipeline.fixed_steps
    )
    attack = resolve_attacks("imprint")[0]
    reconstruction = attack.run_attack(observation, knowledge, np.random.default_rng(0))[0]
    guesses, texts = (
        {k: getattr(v, field) for k, v in reconstruction.items()} for field in ("values", "texts")
    )
    scores, _ = Scorer(data, aux).score(0, observation.uploads[0].clients, guesses, texts)
    values = {(score["modality"], score["metric"]): score["value"] for score in scores}
    assert min(v for (_, metric), v in values.items() if metric in ("psnr", "snr")) > 40
    assert values["tokens", "rouge_l"] == values["label", "label_overlap"] == 1
    assert values["vector", "retrieval"] == 1


@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"attacks": ["imprint"]}, "observer=malicious_server"),
        ({"attacks": ["fedmia"], "observer": "model"}, "reads uploads"),
        ({"variants": {"a": {"defense": BOUND | {"backend": "crypten"}}}}, "masking backend"),
    ],
)
def test_what_the_threat_model_rules_out_is_refused(settings, cause):
    with pytest.raises(InputError, match=cause):
        load_scenario("smoke", settings)
