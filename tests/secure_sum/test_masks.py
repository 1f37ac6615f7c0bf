import numpy as np
from cryptography.hazmat.primitives.ciphers import Cipher, algorithms, modes

from fedmm_audit.secure_sum.masks import Mask, apply_masks


def generate_ctr_stream(key, size):
    encryptor = Cipher(algorithms.AES256(key), modes.CTR((2).to_bytes(16))).encryptor()
    return np.frombuffer(encryptor.update(bytes(4 * size)), "<u4")


def test_each_row_gets_the_plain_aes_ctr_stream_of_each_of_its_keys():
    shared, unshared, size = b"s" * 32, b"s" * 31 + b"o", 100_003
    rows = np.full((3, size), 7, np.uint32)
    saved_seconds = apply_masks(
        rows, [[Mask(shared), Mask(unshared)], [Mask(shared, subtract=True)], []]
    )
    np.testing.assert_array_equal(
        rows[0], 7 + generate_ctr_stream(shared, size) + generate_ctr_stream(unshared, size)
    )
    np.testing.assert_array_equal(rows[1], 7 - generate_ctr_stream(shared, size))
    assert np.all(rows[2] == 7)
    assert saved_seconds > 0


def test_many_unshared_keys_are_all_applied_and_save_nothing():
    keys = [number.to_bytes(32) for number in range(5000)]
    row = np.zeros((1, 3), np.uint32)
    assert apply_masks(row, [[Mask(key) for key in keys]]) == 0
    np.testing.assert_array_equal(row[0], sum(generate_ctr_stream(key, 3) for key in keys))
