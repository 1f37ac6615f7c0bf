"""The gate on live runs."""

import json
import shutil
from pathlib import Path

import pandas as pd
import pytest

from fedmm_audit import InputError, RunError, audit
from fedmm_audit.limitations import Cause
from fedmm_audit.testing import assert_passes

EXAMPLES = Path(__file__).parents[2] / "examples"
QUICK = {"train.rounds": 1, "workers": 1, "seeds": [0, 1]}


@pytest.fixture(autouse=True)
def _beside_the_examples(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(EXAMPLES, tmp_path / "examples"))


def write_policy(*rules):
    Path("rules.yaml").write_text(json.dumps({"rules": rules}))
    return "rules.yaml"


def test_seeds_are_added_until_a_rule_is_settled_and_the_directory_can_be_reused():
    # Eight victims without one right word bound the F1 only by 0.45, and sixteen by 0.26.
    settings = QUICK | {"variants": {"mine": {"defense": {"name": "gaussian", "deviation": 1}}}}
    settings |= {"attacks.adaptive.steps": 1, "out": "run"}
    rules = write_policy({"variant": "mine", "metric": "token_f1", "max": 0.3})
    for _ in range(2):
        assert "passed, on 4 seeds" in assert_passes("ci_regression", rules, settings).gate_summary
    assert "- 3" in Path("run/config.yaml").read_text().split("seeds:")[1]


def test_custom_components_are_audited_and_an_edit_that_weakens_them_fails():
    rules = write_policy({"variant": "mine", "metric": "token_f1", "max_over_baseline": 0.5})
    settings = QUICK | {"attacks.adaptive.steps": 1}
    table = assert_passes("own_parts.yaml", rules, settings).table
    attack_rows = table.query("attack == 'my_attack:LoudestWords' and metric == 'token_f1'")
    assert attack_rows.query("variant == 'none'").value.item() > 0.5
    defense = Path("my_defense.py")
    defense.write_text(defense.read_text().replace("+ self.deviation *", "+ 0 *"))
    with pytest.raises(AssertionError, match=r"FAIL +variant: mine, metric: token_f1"):
        assert_passes("own_parts.yaml", rules, settings)


def gate_noise(defense, **filters):
    rules = write_policy(
        {"variant": "mine", "metric": "token_f1", "max_over_baseline": 0.5} | filters
    )
    settings = QUICK | {"train.rounds": 8, "attacks.adaptive.steps": 1, "gate": rules}
    model = {"hidden": 16, "image_filters": [4, 8]}
    return audit(
        "ci_regression", settings | {"model": model, "variants": {"mine": {"defense": defense}}}
    )


def test_an_unprotected_round_is_attacked_as_a_worst_case():
    result = gate_noise({"name": "faulty_defenses:Noise", "kind": "one_round_skipped"}, round=1)
    words = result.table.query("variant == 'mine' and metric == 'token_f1'").set_index("worst_case")
    assert (words.gain[False] < 0.1, words.verdict[True], result.exit_status) == (True, "leak", 1)
    assert "worst-case uploads" in result.gate_summary
    samples = pd.read_csv(result.folder / "samples.csv")
    outliers = 16 * samples.seed.nunique()
    assert f"{outliers} of {8 * outliers} uploads were protected" in " ".join(result.findings)
    assert set(samples.query("worst_case == True")["round"]) == {7}


@pytest.mark.parametrize(
    ("kind", "cause"),
    [("input_layers_withheld", "unread_tensors"), ("kept_in_state", "noise_reuse")],
)
def test_a_failed_attack_without_evidence_is_inconclusive(kind, cause):
    result = gate_noise({"name": "faulty_defenses:Noise", "kind": kind})
    (row,) = result.table.query("variant == 'mine' and metric == 'token_f1'").itertuples()
    assert (result.exit_status, row.limitations) == (3, cause)
    assert Cause(cause).remedy in result.gate_summary
    assert cause in result.report.read_text()


def test_an_attack_that_crashes_or_a_misspelt_rule_is_no_pass():
    with pytest.raises(InputError, match="Did you mean 'pruned'"):
        audit(
            "ci_regression",
            {"gate": write_policy({"variant": "prune", "metric": "psnr", "max": 1})},
        )
    assert not Path("reports").exists()
    attack = {"name": "my_attack:LoudestWords", "words": 10**6}
    with pytest.raises(RunError, match="crashed"):
        audit("own_parts.yaml", QUICK | {"attacks": [attack], "gate": "own_policy.yaml"})
