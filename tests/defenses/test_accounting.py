import itertools
import math
import subprocess
import sys
import tracemalloc

import pytest
from dp_accounting.pld.privacy_loss_distribution import from_gaussian_mechanism

from fedmm_audit.defenses.accounting import calibrate_noise, epsilon
from fedmm_audit.errors import InputError

DELTA = 1e-5
GRID = [
    *itertools.product([0.8, 2, 30], [0.002, 0.1, 0.7, 1], [1, 200]),
    (0.3, 0.1, 1),
    (0.3, 1, 1),
    (0.4, 0.01, 200),
    (1, 0.003, 20_000),
]


def compute_reference_epsilon(noise, rate, steps, delta=DELTA, **options):
    one_step = from_gaussian_mechanism(noise, sampling_prob=rate, **options)
    return one_step.self_compose(steps).get_epsilon_for_delta(delta)


@pytest.mark.parametrize(("noise", "rate", "steps"), GRID)
def test_agrees_with_dp_accounting(noise, rate, steps):
    spacing = 1e-4 if rate / noise < 0.01 else 1e-3
    expected = compute_reference_epsilon(noise, rate, steps, value_discretization_interval=spacing)
    assert epsilon(noise, rate, steps, DELTA) == pytest.approx(expected, rel=0.01, abs=0.02)


@pytest.mark.parametrize("delta", [1e-2, 1e-8])
def test_agrees_with_dp_accounting_at_other_deltas(delta):
    expected = compute_reference_epsilon(2, 0.05, 100, delta)
    assert expected <= epsilon(2, 0.05, 100, delta) <= expected + 0.02


@pytest.mark.parametrize("delta", [1e-2, 1e-5, 1e-10, 1e-14])
@pytest.mark.parametrize(("noise", "steps"), [(0.1, 1), (1, 1), (5, 100), (30, 2000)])
def test_sampling_nearly_everyone_is_never_below_the_exact_gaussian(noise, steps, delta):
    exact = epsilon(noise, 1, steps, delta)
    assert epsilon(noise, 1 - 1e-9, steps, delta) == pytest.approx(exact, rel=1e-7)


def test_no_noise_is_infinite_and_no_release_is_free():
    assert epsilon(0, 0.1, 1, DELTA) == math.inf
    assert epsilon(0, 0.1, 0, DELTA) == 0
    assert epsilon(1, 0, 10, DELTA) == 0
    assert calibrate_noise(1, 0.1, 0, DELTA) == 0
    assert calibrate_noise(math.inf, 0.1, 10, DELTA) == 0


@pytest.mark.filterwarnings("error")
def test_extreme_noise_is_ordered_silent_and_small_in_memory():
    epsilon(1, 0.5, 1, DELTA)  # so that importing Opacus is not traced
    noises = [1e-300, 1e-20, 1e-3, 0.05, 0.5, 3, 1e3, 1e9, 1e300]
    tracemalloc.start()
    spent = [epsilon(noise, 0.01, 1_000_000, DELTA) for noise in noises]
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert spent == sorted(spent, reverse=True)
    assert (spent[0], spent[-1]) == (math.inf, 0)
    assert peak < 300e6


@pytest.mark.parametrize(
    ("target", "rate", "steps"),
    [(1, 0.1, 200), (8, 0.1, 200), (4, 1, 200), (0.1, 0.5, 1), (1000, 0.3, 200)],
)
def test_calibrated_noise_meets_the_target_with_none_to_spare(target, rate, steps):
    noise = calibrate_noise(target, rate, steps, DELTA)
    assert epsilon(noise, rate, steps, DELTA) <= target
    assert epsilon(0.995 * noise, rate, steps, DELTA) > target


@pytest.mark.parametrize(
    ("function", "arguments", "named"),
    [
        (epsilon, (-1, 0.1, 1, DELTA), "noise multiplier"),
        (epsilon, (math.nan, 0.1, 1, DELTA), "noise multiplier"),
        (epsilon, (1, 1.5, 1, DELTA), "sampling rate"),
        (epsilon, (1, 0.1, -1, DELTA), "steps"),
        (epsilon, (1, 0.1, 2.5, DELTA), "steps"),
        (epsilon, (1, 0.1, 1, 0), "Delta"),
        (calibrate_noise, (0, 0.1, 1, DELTA), "target epsilon"),
        (calibrate_noise, (1, 0.1, 1, 1), "Delta"),
    ],
)
def test_bad_arguments_are_named(function, arguments, named):
    with pytest.raises(InputError, match=named):
        function(*arguments)


def test_full_participation_does_not_load_opacus():
    script = (
        "import sys; from fedmm_audit.defenses.accounting import calibrate_noise;"
        "calibrate_noise(1, 1, 10, 1e-5); sys.exit('opacus' in sys.modules)"
    )
    assert subprocess.run([sys.executable, "-c", script]).returncode == 0
