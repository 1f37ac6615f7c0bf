"""Attacks learn of victims through the observation and nothing else."""

import json

import numpy as np
import pytest
import torch

import toy
from fedmm_audit import Attack, Defense
from fedmm_audit.attacks.reconstruction_pipeline import run_reconstruction
from fedmm_audit.config.parts import resolve_attacks, resolve_defenses
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.config.training import ModelSettings
from fedmm_audit.protocols import Observation
from fedmm_audit.runner import attack_job
from fedmm_audit.runner.assemble import assemble
from fedmm_audit.runner.plan import RESULT, state_file
from fedmm_audit.runner.uploads import observe
from fedmm_audit.runner.victims import Victim
from toy_attacks import ignore_progress

SEARCH = {"steps": 6, "prior_steps": 3}
ADAPTIVE = {"name": "adaptive", "matching_steps": 2} | SEARCH
HONEST = [{"name": "dlg", "steps": 4}, ADAPTIVE, {"name": "inverting_gradients", "steps": 2}]
PRIVATE_SUM = [{"name": "dp_sgd", "noise_multiplier": 0.001}, "secagg"]


def setup_for(defense, **model):
    setup = load_scenario("smoke").variants[0].setup
    changes = {
        "defense": resolve_defenses(defense),
        "model": ModelSettings(**toy.SMALL | {"dropout": 0.2} | model),
        "train": setup.train.model_copy(update={"clients_per_round": 1.0, "batch_size": 4}),
    }
    return setup.model_copy(update=changes)


def with_other_private_records(data, directory):
    swapped = toy.dataset(directory, seed=1)
    real, other = data.open(), swapped.open().take(np.arange(len(data.open())))
    for name in real.values:
        other.values[name][data.aux] = real.values[name][data.aux]
        other.lengths[name][data.aux] = real.lengths[name][data.aux]
    other.labels[data.aux] = real.labels[data.aux]
    other.save(swapped.directory)
    return swapped


def attacked(attack, setup, data, seed, priors):
    """What the server sees of two victims, and what it knows besides."""
    aux = attack_job.sample_auxiliary_records(data)
    forged = attack.forge_model(data.schema, setup.model, aux)
    with assemble(setup, data, seed, forged) as (federation, schedule):
        state = attack.forge_state(federation.initial_state(), federation.model)
        views = observe(
            federation, schedule, state, [0, 2], False, attack.requirements.silences_cohort
        )
        # Taken after the round and with the victims' model, where it could hold the most.
        knowledge = attack_job.build_knowledge(federation, federation.model, aux, priors)
    return Observation(1, state.weights, tuple(views[c][0] for c in (0, 2))), knowledge


@pytest.mark.parametrize(
    ("settings", "defense"),
    [
        *((attack, defense) for attack in HONEST for defense in ([], ["pruning"], PRIVATE_SUM)),
        ("imprint", []),
        ("imprint", PRIVATE_SUM),
        ({"name": "inconsistent_models"} | SEARCH, ["secagg"]),
        ({"name": "inconsistent_models"} | SEARCH, PRIVATE_SUM),
        (ADAPTIVE, [{"name": "disguises:Disguise", "kind": "permutation"}]),
        (ADAPTIVE, [{"name": "disguises:Disguise", "kind": "clipped_noise"}]),
    ],
    ids=str,
)
def test_attacks_hold_no_truth(tmp_path, settings, defense):
    """With the observation fixed, other private records change no output."""
    data, setup = toy.dataset(tmp_path / "real"), setup_for(defense)
    swapped = with_other_private_records(data, tmp_path / "swapped")
    (settings,) = resolve_attacks(settings)
    attack_job.fit_priors(tmp_path, ignore_progress, settings, data)
    observation, knowledge = attacked(settings, setup, data, 0, tmp_path)
    # Another seed too, which would change any dropout mask or noise that an attack drew again.
    swapped_observation, swapped_knowledge = attacked(settings, setup, swapped, 5, tmp_path)
    expected, actual, changed = (
        run_reconstruction(settings, *pair, 0, ignore_progress)[0]
        for pair in (
            (observation, knowledge),
            (observation, swapped_knowledge),
            (swapped_observation, swapped_knowledge),
        )
    )
    for first, second in zip(expected, actual, strict=True):
        for name in first:
            np.testing.assert_equal(vars(first[name]), vars(second[name]))
    assert changed[0]["pixels"].loss != actual[0]["pixels"].loss or not np.array_equal(
        changed[0]["pixels"].values, actual[0]["pixels"].values
    )


class HoardingDefense(Defense):
    kept: list = []

    def client_batch(self, inputs, targets, context):
        self.kept.append(inputs["vector"])
        return inputs, targets

    def explain(self, evidence, upload, context):
        return evidence


class HoardingModel(torch.nn.Linear):
    def __init__(self, schema):
        super().__init__(7, 3)
        self.kept = []

    def forward(self, inputs):
        self.kept.append(inputs["vector"].detach())
        return super().forward(inputs["vector"])


class Rummaging(Attack):
    def reconstruct(self, observation, known, rng):
        kept = torch.cat([*known.model.module.kept, *known.defenses[0].kept])
        return [{"vector": kept} for _ in observation.uploads]


def test_plug_ins_that_keep_their_inputs_show_an_attack_nothing(tmp_path):
    data = toy.dataset(tmp_path, (1, 1), toy.schema_of(["vector"]), missing=0)
    defense = [{"name": f"{__name__}:HoardingDefense"}]
    setup = setup_for(defense, architecture=f"{__name__}:HoardingModel")
    (settings,) = resolve_attacks({"name": f"{__name__}:Rummaging"})
    attack_job.fit_priors(tmp_path, ignore_progress, settings, data)
    with assemble(setup, data, 0) as (federation, _):
        federation.initial_state().save(tmp_path / state_file(1))
    victims = [Victim(0, "1")]
    attack_job.run_attack(
        tmp_path, ignore_progress, setup, data, 0, settings, 1, victims, tmp_path, tmp_path
    )
    samples = json.loads((tmp_path / RESULT).read_text())["samples"]
    assert setup.defense[0].kept
    assert next(row["value"] for row in samples if row["metric"] == "snr") < 30
