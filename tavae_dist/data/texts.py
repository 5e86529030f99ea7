"""The original text of a prepared corpus's sentences, which only a pretrained decoder needs.

It is an optional file in the corpus's directory, with a fingerprint of its own.
"""

import hashlib
from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tavae_dist.data.corpus import SPLITS, Corpus
from tavae_dist.errors import CorruptFileError
from tavae_dist.files import hash_json, open_atomic
from tavae_dist.integrity import read_npz

TEXTS_FILE = "texts.npz"  # for each split, its texts as the bytes of UTF-8 lines


def save_texts(corpus: Corpus, path: Path) -> None:
    arrays: dict[str, Any] = {}
    for name, split in corpus.splits.items():
        assert split.texts is not None
        arrays[name] = np.frombuffer("\n".join(split.texts).encode(), np.uint8)
    with open_atomic(path) as file:
        np.savez(file, **arrays)


def read_text_fingerprint(path: Path) -> str:
    """Return the hash of the texts in `path`, or raise `CorruptFileError`."""
    return _compute_fingerprint(read_npz(path, *SPLITS))


def load_texts(corpus: Corpus, fingerprint: str) -> Corpus:
    """Return `corpus` with `Split.texts`. Raise `CorruptFileError` unless they match the hash."""
    assert corpus.directory
    path = corpus.directory / TEXTS_FILE
    arrays = read_npz(path, *SPLITS)
    if _compute_fingerprint(arrays) != fingerprint:
        raise CorruptFileError(f"{path} does not have the texts that the run was trained on.")
    splits = {
        name: replace(
            corpus.splits[name], texts=np.array(str(array.data, "utf-8").split("\n"), object)
        )
        for name, array in zip(SPLITS, arrays, strict=True)
    }
    return replace(corpus, splits=splits, text_fingerprint=fingerprint)


def _compute_fingerprint(arrays: list[NDArray[np.uint8]]) -> str:
    return hash_json([hashlib.sha256(array).hexdigest() for array in arrays])[:16]
