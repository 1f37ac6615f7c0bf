import json
from pathlib import Path
from xml.etree import ElementTree

import pytest

from fedmm_audit.cli import main
from fedmm_audit.reporting.storage import write_run

PSNR = {"variant": "mine", "metric": "psnr"}
EPSILON = {"metric": "epsilon", "unit": "record", "delta": 1e-5, "observer": "server"}


@pytest.fixture
def run_gate(tmp_path, make_run, monkeypatch, capsys):
    """Exit status and output for `rules` on a run, with a baseline run of `before`."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("fedmm_audit.reporting.report.draw_figures", lambda _: [])

    def run_with_policy(variant, *rules, before=None, edit=None, **options):
        policy = {"rules": list(rules)}
        for name, run_variant in {"run": variant, "earlier": before}.items():
            if run_variant:
                run = make_run(run_variant, **options)
                if name == "earlier":
                    policy["baseline"] = name
                    (edit or len)(run.metadata)
                Path(name).mkdir(exist_ok=True)
                write_run(run, Path(name))
        Path("policy.yaml").write_text(json.dumps(policy))
        status = main(["from=run", "gate=policy.yaml"])
        return status, "".join(capsys.readouterr())

    return run_with_policy


@pytest.mark.parametrize(("gain", "status"), [(0, 0), (1.7, 0), (2, 3), (2.3, 1)])
def test_a_whole_interval_must_lie_on_one_side(run_gate, make_variant, gain, status):
    variant = make_variant("mine", {"psnr": gain})
    assert run_gate(variant, PSNR | {"max_over_baseline": 2})[0] == status
    assert run_gate(variant, PSNR | {"max": 14})[0] == status


def test_a_filter_narrows_a_rule_and_a_failure_outranks_an_inconclusive_rule(
    run_gate, make_variant
):
    variant = make_variant("mine", {("psnr", 20): 9})
    assert run_gate(variant, PSNR | {"max": 14, "round": 1, "victims": 1})[0] == 0
    status, text = run_gate(
        variant, PSNR | {"max": 14}, {"variant": "mine", "metric": "accuracy", "min": 0.55}
    )
    assert status == 1
    assert "round 20" in text.split("FAIL")[1]
    suite = ElementTree.parse("run/junit.xml").find("testsuite")
    assert [suite.get(key) for key in ("tests", "failures", "errors")] == ["2", "1", "1"]
    assert "| inconclusive |" in Path("run/gate.md").read_text()


@pytest.mark.parametrize(
    ("changes", "options", "cause"),
    [
        ({"aware": False}, {}, "loses information (mine); remedy: write an attack"),
        ({}, {"attacks": ("dlg",)}, "the attack ignores the defense; remedy: run adaptive"),
        ({"finite": False}, {}, "the attack diverged"),
        ({"diverged_at": 3}, {}, "training diverged"),
        ({}, {"control": {}}, "gains too little even without a defense"),
        ({"gains": {"psnr": 1}}, {"control": {}}, "gains too little even without a defense"),
        ({}, {"control": {"psnr": 1}}, "gains too little even without a defense"),
    ],
)
def test_a_failed_attack_never_passes(run_gate, make_variant, changes, options, cause):
    status, text = run_gate(
        make_variant("mine", **changes), PSNR | {"max_over_baseline": 2}, **options
    )
    assert status == 3
    assert cause in text.split("INCONCLUSIVE")[1]


def test_an_empty_band_blocks_only_a_rule_that_matches_nothing_else(run_gate, make_variant):
    status, text = run_gate(make_variant("mine"), PSNR | {"max": 14})
    assert (status, "untested" in text.split("PASS")[1]) == (0, True)
    assert run_gate(make_variant("mine"), PSNR | {"max": 14, "victims": "17+"})[0] == 3


@pytest.mark.parametrize(("epsilon", "status"), [(4.0, 0), (4.01, 1), (float("inf"), 1)])
def test_epsilon_is_held_to_its_limit_exactly(run_gate, make_variant, epsilon, status):
    variant = make_variant("mine", costs=[EPSILON | {"value": epsilon}])
    assert run_gate(variant, {"metric": "epsilon", "max": 4})[0] == status


@pytest.mark.parametrize(
    ("delta", "unit_count", "status"),
    [(1e-5, 5000, 0), (2e-4, 5000, 1), (9e-4, 10, 0), (1e-3, 10, 1), (1e-5, 10**5, 1)],
)
def test_a_delta_that_could_publish_a_unit_cannot_pass(
    run_gate, make_variant, delta, unit_count, status
):
    private = make_variant("mine", costs=[EPSILON | {"value": 1, "delta": delta, "n": unit_count}])
    actual, text = run_gate(private, {"metric": "epsilon", "max": 4})
    assert (actual, f"per record at δ = {delta:g}" in text) == (status, True)


@pytest.mark.parametrize(
    ("filters", "status"),
    [
        ({}, 1),
        ({"variant": "clipped"}, 1),
        ({"variant": "private"}, 0),
        ({"variant": "private", "unit": "client"}, 1),
    ],
)
def test_a_missing_epsilon_counts_as_infinite(make_report, make_run, make_variant, filters, status):
    run = make_run(make_variant("private", costs=[EPSILON | {"value": 1}]), make_variant("clipped"))
    report = make_report(run, {"metric": "epsilon", "max": 4} | filters)
    assert report.gate_result.exit_status == status


@pytest.mark.parametrize(("limit", "status"), [(2, 1), (15, 0)])
def test_one_near_copy_far_beyond_the_limit_fails_a_harmless_mean(
    make_report, make_run, make_variant, limit, status
):
    run = make_run(make_variant("mine"), attacks=("adaptive",))
    row = run.samples.query("variant == 'mine' and metric == 'psnr'").index[0]
    run.samples.loc[row, "value"] = 32
    rule = PSNR | {"max_over_baseline": limit}
    assert make_report(run, rule).gate_result.exit_status != 1
    run.samples.loc[row, "near_copy"] = True
    assert make_report(run, rule).gate_result.exit_status == status


def test_a_pass_states_what_it_assumes(run_gate, make_variant):
    text = run_gate(make_variant("mine", defense="command"), PSNR | {"max_over_baseline": 2})[1]
    assert "7 clients that never took part" in text
    assert "assumed to be unpredictable" in Path("run/gate.md").read_text()


def test_a_variant_that_is_undecided_on_a_bounded_metric_is_not_recommended(
    make_report, make_run, make_variant
):
    run = make_run(make_variant("mine"), attacks=("adaptive",))
    rule = PSNR | {"max_over_baseline": 6}
    assert [actual.name for actual in make_report(run, rule).selection.cheapest] == ["mine"]
    row = run.results.query("variant == 'mine' and metric == 'psnr' and victims == '1'").index[0]
    run.results.loc[row, "verdict"] = "undecided"
    report = make_report(run, rule)
    assert (report.gate_result.exit_status, report.selection.cheapest) == (0, [])


def test_regressions_are_paired_and_respect_the_metric_direction(run_gate, make_variant):
    before = make_variant("mine", {"psnr": 5})
    leak = PSNR | {"max_regression": 0.1}
    accuracy = PSNR | {"metric": "accuracy", "max_regression": 0.01}
    assert (
        run_gate(make_variant("mine", {"psnr": 5.05}, accuracy=0.7), leak, accuracy, before=before)[
            0
        ]
        == 0
    )
    assert run_gate(make_variant("mine", {"psnr": 5.15}), leak, before=before)[0] == 1
    assert run_gate(make_variant("mine", accuracy=0.53), accuracy, before=before)[0] == 1


@pytest.mark.parametrize(
    ("edit", "cause"),
    [
        (
            lambda run_metadata: run_metadata["attack_versions"].update(adaptive="0"),
            "other code or settings",
        ),
        (
            lambda run_metadata: run_metadata["metric_versions"].update(psnr=0),
            "the metric psnr has other code",
        ),
        (lambda run_metadata: run_metadata["variants"][1].update(data="other"), "the data differ"),
    ],
)
def test_a_mismatch_is_named_rather_than_compared(run_gate, make_variant, edit, cause):
    status, text = run_gate(
        make_variant("mine"), PSNR | {"max_regression": 2}, before=make_variant("mine"), edit=edit
    )
    assert (status, cause in text) == (3, True)


@pytest.mark.parametrize(
    ("rule", "cause"),
    [
        ({"metric": "pnsr", "max": 1}, "Did you mean 'psnr'"),
        (PSNR | {"variant": "mien", "max": 1}, "Did you mean 'mine'"),
        (PSNR | {"max": 1, "mni": 1}, "Did you mean 'min'"),
        (PSNR | {"max": 1, "round": 7}, "matches no row"),
        ({"metric": "snr", "max": 1}, "matches no row"),
        ({"metric": "accuracy", "max_over_baseline": 1}, "leaks alone"),
        (PSNR | {"max_regression": 1}, "needs `baseline:`"),
        (PSNR, "needs one of"),
        (PSNR | {"min": 1, "max": None}, "the limit max is blank"),
    ],
)
def test_a_rule_that_is_invalid_is_an_input_error(run_gate, make_variant, rule, cause):
    status, text = run_gate(make_variant("mine"), rule)
    assert (status, cause in text) == (2, True)
    assert not Path("run/junit.xml").exists()


def test_user_text_is_escaped(run_gate, make_variant, injection_text):
    _, text = run_gate(
        make_variant(injection_text),
        {"name": injection_text, "variant": injection_text, "metric": "psnr", "max": 1},
    )
    assert "\x1b" not in text
    assert "<script>" not in Path("run/gate.md").read_text()
    assert "<script>" in ElementTree.parse("run/junit.xml").find(".//testcase").get("name")


@pytest.mark.parametrize(("server_epsilon", "status"), [(3, 0), (100, 1)])
def test_a_server_bound_serves_a_weaker_observer_only_within_the_limit(
    tmp_path, make_run, make_variant, server_epsilon, status
):
    central = make_variant("central", costs=[EPSILON | {"value": 1, "observer": "model"}])
    local = make_variant("local", costs=[EPSILON | {"value": server_epsilon}])
    (run_directory := tmp_path / "run").mkdir()
    write_run(make_run(central, local), run_directory)
    (policy := tmp_path / "policy.yaml").write_text(
        "rules: [{metric: epsilon, observer: model, max: 4}]"
    )
    assert main([f"from={run_directory}", f"gate={policy}"]) == status
