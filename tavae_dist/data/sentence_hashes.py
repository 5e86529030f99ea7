"""64-bit hashes that identify sentences regardless of case, punctuation and spacing.

An export stores them, so any change to their values needs a new file name there.
"""

import hashlib
from collections.abc import Iterable, Iterator
from itertools import pairwise
from pathlib import Path

import numpy as np
import regex
from numpy.typing import NDArray

from tavae_dist.data.corpus import Split
from tavae_dist.data.normalization import normalize_unicode
from tavae_dist.data.vocabulary import SPECIAL_TOKENS, UNKNOWN, Vocabulary
from tavae_dist.files import open_atomic
from tavae_dist.integrity import read_npz

HashArray = NDArray[np.int64]

# Without spaces, "don't" and the tokens "do n't" are equal. \p{So} includes the emoji.
_IGNORED = regex.compile(rf"{SPECIAL_TOKENS[UNKNOWN]}|[^\p{{L}}\p{{M}}\p{{N}}\p{{So}}]")
_SENTENCES_PER_CHUNK = 10_000


def hash_texts(texts: Iterable[str]) -> HashArray:
    """Return the hash of each text. All texts without words have the hash of the empty string."""
    return _hash_keys(map(_normalize_text, texts))


def hash_split(split: Split, vocabulary: Vocabulary) -> HashArray:
    """Return the sorted, distinct hashes of `split.texts`, or else of its known words."""
    if split.texts is not None:
        return np.unique(hash_texts(split.texts))
    return np.unique(_hash_keys(_join_normalized_words(split, vocabulary)))


def save_hashes(hashes: HashArray, path: Path) -> None:
    with open_atomic(path) as file:
        np.savez(file, hashes=hashes)


def load_hashes(path: Path) -> HashArray:
    """Return the array of `save_hashes`, or raise `CorruptFileError`."""
    (hashes,) = read_npz(path, "hashes")
    return hashes


def _normalize_text(text: str) -> str:
    return _IGNORED.sub("", normalize_unicode(text).casefold())


def _join_normalized_words(split: Split, vocabulary: Vocabulary) -> Iterator[str]:
    """Yield `_normalize_text` of each sentence. Each distinct word is normalized only once."""
    normalized_words = np.array(list(map(_normalize_text, vocabulary.words)), object)
    for first_index in range(0, len(split), _SENTENCES_PER_CHUNK):
        offsets = split.offsets[first_index : first_index + _SENTENCES_PER_CHUNK + 1]
        words = normalized_words[split.tokens[offsets[0] : offsets[-1]]].tolist()
        for start, end in pairwise((offsets - offsets[0]).tolist()):
            yield "".join(words[start:end])


def _hash_keys(keys: Iterable[str]) -> HashArray:
    digests = b"".join(hashlib.blake2b(key.encode(), digest_size=8).digest() for key in keys)
    return np.frombuffer(digests, "<i8")
