import numpy as np

from fedmm_audit.attacks.knowledge import AttackerKnowledge
from fedmm_audit.config.parts import resolve_attacks
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.data.prepare import prepare
from fedmm_audit.federation.schedule import Cohort
from fedmm_audit.runner.assemble import assemble
from fedmm_audit.runner.attack_job import sample_auxiliary_records
from fedmm_audit.scoring.intervals import over_victims
from fedmm_audit.scoring.scorer import Scorer


def test_only_a_victims_own_update_beats_the_baseline(cache):
    setup = load_scenario("dlg_vs_pruning").variants[0].setup
    data = prepare(setup.data, cache)
    aux = sample_auxiliary_records(data)
    victims = [client for client, rows in enumerate(data.clients) if len(rows) == 1][:48]
    with assemble(setup, data, seed=0) as (federation, _):
        observation = federation.run_round(
            federation.initial_state(), Cohort(tuple(victims))
        ).observation
    attack = resolve_attacks({"name": "adaptive", "steps": 100})[0]
    knowledge = AttackerKnowledge(federation.model, setup.train, (), aux)
    reconstructions = attack.run_attack(observation, knowledge, np.random.default_rng(0))
    scorer = Scorer(data, aux)

    def gain(guesses):
        gains = [
            score["value"] - score["baseline"]
            for victim, guess in zip(victims, guesses, strict=True)
            for score in scorer.score(victim, (victim,), {k: v.values for k, v in guess.items()})[0]
            if score["metric"] == "psnr"
        ]
        return over_victims(np.array(gains), np.zeros(48), 48)

    assert gain(reconstructions[1:] + reconstructions[:1]).high < 2 < gain(reconstructions).low
