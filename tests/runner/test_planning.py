from dataclasses import replace

import numpy as np

import toy
from fedmm_audit.config.scenario import TuneSettings, load_scenario
from fedmm_audit.config.training import TrainSettings
from fedmm_audit.config.victims import VictimSettings
from fedmm_audit.federation.schedule import Schedule
from fedmm_audit.runner import tuning
from fedmm_audit.runner.evaluator import Evaluator
from fedmm_audit.runner.victims import choose_victims, limit_victims


def test_victims_are_real_participants_first_and_differ_between_seeds():
    sizes = [1] * 60 + [3] * 2
    schedules = [Schedule(62, TrainSettings(clients_per_round=20), seed) for seed in range(3)]
    runs = [(schedule, sizes) for schedule in schedules]
    chosen = choose_victims(runs, 1, VictimSettings(bands={"1": 4, "2-4": 1, "5+": 1}))
    small = {
        seed: [v.client for v in limit_victims(seed_victims, {"1": 9})]
        for seed, seed_victims in chosen.items()
    }
    assert len({client for seed_victims in small.values() for client in seed_victims}) == 12
    assert all(set(small[s.seed]) <= set(s.cohort(1).clients) for s in schedules)
    assert [[v.band for v in seed_victims] for seed_victims in chosen.values()] == [
        ["1"] * 4 + ["2-4"]
    ] * 3
    assert choose_victims(runs[:2], 1, VictimSettings(bands={"1": 4, "2-4": 1}))[1] == chosen[1]


def test_subsets_let_larger_clients_stand_in_for_a_band():
    runs = [(Schedule(3, TrainSettings(), 0), [1, 3, 9])]
    (chosen,) = choose_victims(runs, 1, VictimSettings(bands={"2-4": 3}, subsets=True)).values()
    assert {(victim.client, victim.records) for victim in chosen} == {(1, None), (2, 2)}


def test_tuning_touches_only_auxiliary_records(tmp_path):
    data = toy.dataset(tmp_path)
    public = tuning._public_federation(data)
    used = np.concatenate([*public.clients, public.dev, public.test])
    assert sorted(used) == sorted(data.aux)


def test_a_trial_faces_the_real_runs_noise():
    setup = load_scenario("smoke", {"variants": {"a": {"defense": "dp_sgd"}}}).variants[1].setup
    candidates = list(tuning._iter_candidates(setup, 9))
    assert candidates[0] == setup
    assert {
        (
            c.train.server_lr / setup.train.server_lr > 2,
            c.defense[0].clip < 0.5 * setup.defense[0].clip,
        )
        for c in candidates
    } == {(a, b) for a in (True, False) for b in (True, False)}
    trial = tuning._build_trial_setup(
        setup, [7.0], TuneSettings(), client_count=300, aux_client_count=12
    )
    assert (
        trial.defense[0].epsilon,
        trial.defense[0].noise_multiplier,
        trial.train.clients_per_round,
    ) == (None, 7.0, 12)


def test_the_checkpoint_is_chosen_on_dev_data_or_is_the_last(tmp_path):
    data = toy.dataset(tmp_path)
    federation, _ = toy.federation(data)
    labels, bias = data.open().labels, federation.model.layout.slices["head.output.bias"]
    dev, test = (np.flatnonzero(labels == label)[-4:] for label in (0, 1))
    for dev_rows, expected in ((dev, (1, 0.0)), (dev[:0], (3, 0.0))):
        evaluator = Evaluator(federation, replace(data, dev=dev_rows, test=test))
        for label in range(3):
            weights = federation.model.initial_weights.clone()
            weights[bias][label] = 99
            evaluator.evaluate_checkpoint(
                label + 1, replace(federation.initial_state(), weights=weights)
            )
        summary = evaluator.build_summary()
        assert (summary["chosen_round"], summary["utility"]["accuracy"][0]) == expected


def test_the_given_settings_stay_unless_a_trial_is_clearly_better():
    def make_trial(score, diverged_at=None):
        utility = {"accuracy": (score, 0.05**2)}
        return {"curve": [{"accuracy": score}], "utility": utility, "diverged_at": diverged_at}

    assert (
        tuning._select_best_trial(
            [make_trial(0.5), make_trial(0.54), make_trial(0.9, 7)], "accuracy"
        )
        == 0
    )
    assert (
        tuning._select_best_trial([make_trial(0.5), make_trial(0.54), make_trial(0.56)], "accuracy")
        == 2
    )
