"""Conversion between a corpus's sentences and the tokens of a decoder: words or subwords.

Bags of words and metrics always use word ids. Only a decoder's inputs and outputs use its tokens.
"""

from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise

import numpy as np
import torch
from numpy.typing import NDArray

from tavae_dist.data.bags import count_words
from tavae_dist.data.corpus import IntArray, Split
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.data.vocabulary import UNKNOWN, Vocabulary
from tavae_dist.nn.decoding import SamplingConfig
from tavae_dist.nn.pretrained_decoder import SUBWORD_OFFSET, PretrainedDecoder

_MIN_BATCH_SIZE = 512
_MAX_GPU_BATCH_SIZE = 8192
_GPU_LOGITS_PER_POSITION = 2**26  # the target for batch_size * vocabulary_size
# The limit on a batch's attention cache, if all of its sentences had the maximum length.
_CACHE_BYTES = {"cpu": 2**30, "cuda": 2**32}
_FREQUENT_WORD_COUNT = 200
_MAX_TOKENS_PER_WORD = 2  # the mean over that many words, for `splits_most_words`
_TEXTS_PER_CHUNK = 10_000  # limits the memory of the tokenizer's output


@dataclass(frozen=True)
class WordCodec:
    """The codec of a decoder whose tokens are the words of `vocabulary`."""

    vocabulary: Vocabulary

    @property
    def token_count(self) -> int:
        """The size of the decoder's vocabulary."""
        return len(self.vocabulary)

    @property
    def context_length(self) -> int | None:
        """The decoder's limit on the tokens of a sentence, including END."""
        return None

    def encode_split(self, sentences: Split) -> Split:
        """Return `sentences` as decoder tokens."""
        return sentences

    def decode_split(self, sequences: Split) -> Split:
        """Return the sentences that the decoder tokens `sequences` represent."""
        return sequences

    def encode_prompt(self, text: str, word_tokenizer: Tokenizer) -> tuple[int, ...]:
        return tuple(self.vocabulary.encode(word_tokenizer(text)))

    def compute_uniform_perplexity(self, sentences: Split) -> float:
        """Return the perplexity per word of a uniform guess over the decoder's tokens."""
        return self.token_count

    @property
    def splits_most_words(self) -> bool:
        """Whether a token is much less than a word, as a byte of a non-Latin script is."""
        return False

    def join_words(self, sentences: Split) -> list[str]:
        """Return the space-joined words of each sentence, for metrics that compare strings."""
        token_ids = sentences.tokens.tolist()
        bounds = pairwise(sentences.offsets.tolist())
        return [self.vocabulary.decode(token_ids[start:end]) for start, end in bounds]

    def select_batch_size(self, device: torch.device, sampling_config: SamplingConfig) -> int:
        """Return the number of sentences to generate at a time."""
        if device.type != "cuda":
            return _MIN_BATCH_SIZE
        gpu_batch_size = min(_GPU_LOGITS_PER_POSITION // self.token_count, _MAX_GPU_BATCH_SIZE)
        return max(_MIN_BATCH_SIZE, gpu_batch_size)


@dataclass(frozen=True)
class SubwordCodec(WordCodec):
    """The codec of a pretrained decoder. It reads and writes `Split.texts`."""

    decoder: PretrainedDecoder
    word_tokenizer: Tokenizer

    @property
    def token_count(self) -> int:
        return self.decoder.output.out_features

    @property
    def context_length(self) -> int:
        return self.decoder.context_length

    @cached_property
    def splits_most_words(self) -> bool:
        frequent_words = list(self.vocabulary.words[SUBWORD_OFFSET:][:_FREQUENT_WORD_COUNT])
        token_count = sum(map(len, self.encode_texts(frequent_words)))
        return token_count > _MAX_TOKENS_PER_WORD * len(frequent_words)

    def join_words(self, sentences: Split) -> list[str]:
        """Words outside the vocabulary are kept."""
        assert sentences.texts is not None
        return [" ".join(self.word_tokenizer(text)) for text in sentences.texts]

    def encode_texts(self, texts: list[str]) -> list[IntArray]:
        """Return the decoder ids of each text.

        A space precedes each text, so that its first word has the same subwords as elsewhere.
        """
        sequences = []
        for start in range(0, len(texts), _TEXTS_PER_CHUNK):
            encoding = self.decoder.tokenizer(
                [f" {text}" for text in texts[start : start + _TEXTS_PER_CHUNK]],
                add_special_tokens=False,
                return_attention_mask=False,
                verbose=False,
            )
            sequences += [np.array(ids, np.int64) + SUBWORD_OFFSET for ids in encoding.input_ids]
        return sequences

    def encode_split(self, sentences: Split) -> Split:
        """A sentence that exceeds the model's context is truncated."""
        assert sentences.texts is not None
        sequences = self.encode_texts(sentences.texts.tolist())
        max_length = self.context_length - 1
        return Split.from_sentences([ids[:max_length] for ids in sequences], sentences.labels)

    def decode_split(self, sequences: Split) -> Split:
        """Each text is a single line. A text without words gets the single word id UNKNOWN."""
        subword_ids = (sequences.tokens - SUBWORD_OFFSET).tolist()
        decoded_texts = self.decoder.tokenizer.decode(
            [subword_ids[start:end] for start, end in pairwise(sequences.offsets.tolist())],
            clean_up_tokenization_spaces=False,
        )
        texts = [" ".join(text.split()) for text in decoded_texts]
        word_ids = [self.vocabulary.encode(self.word_tokenizer(text)) for text in texts]
        words = Split.from_sentences([np.array(ids or [UNKNOWN]) for ids in word_ids])
        return Split(words.tokens, words.offsets, sequences.labels, texts=np.array(texts, object))

    def encode_prompt(self, text: str, word_tokenizer: Tokenizer) -> tuple[int, ...]:
        (token_ids,) = self.encode_texts([" ".join(text.split())])
        return tuple(token_ids.tolist())

    def compute_uniform_perplexity(self, sentences: Split) -> float:
        token_count = len(self.encode_split(sentences).tokens) + len(sentences)
        tokens_per_word = token_count / (len(sentences.tokens) + len(sentences))
        return float(np.exp(min(100, tokens_per_word * np.log(self.token_count))))

    def select_batch_size(self, device: torch.device, sampling_config: SamplingConfig) -> int:
        generated_length = sampling_config.resolve_max_tokens(self.decoder.max_sequence_length)
        copy_count = 2 if sampling_config.strength else 1
        length = len(sampling_config.prompt) + generated_length
        sentence_bytes = copy_count * length * self.decoder.cache_bytes_per_token
        batch_size = super().select_batch_size(device, sampling_config)
        return max(1, min(batch_size, _CACHE_BYTES[device.type] // sentence_bytes))

    def fit_decoder(
        self, sequences: Split, mixtures: NDArray[np.floating] | None, topic_names: list[str]
    ) -> None:
        """Initialize the decoder's length limit and topics from the training sentences.

        `sequences` are their decoder tokens, and `mixtures` is (sentence_count, topic_count), or
        None if their topics are not known before training.
        """
        decoder = self.decoder
        decoder.set_max_sequence_length(int(sequences.lengths.max()) + 1)
        if mixtures is None:
            return
        token_ids = np.flatnonzero(np.bincount(sequences.tokens))
        has_token = count_words(sequences, self.token_count, token_ids.tolist()).sign()
        # A name such as "3" says nothing about its topic.
        names = [name.replace("_", " ") * any(map(str.isalpha, name)) for name in topic_names]
        names += [""] * (mixtures.shape[1] - len(names))
        name_token_ids: list[list[int]] = [
            ids.tolist() if name else []
            for name, ids in zip(names, self.encode_texts(names), strict=True)
        ]
        decoder.conditioning.initialize_topics(
            torch.from_numpy(token_ids),
            torch.from_numpy(has_token.T.astype(np.float32) @ mixtures.astype(np.float32)).T,
            name_token_ids,
            decoder.tokenizer.encode(":", add_special_tokens=False)[-1] + SUBWORD_OFFSET,
            decoder.embedding.weight,
            decoder.output.weight,
        )

    def map_tokens_to_words(self) -> IntArray:
        """Return the id of the word that each decoder token spells, or UNKNOWN: (token_count,)."""
        subwords = self.decoder.tokenizer.decode(
            [[subword_id] for subword_id in range(self.token_count - SUBWORD_OFFSET)]
        )
        fold_case = str.lower if self.word_tokenizer.lowercase else str
        word_ids = self.vocabulary.encode(fold_case(subword.strip()) for subword in subwords)
        return np.array([UNKNOWN] * SUBWORD_OFFSET + word_ids)


def build_codec(decoder: object, vocabulary: Vocabulary, word_tokenizer: Tokenizer) -> WordCodec:
    if isinstance(decoder, PretrainedDecoder):
        return SubwordCodec(vocabulary, decoder, word_tokenizer)
    return WordCodec(vocabulary)
