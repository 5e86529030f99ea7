"""Conversion of a split to a padded array."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from tavae_dist.data.corpus import Split
from tavae_dist.data.vocabulary import END, PAD, START


@given(st.lists(st.lists(st.integers(4, 9)), min_size=1), st.none() | st.integers(0, 3), st.data())
def test_padded_rows_have_start_words_end_and_padding(sentences, extra_length, data):
    indices = data.draw(st.lists(st.integers(0, len(sentences) - 1), min_size=1))
    selected = [sentences[index] for index in indices]
    sequence_length = max(map(len, selected)) + 1 + (extra_length or 0)
    split = Split.from_sentences([np.array(words, int) for words in sentences])
    rows = split.to_padded_array(
        np.array(indices), None if extra_length is None else sequence_length
    )
    assert rows.dtype == np.int64
    assert rows.tolist() == [
        [START, *words, END, *[PAD] * (sequence_length - len(words) - 1)] for words in selected
    ]


def test_to_padded_array_rejects_sequence_length_that_would_truncate():
    with pytest.raises(ValueError, match="sequence_length=3, but the longest sentence needs 4"):
        Split.from_sentences([np.array([4, 5, 6])]).to_padded_array(np.array([0]), 3)
