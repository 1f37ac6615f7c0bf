import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats

import simulated_scores as simulated
from fedmm_audit.limitations import Cause, Limitation
from fedmm_audit.scoring.intervals import (
    clopper_pearson,
    compute_satterthwaite_interval,
    over_seeds,
    over_victims,
)
from fedmm_audit.scoring.verdicts import SCALES, check_control, decide_verdict, measure_leak

SEEDS = np.repeat([0, 1, 2], 4)


@pytest.mark.parametrize("hits", [0, 1, 7, 12])
def test_clopper_pearson_matches_scipy(hits):
    expected = stats.binomtest(hits, 12).proportion_ci()
    assert clopper_pearson(hits / 12, 12)[1:] == pytest.approx(tuple(expected))


def test_two_variances_of_equal_degrees_combine_as_in_welchs_test():
    a, b = np.array([1.0, 2, 4, 2]), np.array([0.0, 5, 3, 9])
    components = [(x.var(ddof=1) / len(x), len(x) - 1) for x in (a, b)]
    expected = stats.ttest_ind(a, b, equal_var=False).confidence_interval()
    assert compute_satterthwaite_interval(a.mean() - b.mean(), components)[1:] == pytest.approx(
        tuple(expected)
    )


def test_one_seed_gives_the_plain_t_interval():
    values = np.array([3.0, 5, 4, 9])
    expected = stats.ttest_1samp(values, 0).confidence_interval()
    assert over_victims(values, np.zeros(4), 4)[1:] == pytest.approx(tuple(expected))


def test_one_observation_bounds_nothing():
    assert (
        over_victims(np.ones(1), np.zeros(1), 1)[1:]
        == over_seeds(np.ones(1))[1:]
        == (-np.inf, np.inf)
    )


@pytest.mark.parametrize("size", simulated.shipped_sizes(), ids=str)
def test_leaks_are_covered_at_the_shipped_sizes(size):
    """Coverage is at its lowest where seeds differ one to two times as much as victims."""
    rng, shape = np.random.default_rng(0), (simulated.SIMULATIONS, *size)
    scores = simulated.leaks("psnr", 20 + simulated.normal(rng, shape, 1.5), baseline=15.0)
    assert simulated.coverage((measurement.gain for measurement in scores), 5) >= 0.93
    shares = simulated.leaks("leaked_share", simulated.hits(rng, shape, 0.1), baseline=0.0)
    assert simulated.coverage((measurement.score for measurement in shares), 0.1) >= 0.93


@pytest.mark.parametrize("seeds", [2, 3, 4])
@pytest.mark.parametrize(("rate", "seed_effect"), [(0.6, 4), (0.0125, 0)])
def test_task_metrics_are_covered(seeds, rate, seed_effect):
    intervals = simulated.accuracies(np.random.default_rng(0), seeds, rate, seed_effect)
    assert simulated.coverage(intervals, rate) >= 0.93


@settings(derandomize=True, deadline=None, max_examples=60)
@given(st.data(), st.sampled_from(sorted(SCALES)), st.integers(1, 4), st.integers(1, 4))
def test_any_scores_give_ordered_intervals_that_ignore_the_victims_order(data, metric, runs, each):
    scale, seeds = SCALES[metric], np.arange(runs).repeat(each)
    scores = arrays(float, (2, len(seeds)), elements=st.integers(0, 16))
    values, baseline_scores = scale.minimum + data.draw(scores) / 16 * (
        scale.maximum - scale.minimum
    )
    usual = measure_leak(metric, values, baseline_scores, seeds, len(seeds))
    strict = measure_leak(metric, values, baseline_scores, seeds, len(seeds), level=0.99)
    assert scale.minimum <= strict.score.low <= usual.score.low <= usual.score.value
    assert usual.score.value <= usual.score.high <= strict.score.high <= scale.maximum
    assert usual.gain.value == pytest.approx(usual.score.value - usual.baseline)
    assert strict.shown <= usual.shown <= (usual.gain.value > 0)
    turned = measure_leak(metric, values[::-1], baseline_scores[::-1], seeds[::-1], len(seeds))
    assert turned.gain == pytest.approx(usual.gain)
    assert not measure_leak(metric, values, values, seeds, len(seeds)).shown


def make_leak(gain, spread=0.1):
    baselines = np.linspace(5, 25, 12)
    values = baselines + gain + spread * np.sin(np.arange(12))
    return measure_leak("psnr", values, baselines, SEEDS, 12)


IGNORED = (Limitation(Cause.DEFENSE_IGNORED),)


@pytest.mark.parametrize(
    ("leak", "limitations", "control", "expected"),
    [
        (make_leak(5), (), make_leak(0), ("ok", "leak")),
        (make_leak(5), IGNORED, None, ("ok", "leak")),
        (make_leak(0), (), make_leak(10), ("ok", "no_leak_found")),
        (make_leak(0, spread=8), (), make_leak(10), ("ok", "undecided")),
        (make_leak(0), IGNORED, make_leak(10), ("inconclusive", "undecided")),
        (make_leak(0), (), make_leak(0), ("inconclusive", "undecided")),
        (make_leak(0), (), make_leak(1), ("inconclusive", "undecided")),
        (make_leak(0), (), None, ("inconclusive", "undecided")),
        (None, (), make_leak(10), ("inconclusive", "untested")),
    ],
)
def test_a_failed_attack_is_not_safety(leak, limitations, control, expected):
    assert decide_verdict(leak, limitations + check_control(control)) == expected


def test_the_interval_of_worst_cases_ends_at_the_largest_gain():
    arguments = "psnr", np.array([11.0, 10.5]), np.full(2, 10.0), np.zeros(2), 2
    assert measure_leak(*arguments).gain.high > 3
    assert measure_leak(*arguments, worst_case=True).gain.high == 1


@pytest.mark.parametrize("metric", ["token_f1", "reidentification"])
def test_twelve_failures_do_not_prove_that_none_would_succeed(metric):
    assert measure_leak(metric, np.zeros(12), np.zeros(12), SEEDS, 12).gain.high > 0.25


def test_several_attacks_share_the_chance_of_a_false_alarm():
    values = 0.7 + np.sin(np.arange(12))
    alone, among_many = (
        measure_leak("psnr", values, 0 * values, 0 * SEEDS, 12, n) for n in (1, 20)
    )
    assert alone.gain == among_many.gain
    assert (alone.shown, among_many.shown) == (True, False)
