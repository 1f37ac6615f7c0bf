"""The first page: its recommendation, and its text in edge cases."""

import re
from html import unescape

import pytest

from fedmm_audit.api import redraw
from fedmm_audit.reporting.comparisons import (
    compare_at_matched_accuracy,
    compute_pareto_front,
    group_points_by_modality,
)
from fedmm_audit.reporting.figures import tradeoff, utility
from fedmm_audit.reporting.storage import write_run

PSNR_RULE = {"metric": "psnr", "max_over_baseline": 2}
EPSILON = {"metric": "epsilon", "value": 2, "unit": "record", "delta": 1e-5, "observer": "server"}


def get_first_page_text(report):
    page = report.files["report.html"].decode()
    section = re.search(r'(?s)<section id="decision">(.*?)</section>', page)[1]
    return " ".join(unescape(re.sub("<[^>]*>", " ", section)).split())


def list_cheapest_names(report):
    return [config.name for config in report.selection.cheapest]


def test_without_a_policy_nothing_is_recommended(make_run, make_variant, make_report):
    report = make_report(
        make_run(make_variant("noise", {"token_f1": 0.5}, accuracy=0.4), text="title")
    )
    text = get_first_page_text(report)
    assert "No policy was given" in text
    assert "reads each client's update" in text
    assert "image at PSNR 32.0 dB (baseline 12.0)" in text
    assert "2. noise leak text (token F1 0.60) 0.40 0.38 to 0.42 −0.20 clear loss 1 MB" in text
    assert "Not tried: membership from the model" in text
    assert "confidential" in report.files["report.html"].decode()
    assert "confidential" not in text + report.notebook


def test_the_best_score_among_those_that_pass_is_recommended(make_run, make_variant, make_report):
    run = make_run(
        make_variant("leaky", {"psnr": 9}, accuracy=0.59),
        make_variant("heavy", accuracy=0.4),
        make_variant("light", {"token_f1": 0.5}, accuracy=0.5),
        make_variant("close", accuracy=0.49),
        attacks=("adaptive",),
    )
    report = make_report(run, PSNR_RULE | {"round": 1})
    assert (list_cheapest_names(report), report.gate_result.exit_status) == (["light"], 1)
    text = get_first_page_text(report)
    assert "not clearly better than that of close." in text
    assert "It still leaks text, which the policy allows" in text


@pytest.mark.parametrize(
    ("changes", "rules", "status"),
    [
        ({}, [PSNR_RULE], "meets"),
        ({"costs": [EPSILON]}, [{"metric": "epsilon", "max": 4}], "meets"),
        ({"gains": {"psnr": 9}}, [PSNR_RULE], "fails"),
        ({}, [PSNR_RULE, {"metric": "accuracy", "min": 0.7}], "fails"),
        ({"gains": {"psnr": 2}}, [PSNR_RULE], "inconclusive"),
        ({"aware": False}, [PSNR_RULE], "inconclusive"),
        ({"aware": False, "costs": [EPSILON]}, [{"metric": "epsilon", "max": 4}], "inconclusive"),
        ({"diverged_at": 3}, [PSNR_RULE], "inconclusive"),
        ({}, [PSNR_RULE | {"victims": "17+"}], "inconclusive"),
        ({}, [{"metric": "accuracy", "min": 0.1}], "no leak rule"),
        ({}, [{"metric": "psnr", "min": 1}], "no leak rule"),
        ({}, [PSNR_RULE | {"variant": "other"}], "no leak rule"),
        ({}, [PSNR_RULE, {"metric": "epsilon", "max": 4}], "fails"),
        ({}, [PSNR_RULE, {"metric": "noise_multiplier", "min": 1}], "not measured"),
    ],
)
def test_only_a_variant_shown_to_meet_a_limit_on_leakage_is_recommended(
    make_run, make_variant, make_report, changes, rules, status
):
    other = make_variant(
        "other", accuracy=0.4, costs=[EPSILON, EPSILON | {"metric": "noise_multiplier"}]
    )
    run = make_run(make_variant("mine", **changes), other, attacks=("adaptive",), seeds=(0, 1))
    report = make_report(
        run, *(rule | {"round": 1} if "psnr" in rule.values() else rule for rule in rules)
    )
    assert report.selection.statuses["mine"] == status
    assert ("mine" in list_cheapest_names(report)) == (status == "meets")


def test_a_rule_on_one_swept_value_covers_no_other(make_run, make_variant, make_report):
    sweep = [make_variant("p", swept={"defense.ratio": r}, accuracy=1 - r) for r in (0.4, 0.5)]
    report = make_report(
        make_run(*sweep, attacks=("adaptive",)), PSNR_RULE | {"defense.ratio": 0.5}
    )
    assert list_cheapest_names(report) == [sweep[1].name]


def test_max_regression_does_not_limit_leakage_and_rejects_a_diverged_baseline(
    make_run, make_variant, make_report, tmp_path_factory
):
    rule = {"variant": "mine", "metric": "psnr", "round": 1, "max_regression": 1}
    run = make_run(make_variant("mine", {"psnr": 20}))
    baseline_directory = tmp_path_factory.mktemp("earlier")
    write_run(run, baseline_directory)
    report = make_report(run, rule, baseline=baseline_directory)
    assert (report.gate_result.exit_status, list_cheapest_names(report)) == (0, [])
    assert "No variant is shown to meet the policy" in get_first_page_text(report)
    write_run(make_run(make_variant("mine", {"psnr": 20}, diverged_at=3)), baseline_directory)
    assert make_report(run, rule, baseline=baseline_directory).gate_result.exit_status == 3


def test_an_error_rate_is_better_when_lower(
    make_run, make_variant, replace_task_metric, make_report, make_summary
):
    variants = (make_variant("good", {"psnr": 1}, accuracy=0.62), make_variant("bad", accuracy=0.8))
    run = replace_task_metric(make_run(*variants, attacks=("adaptive",)), "wer", 1.0)
    report = make_report(run, PSNR_RULE)
    assert list_cheapest_names(report) == ["good"]
    assert "WER is 0.800 against 0.600 undefended (a clear loss)" in " ".join(report.findings)
    assert "no better than" not in " ".join(report.findings)
    summary = make_summary(run)
    points = group_points_by_modality(summary, summary.configurations)["image"]
    assert [point.configuration.name for point in compute_pareto_front(points)] == [
        "none",
        "good",
        "bad",
    ]
    levels = {
        level: best["pruning"].configuration.name
        for level, best in compare_at_matched_accuracy(points)
    }
    assert levels == {0.64: "good", 0.71: "good", 0.86: "bad"}


def test_diverged_training_is_reported_in_every_output(
    make_run, make_variant, make_report, make_summary
):
    run = make_run(make_variant("wild", diverged_at=3, swept={"noise.label_error": 0.5}))
    report = make_report(run, PSNR_RULE | {"variant": "wild"})
    assert "Training diverged in wild" in get_first_page_text(report)
    for name in ("summary.md", "gate.md", "tables/leak-1.tex", "tables/learning-1.tex"):
        assert "diverged" in report.files[name].decode()
    assert "not broken" not in report.files["summary.md"].decode() + get_first_page_text(report)
    for draw in (
        tradeoff.plot_tradeoffs,
        utility.plot_learning_curves,
        utility.plot_degradation_curves,
    ):
        figure, _ = next(draw(make_summary(run)))
        assert any("diverged" in text.get_text() for text in figure.legends[0].get_texts())


def test_a_minimal_run_has_correct_findings(make_run, replace_task_metric, tmp_path):
    run = replace_task_metric(make_run(attacks=(), seeds=(0,)), "accuracy", 0.6)
    run.metadata["data"]["digest"] |= {"classes": ["only"], "label_mix": [[1.0]]}
    write_run(run, tmp_path)
    result = redraw(tmp_path)
    assert result.findings == [
        "The data have one class, so task scores and inferred labels mean nothing.",
        "No attack was run on the data, so these results say nothing about its leakage. "
        "With one seed, the intervals hold no variation between runs.",
    ]
    view = result._repr_html_()
    assert "1 variant · 20 rounds · 1 seed" in view
    assert "Unknown, since no attack was run" in view
    assert '<img alt="Test accuracy of each set-up' in view


def test_an_undecided_modality_outside_the_policy_is_named_in_the_recommendation(
    make_run, make_variant, make_report
):
    run = make_run(make_variant("noise"), control={"psnr": 20, "label_overlap": 0.9})
    report = make_report(run, PSNR_RULE | {"variant": "noise"})
    assert list_cheapest_names(report) == ["noise"]
    assert "It may leak text" in get_first_page_text(report)
