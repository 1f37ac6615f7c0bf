"""Whole audits, small enough to run many."""

import json
from pathlib import Path

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from fedmm_audit import InputError, RunError, audit
from fedmm_audit.cli import main
from fedmm_audit.config.presets import find_presets
from fedmm_audit.config.scenario import load_scenario

TINY = {
    "train.rounds": 3,
    "model": {"hidden": 16, "filters": [8, 8], "image_filters": [4, 8]},
    "attacks": [{"name": "dlg", "steps": 2}, {"name": "adaptive", "steps": 4, "prior_steps": 2}],
    "victims": {"rounds": ["first", "last"], "bands": {"1": 2, "2-4": 1, "5-16": 0, "17+": 0}},
    "seeds": [0],
    "workers": 1,
}
PLUG_IN = """
from fedmm_audit import Defense

class Mine(Defense):
    scale: float = 0.01

    def client_update(self, update, context):
        return {}
"""


@pytest.fixture(autouse=True)
def _use_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def without_timings(run_directory):
    lines = (Path(run_directory) / "results.csv").read_text().splitlines()
    return [line for line in lines if "_seconds" not in line]


def select_rows(table, **where):
    return table[np.all([table[key] == value for key, value in where.items()], axis=0)]


def test_the_saved_settings_repeat_a_run_from_another_cache(capsys):
    stack = ["dp_sgd", "quantization", "secagg"]
    variants = {
        "p": {"defense": {"name": "pruning", "ratio": {"sweep": [0.5, 0.9]}}},
        "s": {"defense": stack},
        "o": {"observer": {"sweep": ["aggregate"]}},
    }
    victims = {"rounds": [1], "bands": {"1": 4, "2-4": 1, "5-16": 0, "17+": 0}}
    first = audit(
        "smoke", TINY | {"variants": variants, "victims": victims, "cache": "a", "out": "one"}
    )
    assert main(["scenario=one/config.yaml", "workers=2", "cache=b", "out=two"]) == 0
    assert without_timings("one") == without_timings("two")
    assert capsys.readouterr().out.endswith(f"Report: {Path('two/report.html').absolute()}\n")

    assert first.report.exists()
    assert set(first.table["defense.ratio"].dropna()) == {0.5, 0.9}
    assert set(select_rows(first.table, variant="o").observer) == {"aggregate"}
    (epsilon,) = select_rows(first.table, metric="epsilon").itertuples()
    assert (epsilon.variant, epsilon.unit, epsilon.observer, epsilon.delta) == (
        "s",
        "record",
        "server",
        1e-5,
    )
    assert 3.9 < epsilon.value <= 4
    words = select_rows(
        first.table, variant="none", attack="adaptive", metric="token_f1", victims="1", round=1
    )
    assert words[["value", "n", "verdict"]].to_numpy().tolist() == [[1, 4, "leak"]]

    entries = set(Path("a").glob("*/*/*"))
    audit("one/config.yaml", {"cache": "a", "out": "one"})
    assert set(Path("a").glob("*/*/*")) == entries
    with pytest.raises(InputError, match="other settings"):
        audit("one/config.yaml", {"train.rounds": 4, "out": "one"})


def write_manifest(columns, count=60):
    rng, table = np.random.default_rng(0), []
    for row in range(count):
        size = rng.integers(12, 50, 2)
        pixels = rng.integers(0, 256, (*size, 3) if row % 2 else size, np.uint8)
        Image.fromarray(pixels).save(f"{row}.png")
        np.save(f"{row}.npy", rng.normal(size=(rng.integers(5, 20), 2)))
        cells = {"image": f"{row}.png", "text": f"secret{row} common", "signal": f"{row}.npy"}
        columns_by_name = {
            name: "" if len(columns) > 1 and rng.random() < 0.1 else cells[name] for name in columns
        }
        table.append({"label": "ab"[row % 2], "client": f"c{int(row**0.85)}"} | columns_by_name)
    return pd.DataFrame(table)


@pytest.mark.parametrize("columns", [["image"], ["text"], ["image", "text", "signal"]], ids=str)
def test_the_main_scenario_runs_on_a_manifest_and_shows_no_record(columns):
    table = write_manifest(columns)
    table.to_csv("manifest.csv", index=False)
    data = table if columns == ["text"] else "manifest.csv"
    variants = {"pruning": {"defense": "pruning"}}
    result = audit(
        "dlg_vs_pruning", TINY | {"data": data, "variants": variants, "victims.bands.99+": 1}
    )
    assert set(result.table.modality.dropna()) == {*columns, "label"}
    assert select_rows(result.table, victims="1").value.notna().all()
    assert select_rows(result.table, victims="99+")[
        ["n", "status"]
    ].drop_duplicates().to_numpy().tolist() == [[0, "inconclusive"]]
    assert not (result.folder / "examples.json").exists()
    assert not [file for file in result.folder.glob("*.*") if "secret" in file.read_text()]


RUN_ELSEWHERE = {"smoke", "dlg_vs_pruning", "captured_update", "moca_asr", "moca_ablations"}


@pytest.mark.parametrize("scenario", sorted(find_presets("scenarios").keys() - RUN_ELSEWHERE))
def test_every_other_scenario_runs_on_a_manifest(scenario):
    columns = ["image"] if scenario == "dlg_paper" else ["text", "signal"]
    write_manifest(columns, count=120).to_csv("manifest.csv", index=False)
    shrunk = {
        "steps": 2,
        "prior_steps": 2,
        "shadows": 8,
        "bins": 16,
        "canaries": 100,
        "matching_steps": 1,
    }
    attacks = [
        attack_settings | {key: value for key, value in shrunk.items() if key in attack_settings}
        for attack_settings in load_scenario(scenario).resolved["attacks"]
    ]
    settings = TINY | {"data": "manifest.csv", "victims.rounds": [1], "attacks": attacks}
    result = audit(scenario, settings)
    assert select_rows(result.table, metric="accuracy").value.between(0, 1).all()
    assert result.findings


def test_a_users_defense_is_audited_and_editing_it_is_noticed(tmp_path):
    variants = {"mine": {"defense": {"name": "my_defense:Mine", "scale": {"sweep": [0.01, 0.02]}}}}
    settings = TINY | {"variants": variants, "attacks": TINY["attacks"][1:], "victims.rounds": [1]}
    Path("my_defense.py").write_text(PLUG_IN.format("self.scale * update.sign()"))
    selected = select_rows(audit("smoke", settings).table, variant="mine")
    assert set(selected["defense.scale"]) == {0.01, 0.02}
    assert "no_leak_found" not in set(selected.verdict)
    assert select_rows(selected, metric="token_f1").defense_aware.all()

    Path("my_defense.py").write_text(PLUG_IN.format("1 / 0"))
    with pytest.raises(RunError, match=r"(?s)Training 'mine .* crashed.*ZeroDivisionError"):
        audit("smoke", settings | {"out": "broken"})
    assert not Path("broken").exists()


def test_divergence_is_never_called_private():
    variants = {"wild": {"defense": {"name": "gaussian", "deviation": 1e38}}}
    result = audit("smoke", TINY | {"variants": variants, "train.optimizer": "fedavg"})
    selected = select_rows(result.table, variant="wild")
    assert (
        set(select_rows(selected, metric="accuracy").status)
        == set(select_rows(selected, round=3).status)
        == {"inconclusive"}
    )
    assert "no_leak_found" not in set(selected.verdict)
    assert "diverged" in " ".join(result.findings)


def test_tuning_gives_each_variant_the_same_trials_and_centralized_is_not_attacked():
    variants = {
        "private": {"defense": "dp_fedavg"},
        "pooled": {"train": {"optimizer": "centralized", "lr": 1e-9}},
    }
    settings = {
        "variants": variants,
        "tune.trials": 3,
        "attacks": TINY["attacks"][1:],
        "victims.rounds": [1],
    }
    result = audit("smoke", TINY | settings | {"cache": "cache"})
    recorded = json.loads((result.folder / "run.json").read_text())["variants"]
    tuned = {variant["variant"]: set(variant["tuned"]) for variant in recorded}
    assert tuned["private"] == {"train.server_lr", "defense.dp_fedavg.clip"}
    assert tuned["pooled"] == {"train.lr"}
    assert len(list(Path("cache").glob("*/trainings/*"))) == 3 * 3 + len(recorded)
    assert select_rows(result.table, variant="pooled").attack.isna().all()


def test_attacks_without_auxiliary_data_are_rejected():
    with pytest.raises(InputError, match="auxiliary records"):
        audit("smoke", {"data.aux_fraction": 0})
    assert not list(Path().iterdir())


def test_where_no_client_fits_a_band_the_sizes_that_exist_and_subsets_are_attacked(capsys):
    victims = {"rounds": [1], "bands": {"1": 2, "2-4": 0, "5-16": 0, "17+": 0}}
    attacks = [{"name": "adaptive", "steps": 2, "prior_steps": 0}]
    settings = TINY | {"data": "smartwatch", "victims": victims, "attacks": attacks}
    result = audit("sensor_leakage", settings | {"variants": {}}, progress=True)
    output = "".join(capsys.readouterr())
    assert output.index("No client has 1 records") < output.index("Training")
    attacked = select_rows(result.table, variant="none", metric="snr").drop_duplicates("victims")
    assert attacked.set_index("victims").n.to_dict() == {"1": 2, "17+": 2}
    assert "fewer records than they hold" in " ".join(result.findings)
