"""Array files, and the detection of their corruption.

A safetensors or .npz file contains its own CRC-32, so one atomic write replaces both the data and
the checksum. A corpus's .npy files are verified against its manifest instead.
"""

import json
import re
import zipfile
import zlib
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from tokenize import TokenError
from typing import Any

import numpy as np
from numpy.typing import NDArray
from safetensors import SafetensorError, safe_open

from tavae_dist.errors import CorruptFileError
from tavae_dist.files import hash_large_file, open_atomic

_CHUNK_SIZE = 2**20
_METADATA_KEY = "tavae"  # of the one safetensors metadata entry, which is a JSON object
_CHECKSUM_KEY = "crc32"
# The checksum's digits in the header, where the metadata is an escaped JSON string.
_CHECKSUM_PATTERN = re.compile(rb'\\"crc32\\": \\"([0-9a-f]{8})')
_HEADER_LENGTH_SIZE = 8  # a safetensors file starts with its header's length, as a uint64
_CHECKSUM_MISMATCH = "its checksum does not match"
# What safetensors, zipfile and NumPy raise for malformed input. zipfile raises RuntimeError for
# unsupported flags and compression methods.
_PARSE_ERRORS = (
    SafetensorError,
    zipfile.BadZipFile,
    zlib.error,
    EOFError,
    KeyError,
    RuntimeError,
    SyntaxError,
    TokenError,
    TypeError,
    ValueError,
)


@contextmanager
def _translate_parse_errors(path: Path) -> Iterator[None]:
    """Raise `CorruptFileError` if `path` is missing, or if the block fails to parse it."""
    if not path.exists():
        raise CorruptFileError(f"{path} is missing.")
    try:
        yield
    except _PARSE_ERRORS as error:
        raise CorruptFileError(f"{path} is corrupt ({error}).") from None


def write_safetensors(
    path: Path, serialize: Callable[[dict[str, str]], bytes], metadata: Mapping[str, Any]
) -> None:
    """Write `serialize(header_metadata)`, with `metadata` and a checksum in its header.

    The checksum is the CRC-32 of every byte of the file except its own eight digits.
    """
    content = serialize({_METADATA_KEY: json.dumps({_CHECKSUM_KEY: "0" * 8, **metadata})})
    match = _CHECKSUM_PATTERN.search(content)
    assert match
    prefix, suffix = content[: match.start(1)], memoryview(content)[match.end(1) :]
    with open_atomic(path) as file:
        file.write(b"%s%08x" % (prefix, zlib.crc32(suffix, zlib.crc32(prefix))))
        file.write(suffix)


def verify_safetensors(path: Path) -> dict[str, Any]:
    """Return the file's metadata, or raise `CorruptFileError`.

    Of a file without a checksum, only the header and the size are verified.
    """
    with _translate_parse_errors(path), path.open("rb") as file:
        with safe_open(path, "numpy") as tensor_file:
            metadata: dict[str, Any] = json.loads(tensor_file.metadata()[_METADATA_KEY])
        if metadata.pop(_CHECKSUM_KEY, None) is None:
            return metadata
        header = file.read(_HEADER_LENGTH_SIZE)
        header += file.read(int.from_bytes(header, "little"))
        if not (match := _CHECKSUM_PATTERN.search(header)):
            raise ValueError(_CHECKSUM_MISMATCH)
        checksum = zlib.crc32(header[: match.start(1)] + header[match.end(1) :])
        while chunk := file.read(_CHUNK_SIZE):
            checksum = zlib.crc32(chunk, checksum)
        if checksum != int(match[1], 16):
            raise ValueError(_CHECKSUM_MISMATCH)
    return metadata


def verify_npz(path: Path) -> dict[str, int]:
    """Return the CRC-32 of each array's uncompressed file, or raise `CorruptFileError`."""
    with _translate_parse_errors(path), path.open("rb") as file:
        try:
            with zipfile.ZipFile(file) as archive:
                # Zeros in the end record give an archive without members.
                if not archive.filelist or archive.testzip():
                    raise ValueError(_CHECKSUM_MISMATCH)
                return {member.filename: member.CRC for member in archive.filelist}
        except OSError as error:  # a corrupt offset makes zipfile seek to a negative position
            raise ValueError(error) from None


def read_npz(path: Path, *names: str) -> list[NDArray[Any]]:
    """Return the arrays `names` of a .npz file, or raise `CorruptFileError`."""
    verify_npz(path)
    with _translate_parse_errors(path), np.load(path) as arrays:
        return [arrays[name] for name in names]


def write_npy(path: Path, array: NDArray[Any]) -> None:
    """Write a C-contiguous array. `np.save` would report a full disk without its errno."""
    with open_atomic(path) as file:
        np.lib.format.write_array_header_1_0(file, np.lib.format.header_data_from_array_1_0(array))
        file.write(array.data)


def map_npy(path: Path) -> "np.memmap[Any, Any]":
    """Memory-map a .npy file. Raise `CorruptFileError` if its header or its size is invalid."""
    with _translate_parse_errors(path):
        return np.lib.format.open_memmap(path, "r")


def hash_npy(path: Path) -> str:
    """Return the SHA-256 of the array's data. A process reads an unchanged file only once."""
    # Hashing the memory map would make the whole file resident.
    return hash_large_file(path, map_npy(path).offset)


def verify_array_file(path: Path) -> None:
    """Raise `CorruptFileError` if `path` is missing, or is a corrupt .npz or .safetensors file."""
    with _translate_parse_errors(path):
        if path.suffix == ".npz":
            verify_npz(path)
        elif path.suffix == ".safetensors":
            verify_safetensors(path)


def find_corruption(
    path: Path, verify: Callable[[Path], object] = verify_array_file
) -> CorruptFileError | None:
    """Return the error of `verify(path)`, or None if `path` is intact."""
    try:
        verify(path)
    except CorruptFileError as error:
        return error
    return None
