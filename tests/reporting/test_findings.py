import re
from math import inf

import pytest

from fedmm_audit.reporting.comparisons import (
    compare_at_matched_accuracy,
    compute_pareto_front,
    group_points_by_modality,
)
from fedmm_audit.reporting.findings import derive_findings
from fedmm_audit.reporting.formatting import format_epsilon

FULL_GAINS = {"psnr": 20, "token_f1": 0.8, "label_overlap": 0.9}


def build_epsilon_row(value, observer):
    scope = {"unit": "client", "delta": 1e-5, "observer": observer}
    return {"metric": "epsilon", "value": value} | scope


def test_the_undefended_leak_is_quoted_with_its_baseline(make_findings):
    text = make_findings()
    assert "image at PSNR 32.0 dB (95% interval 31.9 to 32.1; baseline 12.0)" in text
    assert "Untested, for want of a victim or an upload: clients with 17+ records" in text


def test_a_defense_that_holds_is_only_not_broken(make_findings, make_variant):
    text = make_findings(make_variant("noise", accuracy=0.4))
    assert "noise was not broken by these attacks" in text
    assert "Accuracy is 0.40 against 0.60 undefended (a clear loss)" in text
    assert not re.search("safe|private|secure", text)


def test_slices_without_a_working_control_are_named(make_findings, make_variant):
    control = {("psnr", 1): 20, "token_f1": 0.8, "label_overlap": 0.9}
    text = make_findings(make_variant("noise"), control=control)
    assert "not broken" in text
    assert "undecided: image for clients with 1 record at round 20" in text


def test_a_modality_that_is_undecided_in_every_slice_blocks_not_broken(make_findings, make_variant):
    text = make_findings(make_variant("noise"), control={"psnr": 20, "label_overlap": 0.9})
    assert (
        "noise is undecided: no leak was shown, but the attack gains too little even without"
        in text
    )
    assert "not broken" not in text


def test_scores_are_given_without_a_leak_too(make_findings, make_variant):
    text = make_findings(
        make_variant("noise", {"token_f1": 0.5}), make_variant("other"), control={}
    )
    assert text.count("score image at PSNR 12.0 dB (baseline 12.0)") == 3


def test_nothing_holds_if_the_attack_fails_on_the_control(make_findings, make_variant):
    text = make_findings(make_variant("noise"), control={})
    assert "noise is undecided" in text
    assert "in the base set-up (none)" in text
    assert "proves nothing" in text
    assert "not broken" not in text


def test_nothing_holds_against_attacks_that_ignore_the_defense(make_findings, make_variant):
    text = make_findings(make_variant("noise"), attacks=("dlg",))
    assert "but the attack ignores the defense" in text
    assert "not broken" not in text


def test_a_large_estimate_with_a_wide_interval_blocks_not_broken(
    make_run, make_summary, make_variant
):
    run = make_run(make_variant("noise"))
    rows = run.results.eval("variant == 'noise' and metric == 'psnr' and round == 20 and n > 0")
    run.results.loc[rows, ["gain", "gain_high", "verdict"]] = [9.0, 20.0, "undecided"]
    assert make_summary(run).get_configuration("noise").verdict == "undecided"


@pytest.mark.parametrize(
    ("gains", "expected"),
    [
        ({"token_f1": 0.5}, "still leaks text at token F1 0.60"),
        ({"label_overlap": 0.8}, "still leaks labels"),
        ({("psnr", 20): 6}, "image at PSNR 18.0 dB (baseline 12.0; round 20,"),
        ({"psnr": 0.5}, "image at PSNR 12.5 dB (a small leak;"),
    ],
)
def test_any_leak_is_reported(make_findings, make_variant, gains, expected):
    text = make_findings(make_variant("noise", gains))
    assert expected in text
    assert "not broken" not in text


def test_a_small_leak_does_not_hide_a_large_one(make_findings, make_variant):
    text = make_findings(make_variant("noise", {("psnr", 1): 0.5, ("psnr", 20): 9}))
    assert "21.0 dB" in text
    assert "small" not in text


def test_a_leak_counts_whatever_the_control_did(make_findings, make_variant):
    assert "noise still leaks image" in make_findings(
        make_variant("noise", {"psnr": 9}), control={}
    )


def test_a_defense_within_two_decibels_of_its_control_is_reported_as_unreduced(
    make_findings, make_variant
):
    text = make_findings(
        make_variant("clip", FULL_GAINS | {"psnr": 19}),
        make_variant("prune", FULL_GAINS | {"psnr": 17}),
    )
    assert "clip leaks as much as no defense" in text
    assert "−1.0 dB in image" in text
    assert "text leaks as much as with no defense under prune" in text


def test_a_defense_unaware_attack_is_flagged_only_when_it_misses_a_leak(
    make_findings, make_variant
):
    assert "dlg attack, unaware of the defense here, would have misled" in make_findings(
        make_variant("a", FULL_GAINS)
    )
    assert "misled" not in make_findings(make_variant("a"))


def test_divergence_is_no_protection(make_findings, make_variant):
    text = make_findings(make_variant("noise", diverged_at=7))
    assert "Training diverged in noise (3 of 3 seeds, from round 7)" in text
    assert "not broken" not in text


def test_each_epsilon_names_its_unit_delta_and_observer(make_findings, make_variant):
    text = make_findings(
        make_variant(
            "central",
            FULL_GAINS,
            costs=[build_epsilon_row(3.99997, "model"), build_epsilon_row(inf, "server")],
        )
    )
    assert (
        "per client at δ = 1e-05, against those who see released models, not the server, is ε = 4"
        in text
    )
    assert "no guarantee (ε = ∞) per client at δ = 1e-05, against the server, for central" in text


def test_epsilon_is_never_rounded_down():
    assert [format_epsilon(value) for value in (1.001, 0.07, 4)] == ["1.01", "0.07", "4"]


def test_warnings_are_reported_only_for_nonzero_counts(make_findings, make_variant):
    costs = [{"metric": "saturated_values", "value": 12}, {"metric": "aborted_rounds", "value": 0}]
    text = make_findings(make_variant("sum", defense="secagg", costs=costs), seeds=(0,))
    assert "12 saturated values in sum" in text
    assert "aborted" not in text
    assert "one seed" in text


def test_forty_variants_are_grouped_without_losing_a_leak(make_run, make_summary, make_variant):
    variants = [
        make_variant(f"v{n}", {"token_f1": 0.5} if n == 33 else {}, defense=f"kind{n % 20}")
        for n in range(39)
    ]
    findings = derive_findings(make_summary(make_run(*variants, attacks=("adaptive",))))
    assert len(findings) <= 6
    assert "1 still leaks and 38 were not broken" in findings[0]
    assert any(finding.startswith("v33 still leaks text") for finding in findings)


def test_runs_without_attacks_rank_their_configurations(make_findings, make_variant):
    scores = {
        ("concat", 0.1): 0.5,
        ("attention", 0.1): 0.7,
        ("concat", 5): 0.71,
        ("attention", 5): 0.72,
    }
    variants = [
        make_variant(
            "grid", defense=None, accuracy=score, swept={"model.fusion": fusion, "alpha": alpha}
        )
        for (fusion, alpha), score in scores.items()
    ]
    text = make_findings(*variants, attacks=())
    assert "0.70 to 0.74), with grid (fusion attention, alpha 5)" in text
    assert "ahead of 2 of 4 others" in text
    assert "attention ahead in 1 of 2 like-for-like comparisons" in text
    assert "say nothing about its leakage" in text


def test_the_front_and_matched_accuracy_use_only_comparable_points(
    make_run, make_summary, make_variant
):
    run = make_run(
        make_variant("light", {"psnr": 15}, accuracy=0.58),
        make_variant("beaten", {"psnr": 16}, accuracy=0.52),
        make_variant("heavy", {"psnr": 4}, accuracy=0.45),
        make_variant("noisy", defense="gaussian", accuracy=0.43),
        make_variant("broken", accuracy=0.59, diverged_at=5),
        make_variant("unknown", accuracy=0.59, aware=False),
    )
    summary = make_summary(run)
    points = group_points_by_modality(summary, summary.configurations)["image"]
    front = [point.configuration.name for point in compute_pareto_front(points)]
    assert front == ["none", "light", "heavy", "noisy"]
    matched = {
        level: [point and point.configuration.name for point in chosen.values()]
        for level, chosen in compare_at_matched_accuracy(points)
    }
    assert matched[max(matched)] == ["none", "light", None]
    assert matched[min(matched)] == ["none", "heavy", "noisy"]


def test_fedgen_and_head_sharing_are_described(make_run, make_variant, make_summary):
    run = make_run(
        make_variant("clear"), make_variant("noised", costs=[build_epsilon_row(4, "server")])
    )
    for variant_metadata, sharing in zip(
        run.metadata["variants"][1:], ("head", "full"), strict=True
    ):
        variant_metadata["settings"]["train"] |= {"optimizer": "fedgen", "sharing": sharing}
    text = " ".join(derive_findings(make_summary(run)))
    assert "In clear, each client tells the server its exact label counts" in text
    assert "In noised, each client's label counts are noised" in text
    assert "In clear, only the last layer is uploaded" in text
