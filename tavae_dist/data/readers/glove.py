"""Reader of pretrained word vectors in GloVe's text format."""

from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from tavae_dist.data.readers.text import TextFile
from tavae_dist.data.vocabulary import Vocabulary
from tavae_dist.errors import InputError


def read_glove(path: Path, vocabulary: Vocabulary) -> NDArray[np.float32]:
    """Return vectors of shape (vocabulary_size, embedding_size), with NaN for missing words."""
    vector_by_word_id: dict[int, NDArray[np.float32]] = {}
    embedding_size = 0  # set from the first vector in the file
    for line_number, line in enumerate(TextFile(path, "utf-8").read_lines(), 1):
        word, _, vector_text = line.partition(" ")
        if embedding_size and word not in vocabulary.ids:
            continue
        fields = vector_text.split()
        if not embedding_size and len(fields) < 2:  # a blank line, or word2vec's header line
            continue
        embedding_size = embedding_size or len(fields)
        # A line with extra fields has a word that contains spaces, as in glove.840B.
        if word not in vocabulary.ids or len(fields) > embedding_size:
            continue
        try:
            vector = np.array(fields, np.float32)
        except ValueError:
            vector = np.empty(0, np.float32)
        if len(vector) != embedding_size or not np.isfinite(vector).all():
            raise InputError(
                f"data.glove: {path}, line {line_number}: "
                f"expected a word followed by {embedding_size} finite numbers."
            )
        vector_by_word_id.setdefault(vocabulary.ids[word], vector)
    if not vector_by_word_id:
        raise InputError(f"data.glove: {path} contains no word of the corpus's vocabulary.")
    vectors = np.full((len(vocabulary), embedding_size), np.nan, np.float32)
    vectors[list(vector_by_word_id)] = list(vector_by_word_id.values())
    return vectors
