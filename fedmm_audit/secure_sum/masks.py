"""Masks: agreeing on their keys, expanding them, and adding them to vectors."""

from collections import defaultdict
from collections.abc import Sequence
from time import perf_counter
from typing import NamedTuple

import numpy as np
from cryptography.hazmat.primitives.asymmetric.x25519 import X25519PrivateKey, X25519PublicKey
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes
from cryptography.hazmat.primitives.hashes import SHA256
from cryptography.hazmat.primitives.kdf.hkdf import HKDF

from fedmm_audit.secure_sum.encoding import Words

KEY_BYTES = 32
_BLOCK_SIZE = 2**15  # values expanded at a time, so that a mask never leaves the cache
_MAX_OPEN_STREAMS = 4096  # caps the memory of cipher states on a dense graph


class Mask(NamedTuple):
    """The AES-256 counter stream of `key`, to be added or subtracted."""

    key: bytes
    subtract: bool = False


def derive_shared_key(private_key: X25519PrivateKey, peer_key: bytes, purpose: bytes) -> bytes:
    """Derive a key by X25519 agreement and HKDF, with `purpose` as the context."""
    secret = private_key.exchange(X25519PublicKey.from_public_bytes(peer_key))
    return HKDF(SHA256(), KEY_BYTES, salt=None, info=purpose).derive(secret)


def derive_pairwise_mask(
    private_key: X25519PrivateKey, peer_key: bytes, client: int, peer: int, binding: bytes
) -> Mask:
    """Derive the mask of `client` for `peer`. The peer's has the opposite sign, so they cancel."""
    return Mask(
        derive_shared_key(private_key, peer_key, b"pairwise mask" + binding), subtract=client > peer
    )


def apply_masks(rows: Words, masks_by_row: Sequence[Sequence[Mask]]) -> float:
    """Apply each row's masks to it in place.

    A key that several rows use is expanded once. Returns the seconds that this saved, which
    rows on separate machines would have spent.
    """
    operations_by_key: defaultdict[bytes, list[tuple[int, np.ufunc]]] = defaultdict(list)
    for row, masks in enumerate(masks_by_row):
        for mask in masks:
            operations_by_key[mask.key].append((row, np.subtract if mask.subtract else np.add))
    key_operations = list(operations_by_key.items())
    batches = range(0, len(key_operations), _MAX_OPEN_STREAMS)
    return sum(
        _apply_key_streams(rows, key_operations[start : start + _MAX_OPEN_STREAMS])
        for start in batches
    )


def _apply_key_streams(
    rows: Words, key_operations: list[tuple[bytes, list[tuple[int, np.ufunc]]]]
) -> float:
    # Encrypting zeros with GCM gives the CTR stream that starts at counter 2. OpenSSL's GCM uses
    # wider AES instructions than its CTR, and is over twice as fast where the CPU has them.
    # A key makes one stream only, so the nonce is fixed.
    mode = modes.GCM(bytes(12))
    streams = [
        (Cipher(algorithms.AES(key), mode).encryptor(), operations)
        for key, operations in key_operations
    ]
    buffer = bytearray(4 * _BLOCK_SIZE + 16)  # `update_into` requires an extra cipher block
    saved_seconds = 0.0
    for start in range(0, rows.shape[1], _BLOCK_SIZE):
        blocks = list(rows[:, start : start + _BLOCK_SIZE])
        zeros = bytes(blocks[0].nbytes)
        mask = np.frombuffer(buffer, "<u4", blocks[0].size)
        for stream, operations in streams:
            start_time = perf_counter()
            stream.update_into(zeros, buffer)
            saved_seconds += (perf_counter() - start_time) * (len(operations) - 1)
            for row, operation in operations:
                operation(blocks[row], mask, blocks[row])
    return saved_seconds
