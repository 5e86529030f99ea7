"""Conversion of a user's texts, of any length, to token sequences that a model can encode."""

import logging
import math
import reprlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np

from tavae_dist.data.corpus import IntArray, Split
from tavae_dist.data.prepare.sentence_splitter import split_sentences
from tavae_dist.data.prepare.text_alignment import clean_text, slice_text
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.data.vocabulary import UNKNOWN, Vocabulary
from tavae_dist.errors import InputError

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class TextEncoder:
    tokenizer: Tokenizer
    vocabulary: Vocabulary
    max_length: int  # data.max_length: a text with more tokens is segmented or truncated
    longest_sentence: int  # the maximum sentence length in the training split
    keeps_texts: bool = False  # whether `encode_segmented` sets `Split.texts`

    def encode_segmented(self, texts: str | Iterable[str]) -> Split:
        """Return one document per text, whose sentences (segments) contain all of its tokens.

        A text of up to `max_length` tokens is one segment. A longer one is split into sentences,
        and a sentence of more than `longest_sentence` tokens into windows of equal length.
        """
        segments: list[tuple[str, IntArray]] = []
        document_offsets = [0]
        for text, token_ids in self._encode_texts(texts):
            if len(token_ids) > self.max_length:
                segments += self._segment(text)
            else:
                segments.append((self._repair_text(text) if self.keeps_texts else "", token_ids))
            document_offsets.append(len(segments))
        segment_texts, sentences = zip(*segments, strict=True)
        return replace(
            Split.from_sentences(sentences),
            document_offsets=np.array(document_offsets),
            texts=np.array(segment_texts, object) if self.keeps_texts else None,
        )

    def encode_truncated(self, texts: str | Iterable[str]) -> Split:
        """Return the first `max_length` tokens of each text, and log how many are omitted."""
        sentences = [token_ids for _, token_ids in self._encode_texts(texts)]
        for number, token_ids in enumerate(sentences, 1):
            if len(token_ids) > self.max_length:
                log.warning(
                    "Text %d was truncated to data.max_length=%d words: %d of its %d words "
                    "were dropped.",
                    number,
                    self.max_length,
                    len(token_ids) - self.max_length,
                    len(token_ids),
                )
        return Split.from_sentences([token_ids[: self.max_length] for token_ids in sentences])

    def _encode_texts(self, texts: str | Iterable[str]) -> list[tuple[str, IntArray]]:
        """Validate `texts`, and return each one with its token ids."""
        encoded_texts = []
        for number, text in enumerate([texts] if isinstance(texts, str) else texts, 1):
            if not (isinstance(text, str) and len(token_ids := self._encode_text(text))):
                raise InputError(f"Text {number} has no words: {reprlib.repr(text)}.")
            encoded_texts.append((text, token_ids))
        if not encoded_texts:
            raise InputError("texts is empty. Pass at least one text.")
        if unknown_count := sum(bool((ids == UNKNOWN).all()) for _, ids in encoded_texts):
            log.warning("%d of the texts have no word in the model's vocabulary.", unknown_count)
        return encoded_texts

    def _encode_text(self, text: str) -> IntArray:
        return np.array(self.vocabulary.encode(self.tokenizer(text)), np.int64)

    def _repair_text(self, text: str) -> str:
        return clean_text(*self.tokenizer.repair_texts([text]))

    def _segment(self, text: str) -> Iterator[tuple[str, IntArray]]:
        """Yield each segment's text, which is empty without `keeps_texts`, and its token ids."""
        for sentence in split_sentences(*self.tokenizer.repair_texts([text])):
            if not (words := self.tokenizer(sentence)):
                continue
            window_count = math.ceil(len(words) / self.longest_sentence)
            windows = np.array_split(np.array(self.vocabulary.encode(words)), window_count)
            window_texts = [""] * window_count
            if self.keeps_texts:
                word_offsets = np.cumsum([0, *map(len, words)])  # in characters
                bounds = word_offsets[np.cumsum([0, *map(len, windows)])].tolist()
                window_texts = slice_text(sentence, pairwise(bounds), self.tokenizer)
            yield from zip(window_texts, windows, strict=True)
