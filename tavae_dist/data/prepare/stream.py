"""Tokenization of all documents into flat integer arrays. Per-token operations run in Arrow."""

import hashlib
import itertools
import logging
import time
from array import array
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from functools import cache
from operator import itemgetter
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from tavae_dist.config.schema import DataConfig
from tavae_dist.data.corpus import SPLITS, IntArray, TextArray
from tavae_dist.data.prepare.sentence_splitter import split_sentences
from tavae_dist.data.prepare.text_alignment import clean_text, slice_text
from tavae_dist.data.readers.documents import Document
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.errors import InputError

log = logging.getLogger(__name__)

MAX_LABELS = 100_000
MAX_DISTINCT_WORDS = 5_000_000
_CHARACTERS_PER_CHUNK = 8_000_000
# Tokens are processed in chunks, since NumPy temporaries for a whole corpus would take gigabytes.
_SENTENCES_PER_CHUNK = 10_000
_LOG_INTERVAL_SECONDS = 10
# A longer document, such as a book, is divided, so that its parts can be in different splits.
_MAX_DOCUMENT_SENTENCE_COUNT = 1000
# The `array` type code of each array of a TokenStream: int32, int64 or int8.
_TYPE_CODES = {
    "tokens": "i",
    "lengths": "i",
    "labels": "i",
    "hashes": "q",
    "splits": "b",
    "truncated_word_counts": "i",
    "is_document_start": "b",
}


@dataclass
class TokenStream:
    """The sentences of all splits in input order, before the vocabulary is selected.

    Words and labels are numbered in order of first occurrence. `tokens` has shape (token_count,),
    and every other array has shape (sentence_count,).
    """

    words: list[str]
    label_names: list[str | None]
    tokens: IntArray  # indices into `words`
    lengths: IntArray
    labels: IntArray  # indices into `label_names`
    hashes: IntArray  # of each sentence's tokens, salted with data.split_seed
    splits: IntArray  # indices into SPLITS
    truncated_word_counts: IntArray  # the words removed by data.max_length
    is_document_start: IntArray  # 0 or 1
    texts: TextArray | None  # each sentence as written, if it was requested

    def iterate_chunks(self) -> Iterator[tuple[slice, IntArray]]:
        """Yield consecutive ranges of sentences, each with its tokens."""
        token_start = 0
        for start in range(0, len(self.lengths), _SENTENCES_PER_CHUNK):
            sentences = slice(start, start + _SENTENCES_PER_CHUNK)
            token_end = token_start + int(self.lengths[sentences].sum())
            yield sentences, self.tokens[token_start:token_end]
            token_start = token_end

    def iterate_tokens(self, is_selected: NDArray[np.bool]) -> Iterator[IntArray]:
        """Yield, in chunks, the tokens of the sentences with `is_selected` (sentence_count,)."""
        for sentences, tokens in self.iterate_chunks():
            if is_selected[sentences].any():
                yield tokens[np.repeat(is_selected[sentences], self.lengths[sentences])]

    def count_words(self, is_selected: NDArray[np.bool]) -> IntArray:
        """Return the count of each of `words` in the selected sentences."""
        counts = np.zeros(len(self.words), np.int64)
        for tokens in self.iterate_tokens(is_selected):
            counts += np.bincount(tokens, minlength=len(counts))
        return counts


@dataclass
class _TextChunk:
    """Consecutive documents. The lists other than `texts` have one element per document."""

    texts: list[str] = field(default_factory=list)
    text_counts: list[int] = field(default_factory=list)
    label_ids: list[int] = field(default_factory=list)
    split_indices: list[int] = field(default_factory=list)


class _TokenizedChunk(NamedTuple):
    words: list[str]  # the distinct words of this chunk
    tokens: IntArray  # indices into `words`
    sentence_arrays: dict[str, NDArray[Any]]  # by TokenStream field name
    segmented_text_count: int  # texts that were split into several sentences
    sentence_texts: list[str]  # empty unless they were requested


def build_token_stream(
    documents: Iterable[Document], config: DataConfig, keep_texts: bool = False
) -> TokenStream:
    # Looking up a new key assigns it the next id.
    word_ids: defaultdict[str, int] = defaultdict(itertools.count().__next__)
    label_ids: defaultdict[str | None, int] = defaultdict(itertools.count().__next__)
    # These buffers grow in place. Concatenating per-chunk arrays would double the peak memory.
    buffers = {name: array(type_code) for name, type_code in _TYPE_CODES.items()}
    segmented_text_count = 0
    sentence_texts: list[str] = []
    last_log_time = time.monotonic()
    for text_chunk in _group_into_chunks(documents, label_ids):
        chunk = _tokenize_chunk(text_chunk, config, keep_texts)
        stream_word_ids = np.fromiter(map(word_ids.__getitem__, chunk.words), np.int32)
        chunk_arrays = {"tokens": stream_word_ids[chunk.tokens], **chunk.sentence_arrays}
        for name, values in chunk_arrays.items():
            buffers[name].frombytes(values.astype(_TYPE_CODES[name]).tobytes())
        segmented_text_count += chunk.segmented_text_count
        sentence_texts += chunk.sentence_texts
        _check_size_limits(len(label_ids), len(word_ids))
        if time.monotonic() - last_log_time > _LOG_INTERVAL_SECONDS:
            last_log_time = time.monotonic()
            log.info("  %s words read", f"{len(buffers['tokens']):,}")
    if segmented_text_count:
        log.info(
            "%d texts longer than data.max_length=%d words were split into sentences.",
            segmented_text_count,
            config.max_length,
        )
    arrays = {name: np.asarray(buffer) for name, buffer in buffers.items()}
    texts = np.array(sentence_texts, object) if keep_texts else None
    return TokenStream(list(word_ids), list(label_ids), texts=texts, **arrays)


def _group_into_chunks(
    documents: Iterable[Document], label_ids: defaultdict[str | None, int]
) -> Iterator[_TextChunk]:
    """Yield chunks of about _CHARACTERS_PER_CHUNK characters, and add new labels to `label_ids`."""
    chunk = _TextChunk()
    character_count = 0
    for texts, label, split_name in documents:
        chunk.texts += texts
        chunk.text_counts.append(len(texts))
        chunk.label_ids.append(label_ids[label])
        chunk.split_indices.append(SPLITS.index(split_name))
        for text in texts:
            character_count += len(text) + 1
        if character_count > _CHARACTERS_PER_CHUNK:
            yield chunk
            chunk = _TextChunk()
            character_count = 0
    if chunk.texts:
        yield chunk


def _tokenize_chunk(chunk: _TextChunk, config: DataConfig, keep_texts: bool) -> _TokenizedChunk:
    """Tokenize `chunk`, apply data.split_long and data.max_length, and drop empty sentences."""
    max_length = config.max_length
    tokenizer = Tokenizer.from_settings(config)
    word_ids: defaultdict[str, int] = defaultdict(itertools.count().__next__)

    @cache
    def encode(substring: str) -> list[int]:
        return list(map(word_ids.__getitem__, tokenizer.split_tokens(substring)))

    texts = tokenizer.repair_texts(chunk.texts)
    sentences = _tokenize_texts(texts, encode)
    text_indices: IntArray = np.arange(len(texts))  # by sentence
    segmented_text_count = 0
    is_too_long = _compute_lengths(sentences) > max_length
    if config.split_long and is_too_long.any():
        sentences, text_indices = _split_long_texts(texts, sentences, is_too_long, encode)
        segmented_text_count = int(is_too_long.sum())
        if config.preparation_version > 1:
            sentences, piece_counts = _divide_long_sentences(sentences, max_length)
            text_indices = text_indices.repeat(piece_counts)

    lengths = _compute_lengths(sentences)
    is_nonempty = lengths > 0
    lengths = lengths[is_nonempty]
    text_indices = text_indices[is_nonempty]
    document_indices = np.arange(len(chunk.text_counts)).repeat(chunk.text_counts)[text_indices]
    sentences = sentences.filter(is_nonempty)
    sentence_texts = []
    if keep_texts:
        spans = _compute_character_spans(sentences, word_ids, text_indices, max_length)
        sentence_texts = _extract_sentence_texts(texts, text_indices, spans, is_too_long, tokenizer)
    sentences = pc.list_slice(sentences, 0, max_length)
    positions = _compute_positions_in_groups(document_indices)
    if config.preparation_version > 1:
        positions %= _MAX_DOCUMENT_SENTENCE_COUNT
    tokens = sentences.flatten()
    words = pa.array(list(word_ids), pa.string())
    word_lists = pa.ListArray.from_arrays(sentences.offsets, words.take(tokens))
    return _TokenizedChunk(
        words=list(word_ids),
        tokens=tokens.to_numpy(),
        sentence_arrays={
            "lengths": lengths.clip(max=max_length),
            "labels": np.array(chunk.label_ids)[document_indices],
            "hashes": _hash_sentences(word_lists, config.split_seed),
            "splits": np.array(chunk.split_indices)[document_indices],
            "truncated_word_counts": (lengths - max_length).clip(min=0),
            "is_document_start": positions == 0,
        },
        segmented_text_count=segmented_text_count,
        sentence_texts=sentence_texts,
    )


def _compute_character_spans(
    sentences: pa.ListArray, words: Iterable[str], text_indices: IntArray, max_length: int
) -> IntArray:
    """Return the start and end of each sentence's first `max_length` tokens, (sentence_count, 2).

    Both count characters in the concatenated tokens of the text that the sentence is part of.
    """
    token_lengths = np.fromiter(map(len, words), np.int64)[sentences.flatten().to_numpy()]
    character_offsets = np.concatenate([[0], token_lengths.cumsum()])  # by token
    lengths = _compute_lengths(sentences)
    starts = lengths.cumsum() - lengths
    spans = character_offsets[np.stack([starts, starts + lengths.clip(max=max_length)], 1)]
    return spans - spans[np.searchsorted(text_indices, text_indices), :1]


def _extract_sentence_texts(
    texts: list[str],
    text_indices: IntArray,
    spans: IntArray,
    is_too_long: NDArray[np.bool],
    tokenizer: Tokenizer,
) -> list[str]:
    """Return the text of each sentence. Only a text with `is_too_long` was split or truncated."""
    sentence_texts = []
    sentences = zip(text_indices.tolist(), spans.tolist(), strict=True)
    for text_index, group in itertools.groupby(sentences, key=itemgetter(0)):
        if is_too_long[text_index]:
            sentence_texts += slice_text(texts[text_index], map(itemgetter(1), group), tokenizer)
        else:
            sentence_texts.append(clean_text(texts[text_index]))
    return sentence_texts


def _split_long_texts(
    texts: list[str],
    token_lists: pa.ListArray,
    is_too_long: NDArray[np.bool],
    encode: Callable[[str], list[int]],
) -> tuple[pa.ListArray, IntArray]:
    """Replace the tokens of each text with `is_too_long` by those of its sentences.

    Return the token lists, and the index in `texts` of each.
    """
    sentences_by_text = list(map(split_sentences, itertools.compress(texts, is_too_long)))
    sentences = _tokenize_texts(list(itertools.chain(*sentences_by_text)), encode)
    long_indices = np.flatnonzero(is_too_long).repeat(list(map(len, sentences_by_text)))
    text_indices = np.concatenate([np.flatnonzero(~is_too_long), long_indices])
    order = np.argsort(text_indices, kind="stable")
    unordered_lists = pa.concat_arrays([token_lists.filter(~is_too_long), sentences])
    return unordered_lists.take(order), text_indices[order]


def _compute_positions_in_groups(group_indices: IntArray) -> IntArray:
    """Number the elements of each group from 0: sorted [0, 0, 0, 2, 2] gives [0, 1, 2, 0, 1]."""
    return np.arange(len(group_indices)) - np.searchsorted(group_indices, group_indices)


def _divide_long_sentences(
    sentences: pa.ListArray, max_length: int
) -> tuple[pa.ListArray, IntArray]:
    """Divide each sentence into the fewest equal pieces of at most `max_length` tokens.

    Return the pieces, and their number for each sentence.
    """
    offsets = sentences.offsets.to_numpy().astype(np.int64)
    lengths = np.diff(offsets)
    piece_counts = -(-lengths // max_length)
    indices = np.arange(len(lengths)).repeat(piece_counts)  # the sentence of each piece
    positions = _compute_positions_in_groups(indices)
    starts = offsets[indices] + lengths[indices] * positions // piece_counts[indices]
    piece_offsets = np.append(starts, offsets[-1]).astype(np.int32)
    return pa.ListArray.from_arrays(piece_offsets, sentences.values), piece_counts


def _tokenize_texts(texts: list[str], encode: Callable[[str], list[int]]) -> pa.ListArray:
    """Return the list of word ids of each text.

    Most whitespace-separated substrings recur, so `encode` is called once per distinct one.
    """
    try:
        text_array = pa.array(texts, pa.string())
    except UnicodeEncodeError:  # a JSON string can contain an unpaired surrogate
        text_array = pa.array([text.encode(errors="ignore") for text in texts], pa.string())
    substrings = pc.ascii_split_whitespace(text_array)
    encoded_substrings = substrings.values.dictionary_encode()
    distinct_ids = list(map(encode, encoded_substrings.dictionary.to_pylist()))
    tokens = pa.array(distinct_ids, pa.list_(pa.int32())).take(encoded_substrings.indices)
    return pa.ListArray.from_arrays(tokens.offsets.take(substrings.offsets), tokens.values)


def _compute_lengths(sentences: pa.ListArray) -> IntArray:
    return np.diff(sentences.offsets)


def _hash_sentences(sentences: pa.ListArray, seed: int) -> IntArray:
    """Return the 64-bit BLAKE2b hash of each sentence's space-joined tokens, salted by `seed`."""
    salted_hasher = hashlib.blake2b(digest_size=8, salt=seed.to_bytes(4))
    digests = bytearray()
    for line in pc.binary_join(sentences, " ").cast(pa.binary()).to_numpy(zero_copy_only=False):
        hasher = salted_hasher.copy()
        hasher.update(line)
        digests += hasher.digest()
    return np.frombuffer(digests, "<i8")


def _check_size_limits(label_count: int, distinct_word_count: int) -> None:
    if label_count > MAX_LABELS:
        raise InputError(
            f"The corpus has over {MAX_LABELS:,} labels, so they look like ids, not classes. "
            "Set data.label to another column, or to null."
        )
    if distinct_word_count > MAX_DISTINCT_WORDS:
        raise InputError(
            f"The corpus has over {MAX_DISTINCT_WORDS:,} distinct words, which is the limit. "
            "Remove ids and URLs from the text, or use a subset of the corpus."
        )
