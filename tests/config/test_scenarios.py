import re
from pathlib import Path

import pytest

from fedmm_audit.config.presets import find_presets, read_summary, to_yaml
from fedmm_audit.config.scenario import load_scenario
from fedmm_audit.config.variants import with_controls
from fedmm_audit.errors import InputError


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def write_file(path, text):
    Path(path).parent.mkdir(exist_ok=True)
    Path(path).write_text(text)
    return path


def variants_of(variants, **overrides):
    return load_scenario("smoke", {"variants": variants} | overrides).variants


@pytest.mark.parametrize("name", find_presets("scenarios"))
def test_resolved_settings_repeat_every_shipped_scenario(name):
    pair = {"captured": {"before": write_file("a.npz", ""), "after": write_file("b.npz", "")}}
    first = load_scenario(name, pair if name == "captured_update" else {})
    again = load_scenario(write_file("config.yaml", to_yaml(first.resolved)))
    assert (again.plan, again.variants, again.resolved) == (
        first.plan,
        first.variants,
        first.resolved,
    )


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (kind, name)
        for kind in ("datasets", "defenses", "attacks")
        for name in find_presets(kind)
        if name != "manifest"
    ],
)
def test_every_preset_is_valid_and_described(kind, name):
    key = {"datasets": "data", "defenses": "defense", "attacks": "attacks"}[kind]
    changes = {"attacks": [], key: name, "observer": "malicious_server"}
    if name == "transcript":
        changes["data"] = "librispeech"
    resolved = load_scenario("smoke", changes).resolved
    assert re.sub("(5k|_skewed|_scattered|_arms|_silos|_singles)$", "", name) in str(resolved[key])
    assert read_summary(find_presets(kind)[name][0])


def test_mappings_merge_but_variants_and_lists_are_replaced():
    text = (
        "extends: dlg_vs_pruning\ntrain: {lr: 1e-3}\nseeds: [7]\nvariants: {mine: {defense: sign}}"
    )
    scenario = load_scenario(write_file("mine.yaml", text))
    assert [variant.name for variant in scenario.variants] == ["none", "mine"]
    assert scenario.plan.seeds == (7,)
    train = scenario.variants[1].setup.train
    assert (train.lr, train.clients_per_round) == (0.001, 30)


def test_a_dataset_brings_its_settings_under_the_users():
    overrides = {"data.root": "here", "data": "ptbxl", "train.server_lr": "0.7"}
    setup = load_scenario("dlg_vs_pruning", overrides).variants[0].setup
    assert (setup.data.name, setup.data.root) == ("ptbxl", Path("here").absolute())
    assert (setup.train.batch_size, setup.train.server_lr, setup.model.hidden) == (64, 0.7, 128)


def test_sweeps_name_their_columns():
    ratios = {"name": "pruning", "ratio": {"sweep": [0.2, 0.7]}}
    resolved = variants_of({"one": {"defense": ratios}, "both": {"defense": [ratios, "secagg"]}})
    assert [variant.swept for variant in resolved] == [
        {},
        *({"defense.ratio": ratio} for ratio in (0.2, 0.7)),
        *({"defense.pruning.ratio": ratio} for ratio in (0.2, 0.7)),
    ]
    assert resolved[-1].setup.defense[0].ratio == 0.7


def test_only_a_variant_that_changes_more_than_the_defense_gets_a_separate_control():
    more = {"defense": {"sweep": ["sign", "pruning"]}, "train.lr": 0.5}
    resolved = with_controls(
        variants_of({"a": {"defense": "sign"}, "b": more, "c": {"observer": "aggregate"}})
    )
    assert {variant.name: variant.control for variant in resolved} == {
        "none": "none",
        "a": "none",
        "b [defense=sign]": "b (undefended)",
        "b [defense=pruning]": "b (undefended)",
        "c": "none",
        "b (undefended)": "b (undefended)",
    }
    assert (resolved[-1].setup.defense, resolved[-1].setup.train.lr) == ((), 0.5)


def test_a_defense_on_the_command_line_is_not_lost():
    resolved = load_scenario("smoke", {"defense": "gaussian", "defense.deviation": "0.5"}).variants
    assert [(v.name, [p.name for p in v.setup.defense]) for v in resolved] == [
        ("none", []),
        ("pruning", ["pruning"]),
        ("defended", ["gaussian"]),
    ]
    assert resolved[-1].setup.defense[0].deviation == 0.5


def test_dotted_keys_reach_into_lists_by_name():
    plan = load_scenario(
        "dlg_vs_pruning", {"attacks.adaptive.steps": "9", "victims.bands.1": 7}
    ).plan
    assert (plan.attacks[1].steps, plan.victims.bands["1"], plan.victims.bands["2-4"]) == (9, 7, 1)


def test_a_dotted_key_reaches_an_attack_that_was_named_alone():
    plan = load_scenario("smoke", {"attacks": "lira", "attacks.lira.shadows": "4"}).plan
    assert [attack.shadows for attack in plan.attacks] == [4]


def test_local_presets_come_first_and_are_written_out():
    write_file("defenses/pruning.yaml", "ratio: 0.5")
    write_file("defenses/remembering.yaml", "name: pruning\nerror_feedback: true")
    scenario = load_scenario("smoke", {"variants": {"mine": {"defense": "remembering"}}})
    expected = {"name": "pruning", "ratio": 0.5, "scope": "tensor", "error_feedback": True}
    assert scenario.resolved["variants"]["mine"]["defense"] == expected


def test_a_noise_multiplier_replaces_the_presets_epsilon():
    (defense,) = variants_of({"a": {"defense": {"name": "dp_sgd", "noise_multiplier": 2}}})[
        1
    ].setup.defense
    assert (defense.epsilon, defense.noise_multiplier) == (None, 2)


@pytest.mark.parametrize(("text", "value"), [("1", 1), ("1.0", 1.0), ("0.25", 0.25), (30, 30)])
def test_one_client_differs_from_all_clients(text, value):
    resolved = load_scenario("smoke", {"train.clients_per_round": text}).variants[0].setup.train
    assert (resolved.clients_per_round, type(resolved.clients_per_round)) == (value, type(value))


SHARED, AT_SERVER = ({"name": "dp_fedavg", "noise": noise} for noise in ("shared", "server"))


@pytest.mark.parametrize(
    ("stack", "optimizer", "reason"),
    [
        (["secagg", "pruning"], "fedavg", "secagg must come last"),
        (["pruning", "dp_sgd"], "fedavg", "dp_sgd must come first"),
        (["sign", "sign"], "fedavg", "only once"),
        ([SHARED], "fedavg", "not private alone"),
        ([SHARED, "pruning", "secagg"], "fedavg", "Put pruning before dp_fedavg"),
        ([AT_SERVER, "sign"], "fedavg", "voids epsilon"),
        ([AT_SERVER], "scaffold", "control variates"),
        (["dp_sgd"], "fedrs", "would not bound"),
        (["pruning"], "centralized", "no updates to defend"),
        ([{"name": "dp_sgd", "epsilon": 1, "noise_multiplier": 1}], "fedavg", "not both"),
    ],
)
def test_unsound_stacks_are_refused_with_the_reason(stack, optimizer, reason):
    with pytest.raises(InputError, match=reason):
        variants_of({"a": {"defense": stack, "train": {"optimizer": optimizer}}})


@pytest.mark.parametrize(
    "stack", [["dp_sgd", "pruning", "secagg"], ["pruning", SHARED, "secagg"], ["dp_fedavg", "sign"]]
)
def test_sound_stacks_are_accepted(stack):
    assert len(variants_of({"a": {"defense": stack}})[1].setup.defense) == len(stack)


@pytest.mark.parametrize(
    ("text", "reason"),
    [
        ("extends: bad.yaml", "extends itself"),
        ("- a list", "must hold settings"),
        ("train: {rounds: 1", "not valid YAML"),
        ("seeds: [1]\nseeds: [2]", "duplicate key"),
        ("seeds: &a [*a]", "levels"),
        ("title: !!python/object/apply:os.getcwd []", "not valid YAML"),
        ("seeds: [1, 1]", "repeats a seed"),
        ("train: {lr: {sweep: [1, 2]}}", "only inside `variants`"),
        ("variants: {none: {defense: sign}}", "undefended control"),
        ("variants: {a: {seeds: [1]}}", "In variant 'a': seeds is not a setting"),
        (
            f"variants: {{a: {{train.rounds: {{sweep: {list(range(1, 300))}}}}}}}",
            "the limit is 256",
        ),
        ("variants: {a: {sweep: [{}]}}", "whole variant cannot be a sweep"),
        ("model: {checkpoint: ~nobody-here/a.pt}", "is not a file"),
        ("attacks: [dlg, dlg]", "twice"),
        ("attacks: [dlg]\nobserver: model", "sees only the released weights"),
        ("attacks: [dlg]\nvictims: {rounds: [500]}", "train.rounds is 200"),
        ("victims: {bands: {4-2: 1}}", "looks like 1, 2-4"),
        ("defense: nowhere:Mine", "Cannot import"),
        ("defense: pathlib:Path", "must be a subclass"),
    ],
)
def test_faulty_scenarios_name_the_cause(text, reason):
    with pytest.raises(InputError, match=reason):
        load_scenario(write_file("bad.yaml", text))
