"""The checksums of array files and vocabularies."""

import json
from functools import partial

import numpy as np
import pytest
from safetensors.numpy import load_file, save

from tavae_dist.data.vocabulary import SPECIAL_TOKENS, Vocabulary
from tavae_dist.errors import CorruptFileError
from tavae_dist.integrity import (
    find_corruption,
    read_npz,
    verify_safetensors,
    write_npy,
    write_safetensors,
)

ARRAY = np.arange(1, 13, dtype=np.float32).reshape(3, 4)


def iterate_bit_flips(path):
    """Flip one bit of each byte of `path` in turn."""
    content = path.read_bytes()
    for index in range(len(content)):
        flipped_byte = bytes([content[index] ^ (1 << index % 8)])
        path.write_bytes(content[:index] + flipped_byte + content[index + 1 :])
        yield index


def test_no_bit_flip_changes_a_verified_safetensors_file(tmp_path):
    path = tmp_path / "weights.safetensors"
    write_safetensors(path, partial(save, {"weight": ARRAY}), {"step": 3})
    assert verify_safetensors(path) == {"step": 3}
    key_start = path.read_bytes().index(b"crc32")
    undetected_indices = {index for index in iterate_bit_flips(path) if not find_corruption(path)}
    # A flip in the checksum's key gives an intact file without a checksum.
    assert undetected_indices <= set(range(key_start, key_start + len("crc32")))


def test_safetensors_file_without_checksum_opens_unless_truncated(tmp_path):
    path = tmp_path / "weights.safetensors"
    path.write_bytes(save({"weight": ARRAY}, {"tavae": json.dumps({"step": 3})}))
    assert verify_safetensors(path) == {"step": 3}
    np.testing.assert_array_equal(load_file(path)["weight"], ARRAY)
    path.write_bytes(path.read_bytes()[:-1])
    with pytest.raises(CorruptFileError, match=r"weights\.safetensors is corrupt"):
        verify_safetensors(path)


def test_no_bit_flip_changes_an_array_read_from_npz(tmp_path):
    path = tmp_path / "arrays.npz"
    np.savez_compressed(path, weight=ARRAY)
    error_count = 0
    for _ in iterate_bit_flips(path):
        try:
            np.testing.assert_array_equal(read_npz(path, "weight")[0], ARRAY)
        except CorruptFileError:
            error_count += 1
    assert error_count > 100


@pytest.mark.parametrize("array", [ARRAY, np.empty(0, np.int32)], ids=["matrix", "empty"])
def test_write_npy_matches_numpy(array, tmp_path):
    write_npy(tmp_path / "actual.npy", array)
    np.save(tmp_path / "expected.npy", array)
    assert (tmp_path / "actual.npy").read_bytes() == (tmp_path / "expected.npy").read_bytes()


def test_changed_word_in_vocabulary_is_detected(tmp_path):
    path = tmp_path / "vocabulary.json"
    Vocabulary([*SPECIAL_TOKENS, "cat"], [4]).save(path)
    path.write_text(path.read_text().replace("cat", "cut"))
    with pytest.raises(CorruptFileError, match="checksum"):
        Vocabulary.load(path)
