import numpy as np
from scipy import stats

from fedmm_audit.streams import derive_rng, standard_normal


def test_noise_is_gaussian_and_its_halves_are_independent():
    noise = standard_normal(derive_rng(0, "test"), 400_001).numpy()
    assert len(noise) == 400_001
    assert stats.kstest(noise, "norm").pvalue > 0.01
    assert abs(stats.kurtosis(noise)) < 0.03
    # These share a radius and an angle.
    sines, cosines = noise[:200_000], noise[200_001:]
    for power in (1, 2):
        assert abs(np.corrcoef(sines**power, cosines**power)[0, 1]) < 0.01
