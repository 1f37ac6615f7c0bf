import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st

from fedmm_audit.secure_sum import shamir


@settings(derandomize=True, database=None, deadline=None)
@given(
    secret=st.binary(min_size=32, max_size=32),
    holders=st.lists(st.integers(0, 65_534), min_size=1, max_size=40, unique=True),
    surplus=st.integers(0, 39),
)
@example(secret=b"\xff" * 32, holders=[0, 1, 2], surplus=1)
def test_the_threshold_recovers_and_one_fewer_does_not(secret, holders, surplus):
    threshold = max(1, len(holders) - surplus)
    shares = shamir.split_secret(secret, sorted(holders), threshold)
    assert shamir.recover_secret({h: shares[h] for h in holders[-threshold:]}, threshold) == secret

    too_few = {h: shares[h] for h in holders[: threshold - 1]}
    with pytest.raises(ValueError, match="needs"):
        shamir.recover_secret(too_few, threshold)
    if too_few:
        assert shamir.recover_secret(too_few, threshold - 1) != secret


def test_no_share_repeats_or_is_the_secret():
    shares = [s for _ in range(2) for s in shamir.split_secret(bytes(32), range(5), 2).values()]
    assert len({bytes(shamir.SHARE_BYTES), *shares}) == 11


def test_the_modulus_passes_fermats_test():
    assert all(pow(base, shamir.PRIME - 1, shamir.PRIME) == 1 for base in (2, 3, 5, 7))
