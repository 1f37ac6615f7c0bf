import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from fedmm_audit.errors import InputError, RunError
from fedmm_audit.secure_sum import FixedPoint
from fedmm_audit.secure_sum.encoding import MAX_CLIENTS


@settings(derandomize=True, database=None, deadline=None)
@given(
    limit=st.floats(1e-6, 1e6),
    clients=st.integers(1, MAX_CLIENTS),
    values=st.lists(st.floats(-2e6, 2e6), max_size=20),
)
def test_a_value_decodes_to_the_nearest_level_in_range(limit, clients, values):
    encoding = FixedPoint(limit, clients)
    words, saturated = encoding.encode(values)
    error = encoding.decode(words) - np.clip(values, -limit, limit)
    assert np.all(np.abs(error) <= encoding.step * 0.500001)
    assert np.linalg.norm(error) <= encoding.max_rounding_norm(len(values)) * 1.000002
    assert saturated == sum(abs(value) > limit for value in values)


@pytest.mark.parametrize("dtype", [np.float32, np.float64])
@pytest.mark.parametrize("clients", [1, 2, 3, 10, 128, 1000, MAX_CLIENTS])
def test_a_cohort_at_the_extremes_cannot_overflow(clients, dtype):
    encoding = FixedPoint(60_000.0, clients)
    words, _ = encoding.encode(np.tile(np.array([6e4, -6e4, 3e38, -3e38], dtype), (clients, 1)))
    total = encoding.decode(words.sum(axis=0, dtype=np.uint32))
    np.testing.assert_allclose(total, clients * np.array([6e4, -6e4, 6e4, -6e4]), rtol=1e-12)
    assert (encoding.levels + 1) * clients > 2**31 - 1, "a finer step would also have fitted"


def test_zero_is_exact_and_signs_are_symmetric():
    words, _ = FixedPoint(8.0, 30).encode([0.0, -0.0, 0.3, -0.3])
    assert words[:2].tolist() == [0, 0]
    assert words[2:].sum(dtype=np.uint32) == 0


def test_saturation_is_counted_across_blocks_and_the_input_is_untouched():
    values = np.zeros((3, 50_000))
    values[0, 0], values[1, 7], values[2, -1] = 9, 8, -9
    before = values.copy()
    encoding = FixedPoint(8.0, 3)
    words, saturated = encoding.encode(values)
    assert saturated == 2
    np.testing.assert_allclose(encoding.decode(words), before.clip(-8, 8))
    np.testing.assert_array_equal(values, before)


@pytest.mark.parametrize("bad", [np.nan, np.inf, -np.inf])
def test_non_finite_values_are_rejected(bad):
    with pytest.raises(RunError, match="NaN or infinity"):
        FixedPoint(1.0, 2).encode([0.5, bad])


@pytest.mark.parametrize(
    ("limit", "clients", "message"),
    [(0, 2, "range"), (np.nan, 2, "range"), (1, 0, "clients"), (1, MAX_CLIENTS + 1, "16 of")],
)
def test_unusable_settings_are_rejected(limit, clients, message):
    with pytest.raises(InputError, match=message):
        FixedPoint(limit, clients)


def test_a_sum_in_a_wider_type_is_rejected():
    with pytest.raises(InputError, match="uint64"):
        FixedPoint(1.0, 2).decode(np.zeros(4, np.uint64))
