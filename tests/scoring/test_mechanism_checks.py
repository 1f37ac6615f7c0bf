import numpy as np
import pytest
from scipy.stats import chi2

from fedmm_audit.scoring.mechanism_checks import (
    build_noise_pairs,
    estimate_noise_scale,
    measure_correlation,
    measure_sensitivity,
)

TENSORS = [slice(0, 500), slice(500, 1500), slice(1500, 1510)]


def test_the_scale_has_the_textbook_interval():
    rng = np.random.default_rng(0)
    normal, laplace = rng.normal(0, 3, 50), rng.laplace(0, 3, 50)
    points = [0.975, 0.025]
    assert estimate_noise_scale([normal], 2, 0.05).interval[1:] == pytest.approx(
        np.sqrt(normal @ normal / chi2.ppf(points, 50))
    )
    assert estimate_noise_scale([laplace], 1, 0.05).interval[1:] == pytest.approx(
        2 * np.abs(laplace).sum() / chi2.ppf(points, 100)
    )


def test_one_small_tensor_with_little_noise_stands_out():
    rng = np.random.default_rng(0)
    actual = estimate_noise_scale([rng.normal(size=10_000), rng.normal(0, 0.1, 8)], 2, 0.001)
    assert actual.n == 8
    assert actual.interval.high < 0.5


@pytest.mark.parametrize("shared", ["tensors", "clients", "rounds"])
def test_only_the_repeated_noise_is_correlated(shared):
    noise = np.random.default_rng(0).laplace(size=(3, 3, 1510))
    if shared == "tensors":
        noise[..., 500:1000] = noise[..., :500]
    elif shared == "clients":
        noise[1, 2] = noise[1, 0]
    else:
        noise[2, 1] = -noise[0, 0]
    for across, pairs in build_noise_pairs(noise, TENSORS).items():
        value, low, high = measure_correlation(pairs, 0.001).interval
        assert (low <= 0 <= high) == (across != shared)
        assert (abs(value) > 0.99) == (across == shared)


def test_heavy_tails_raise_no_false_alarms():
    rng = np.random.default_rng(0)
    actual = [measure_correlation(list(rng.standard_t(2, (20, 2, 64))), 0.05) for _ in range(100)]
    assert (
        sum(
            not measurement.interval.low <= 0 <= measurement.interval.high for measurement in actual
        )
        <= 5
    )


def test_short_or_absent_noise_cannot_tell():
    assert (
        measure_correlation([(np.ones(5), np.ones(500)), (np.zeros(500), np.zeros(500))], 0.01)
        is None
    )


def test_rounding_of_heavy_noise_is_not_taken_for_sensitivity():
    noise = np.random.default_rng(0).normal(0, 100, (1, 200_000)).astype(np.float32)
    update = np.full(noise.shape, 1 / noise.size, np.float32)
    assert measure_sensitivity(noise + update, noise, 1).interval.low <= 1
    assert measure_sensitivity(noise + 100 * update, noise, 1).interval.low > 90
