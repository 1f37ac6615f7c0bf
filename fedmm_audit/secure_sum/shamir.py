"""Shamir's secret sharing of 256-bit keys, over a prime field."""

import math
import secrets
from collections.abc import Iterable, Mapping
from itertools import islice

SECRET_BYTES = 32
SHARE_BYTES = 33
PRIME = 2**256 + 297  # the first above 2^256, so that every key is a field element


def split_secret(secret: bytes, holders: Iterable[int], threshold: int) -> dict[int, bytes]:
    """A share for each holder, numbered from 0. Any `threshold` of them recover `secret`."""
    coefficients = [secrets.randbelow(PRIME) for _ in range(threshold - 1)]
    coefficients.append(int.from_bytes(secret))
    shares = {}
    for holder in holders:
        point, value = holder + 1, 0  # the secret itself lies at zero
        for coefficient in coefficients:
            value = value * point + coefficient
        shares[holder] = (value % PRIME).to_bytes(SHARE_BYTES)
    return shares


def recover_secret(shares: Mapping[int, bytes], threshold: int) -> bytes:
    """Interpolate the secret. Fewer than `threshold` shares raise `ValueError`."""
    if len(shares) < threshold:
        raise ValueError(f"Recovery needs {threshold} shares, got {len(shares)}.")
    holders = list(islice(shares, threshold))
    # Lagrange's terms are summed as one fraction, because inversion is the costly step.
    numerator, denominator = 0, 1
    for holder in holders:
        others = [other for other in holders if other != holder]
        term_numerator = int.from_bytes(shares[holder]) * math.prod([other + 1 for other in others])
        term_denominator = math.prod([other - holder for other in others])
        numerator = (numerator * term_denominator + term_numerator * denominator) % PRIME
        denominator = denominator * term_denominator % PRIME
    return (numerator * pow(denominator, -1, PRIME) % PRIME).to_bytes(SECRET_BYTES)
