import dp_accounting
import numpy as np
import pytest
from scipy.spatial import ConvexHull
from scipy.special import ndtri

from fedmm_audit.scoring.epsilon_bounds import (
    GAUSSIAN,
    LAPLACE,
    GuessCounts,
    binomial_bound,
    lower_bound,
    tradeoff_bound,
)


def hull_tallies(shift, count=10_000):
    """One-sided guesses at each vertex of the ROC curve's hull, for evenly spread scores."""
    others = ndtri((np.arange(count) + 0.5) / count)
    ranked = np.argsort(-np.r_[others + shift, others]) < count
    curve = np.c_[np.r_[0, np.cumsum(~ranked)], np.r_[0, np.cumsum(ranked)]]
    corner = len(curve)
    vertices = ConvexHull(np.r_[curve, [[count, 0]]]).vertices
    return [
        GuessCounts(2 * count, int(v), int(curve[v, 1])) for v in sorted(vertices) if v != corner
    ]


@pytest.mark.parametrize(
    ("shift", "binomial", "tradeoff"), [(1, 1.133, 2.165), (2, 2.312, 4.722), (4, 4.396, 9.134)]
)
def test_bounds_match_the_values_pinned_by_jax_privacy(shift, binomial, tradeoff):
    tallies = hull_tallies(shift)
    level = 0.05 / len(tallies)
    # The bounds vary slowly along the hull, so some of its vertices stand for all.
    some = [tallies[i] for i in np.unique(np.geomspace(1, len(tallies) - 1, 20).astype(int))]
    assert max(binomial_bound(t, 1e-6, level) for t in some) == pytest.approx(binomial, abs=0.02)
    assert max(tradeoff_bound(t, GAUSSIAN, 1e-6, level) for t in some) == pytest.approx(
        tradeoff, abs=0.02
    )


@pytest.mark.parametrize("guesses", [100, 1000])
def test_perfect_guesses_have_a_closed_form(guesses):
    accuracy = 0.05 ** (1 / guesses)
    assert binomial_bound(GuessCounts(guesses, guesses, guesses), 0, 0.05) == pytest.approx(
        np.log(accuracy / (1 - accuracy)), abs=1e-3
    )


@pytest.mark.parametrize("shift", [0.2, 1.0, 5.0])
def test_curves_give_the_epsilon_of_dp_accounting(shift):
    losses = dp_accounting.pld.privacy_loss_distribution
    for noise, theirs, delta in (
        (GAUSSIAN, losses.from_gaussian_mechanism, 1e-5),
        (LAPLACE, losses.from_laplace_mechanism, 0.05),
    ):
        expected = theirs(1 / shift, value_discretization_interval=2e-3)
        assert noise.epsilon(shift, delta) == pytest.approx(
            expected.get_epsilon_for_delta(delta), abs=5e-3
        )


def simulate_game(noise, shift, count, seed):
    rng = np.random.default_rng(seed)
    members = rng.random(count) < 0.5
    return getattr(rng, noise)(size=count) + shift * members, members


@pytest.mark.parametrize(
    ("assumes", "noise", "truth"),
    [
        ("nothing", "laplace", 1.0),
        ("laplace_tradeoff", "laplace", 1.0),
        ("gaussian_tradeoff", "normal", 4.377),
        ("gaussian_dp", "normal", 4.377),
    ],
)
def test_bounds_come_near_the_truth_and_seldom_pass_it(assumes, noise, truth):
    bounds = np.array(
        [
            lower_bound(*simulate_game(noise, 1, 1000, seed), assumes, 1e-5, 0.1)
            for seed in range(40)
        ]
    )
    assert (bounds > truth).sum() <= 6
    assert np.median(bounds) > 0.4 * truth


def test_a_gaussian_curve_overstates_laplace_noise():
    assert lower_bound(*simulate_game("laplace", 1, 5000, 0), "gaussian_dp", 1e-5, 0.01) > 2


@pytest.mark.parametrize(
    "assumes", ["nothing", "gaussian_tradeoff", "laplace_tradeoff", "gaussian_dp"]
)
def test_scores_that_tell_nothing_bound_nothing(assumes):
    scores, members = simulate_game("normal", 0, 2000, 0)
    assert lower_bound(scores, members, assumes, 1e-5, 0.01) == 0
    assert lower_bound(0 * scores, members, assumes, 1e-5, 0.01) == 0
