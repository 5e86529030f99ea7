"""Construction of a corpus from documents. The vocabularies depend only on the training split."""

from collections.abc import Iterable
from contextlib import suppress
from functools import partial

import numpy as np
from numpy.typing import NDArray

from tavae_dist.config.schema import DataConfig
from tavae_dist.data.corpus import NO_LABEL, SPLITS, Corpus, IntArray, Split
from tavae_dist.data.prepare.splitting import (
    TRAIN_INDEX,
    assign_missing_splits,
    compute_membership,
    find_unique_values,
)
from tavae_dist.data.prepare.stop_words import load_stop_words
from tavae_dist.data.prepare.stream import TokenStream, build_token_stream
from tavae_dist.data.prepare.topic_words import select_topic_word_ids
from tavae_dist.data.readers.documents import Document
from tavae_dist.data.vocabulary import SPECIAL_TOKENS, UNKNOWN, Vocabulary
from tavae_dist.errors import InputError

MIN_SENTENCE_COUNT = 20


def build_corpus(
    documents: Iterable[Document], config: DataConfig, keep_texts: bool = False
) -> Corpus:
    """Tokenize `documents`, create any missing split, and build the vocabularies.

    With `keep_texts`, the splits also have `texts`.
    """
    stream = build_token_stream(documents, config, keep_texts)
    if TRAIN_INDEX not in stream.splits:  # a split column has only validation and test rows
        stream.splits[stream.splits == SPLITS.index("valid")] = TRAIN_INDEX
    distinct_count = len(find_unique_values(stream.hashes[stream.splits == TRAIN_INDEX]))
    if distinct_count < MIN_SENTENCE_COUNT:
        raise InputError(
            f"The corpus has {distinct_count} distinct training sentences, but needs at least "
            f"{MIN_SENTENCE_COUNT}. Put one sentence on each line or row."
        )

    select_words = partial(_select_words, stream.words, config)
    counts = assign_missing_splits(stream, config, select_words)
    ranking = sorted(
        (-int(counts[index]), stream.words[index], index)
        for index in np.flatnonzero(select_words(counts)).tolist()
    )
    word_counts = {word: -negative_count for negative_count, word, _ in ranking}
    word_ids = np.full(len(counts), UNKNOWN, np.int32)
    word_ids[[index for _, _, index in ranking]] = len(SPECIAL_TOKENS) + np.arange(len(ranking))
    vocabulary = Vocabulary([*SPECIAL_TOKENS, *word_counts], topic_word_ids=[])
    label_names = sorted(name for name in stream.label_names if name is not None)
    splits = _build_splits(stream, word_ids, label_names)
    del stream, select_words  # reduces peak memory

    stop_words, language = load_stop_words(word_counts, config)
    topic_word_ids = select_topic_word_ids(splits["train"], vocabulary, config, stop_words)
    return Corpus(
        Vocabulary(vocabulary.words, topic_word_ids), splits, label_names, language=language
    )


def _select_words(words: list[str], config: DataConfig, counts: IntArray) -> NDArray[np.bool]:
    """Return whether each of `words` is in the vocabulary. Ties are broken alphabetically."""
    is_selected = counts >= config.min_count
    with suppress(ValueError):
        is_selected[words.index(SPECIAL_TOKENS[UNKNOWN])] = False
    if is_selected.sum() > config.max_words:
        min_count = np.sort(counts[is_selected])[-config.max_words]
        tied_indices = np.flatnonzero(is_selected & (counts == min_count)).tolist()
        is_selected &= counts > min_count
        remaining_count = config.max_words - is_selected.sum()
        is_selected[sorted(tied_indices, key=words.__getitem__)[:remaining_count]] = True
    return is_selected


def _build_splits(
    stream: TokenStream, word_ids: IntArray, label_names: list[str]
) -> dict[str, Split]:
    """Partition `stream` by split, and map its ids through `word_ids` and to `label_names`."""
    label_id_by_name = {name: label_id for label_id, name in enumerate(label_names)}
    label_ids = np.array(
        [label_id_by_name.get(name or "", NO_LABEL) for name in stream.label_names], np.int32
    )
    train_hashes = stream.hashes[stream.splits == TRAIN_INDEX]
    splits = {}
    for split_index, name in enumerate(SPLITS):
        is_in_split = stream.splits == split_index
        offsets = np.concatenate([[0], np.cumsum(stream.lengths[is_in_split], dtype=np.int64)])
        tokens = np.empty(offsets[-1], np.int32)
        start = 0
        for chunk in stream.iterate_tokens(is_in_split):
            tokens[start : start + len(chunk)] = word_ids[chunk]
            start += len(chunk)
        overlap_count = 0
        if split_index != TRAIN_INDEX:
            overlap_count = int(compute_membership(stream.hashes[is_in_split], train_hashes).sum())
        document_offsets = None
        if not stream.is_document_start.all():
            is_boundary = np.append(stream.is_document_start[is_in_split], True)
            document_offsets = np.flatnonzero(is_boundary)
        splits[name] = Split(
            tokens,
            offsets,
            labels=label_ids[stream.labels[is_in_split]],
            truncated_count=int(np.count_nonzero(stream.truncated_word_counts[is_in_split])),
            truncated_word_count=int(stream.truncated_word_counts[is_in_split].sum()),
            train_overlap_count=overlap_count,
            document_offsets=document_offsets,
            texts=None if stream.texts is None else stream.texts[is_in_split],
        )
    return splits
