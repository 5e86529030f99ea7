"""The inference interface of a trained model of any family.

A *mixture* is a vector of `topic_count` non-negative weights that sum to 1. It says what a sentence
is about: for TA-VAE it is z_t, and for CTERM-GAN it weights the LDA topics or the labels.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from tavae_dist.data.corpus import NO_LABEL, FloatArray, IntArray, Split
from tavae_dist.data.vocabulary import END, UNKNOWN, Vocabulary
from tavae_dist.distributed.numerics import use_reproducible_numerics
from tavae_dist.generation.codec import SubwordCodec, WordCodec
from tavae_dist.nn.decoding import SamplingConfig
from tavae_dist.nn.rng import BatchRng, derive_seed
from tavae_dist.nn.token_batch import TokenBatch

_PREVIEW_SAMPLE_COUNT = 10
_CPU_SEED_COUNT = 2**32  # torch's CPU generator uses only the low 32 bits of its seed


@dataclass(frozen=True)
class Topic:
    """A topic's highest-ranked words, and its name if a label or seed words define it."""

    id: int
    words: list[str]
    name: str | None = None

    def __str__(self) -> str:
        heading = f"{self.id} {self.name}" if self.name else str(self.id)
        return f"{heading}: {' '.join(self.words)}"


class TextGenerator(ABC):
    """Topic inference and text generation with a model, which must be in evaluation mode."""

    vocabulary: Vocabulary
    topic_count: int
    topic_names: list[str]  # by topic id; topics beyond the end of the list have no name
    is_steerable = True  # whether the generated text depends on the mixture
    has_z_s = False  # whether the model has a sequence latent, and implements `decode_latents`
    # Whether `infer_mixtures` uses all words, instead of only those in the topic vocabulary.
    infers_mixtures_from_full_vocabulary = False
    # Whether inference uses only word counts, and therefore accepts a sequence of any length.
    is_bag_of_words = False
    strength = 0.0  # the default guidance strength for a requested mixture
    no_repeat_ngram = 0  # model.sampling_no_repeat_ngram

    @property
    def temperature(self) -> float:
        """The default sampling temperature."""
        return 1.0

    @property
    def device(self) -> torch.device:
        return torch.device("cpu")

    @cached_property
    def codec(self) -> WordCodec:
        """The conversion to the decoder's tokens. A pretrained decoder's generator replaces it."""
        return WordCodec(self.vocabulary)

    @property
    def is_pretrained(self) -> bool:
        return isinstance(self.codec, SubwordCodec)

    @property
    def default_no_repeat_ngram(self) -> int:
        """`no_repeat_ngram`, or 0 if so many tokens are only a few letters, which must recur."""
        return 0 if self.codec.splits_most_words else self.no_repeat_ngram

    def describe_sampling(self, temperature: float, has_mixture: bool = True) -> str:
        """Return the protocol of samples at `temperature`, with the model's other defaults."""
        description = f"at temperature {temperature:g}"
        if has_mixture and self.is_steerable and self.strength:
            description += f" and strength {self.strength:g}"
        if self.default_no_repeat_ngram:
            description += f", without repeated {self.no_repeat_ngram}-grams"
        return description

    def apply_sampling_defaults(self, config: SamplingConfig, has_mixture: bool) -> SamplingConfig:
        """Replace the fields of `config` that are None with the model's defaults."""
        if config.strength is None:
            config = replace(config, strength=self.strength if has_mixture else 0.0)
        if config.no_repeat_ngram is None:
            config = replace(config, no_repeat_ngram=self.default_no_repeat_ngram)
        return config

    @abstractmethod
    def get_top_word_ids(self, word_count: int) -> IntArray:
        """Return the ids of each topic's highest-ranked words, (topic_count, word_count)."""

    @abstractmethod
    def infer_mixtures(self, split: Split) -> FloatArray:
        """Return each sentence's mixture, (sentence_count, topic_count)."""

    @abstractmethod
    def generate_from_prior(
        self, sentence_count: int, seed: int, sampling_config: SamplingConfig
    ) -> Split:
        """Generate sentences for mixtures that are sampled from the model's prior."""

    @abstractmethod
    def generate_from_mixtures(
        self, mixtures: FloatArray, seed: int, sampling_config: SamplingConfig
    ) -> Split:
        """Generate a sentence for each row of `mixtures` (sentence_count, topic_count)."""

    def stream_sentences(
        self,
        sentence_count: int,
        mixture: FloatArray | None,
        seed: int,
        sampling_config: SamplingConfig,
    ) -> Iterator[Split]:
        """Return batches of sentences for `mixture` (topic_count,), or for the prior if it is None.

        The sentences are those of `generate_from_mixtures` or `generate_from_prior`. This default
        returns them as one batch. Override it with `stream_batches` to use constant memory.
        """
        if mixture is None:
            return iter([self.generate_from_prior(sentence_count, seed, sampling_config)])
        mixtures = repeat_mixture(mixture, sentence_count)
        return iter([self.generate_from_mixtures(mixtures, seed, sampling_config)])

    def infer_latents(self, split: Split) -> tuple[FloatArray, FloatArray]:
        """Return z_s (sentence_count, latent_size) and z_t (sentence_count, topic_count)."""
        return np.empty((len(split), 0)), self.infer_mixtures(split)

    def infer_document_latents(self, split: Split) -> tuple[FloatArray, FloatArray]:
        """Return z_s (document_count, latent_size) and z_t (document_count, topic_count).

        Both are means over a document's sentences: z_s is weighted by their lengths, and z_t by
        their numbers of informative tokens. A bag-of-words model takes each document as a whole.
        """
        if self.is_bag_of_words or split.document_offsets is None:
            return self.infer_latents(split.merge_into_documents())
        z_s, z_t = self.infer_latents(split)
        # The constant gives equal weights in a document that has no informative token.
        z_t_weights = self.count_informative_tokens(split) + 1e-9
        return (
            _average_by_document(z_s, split.lengths, split.document_offsets),
            _average_by_document(z_t, z_t_weights, split.document_offsets),
        )

    def count_informative_tokens(self, split: Split) -> IntArray:
        """Return how many tokens of each sentence `infer_mixtures` uses, (sentence_count,)."""
        if self.infers_mixtures_from_full_vocabulary:
            is_informative = split.tokens != UNKNOWN
        else:
            is_informative = np.isin(split.tokens, self.vocabulary.topic_word_ids)
        return np.diff(np.flatnonzero(is_informative).searchsorted(split.offsets))

    def decode_latents(
        self, z_s: FloatArray, z_t: FloatArray, seed: int, sampling_config: SamplingConfig
    ) -> Split:
        """Generate a sentence for each row of `z_s` and `z_t`. Requires `has_z_s`.

        `z_s` is (sentence_count, latent_size), and `z_t` is (sentence_count, topic_count).
        """
        raise NotImplementedError

    def get_topics(self, word_count: int = 10) -> list[Topic]:
        names = dict(enumerate(self.topic_names))
        return [
            Topic(topic_id, [self.vocabulary.words[i] for i in word_ids], names.get(topic_id))
            for topic_id, word_ids in enumerate(self.get_top_word_ids(word_count))
        ]

    def decode_to_text(self, split: Split) -> list[str]:
        """Return `split.texts` if it has them, and otherwise each sentence's space-joined words."""
        return self.codec.join_words(split) if split.texts is None else split.texts.tolist()

    def generate_preview(self, seed: int) -> dict[str, list[str]]:
        """Return one line for each topic and a few samples, keyed by "topics" and "samples"."""
        sampling_config = SamplingConfig(self.temperature, suppress_special_tokens=True)
        samples = self.generate_from_prior(_PREVIEW_SAMPLE_COUNT, seed, sampling_config)
        return {
            "topics": [str(topic) for topic in self.get_topics()],
            "samples": self.decode_to_text(samples),
        }


def encode_one_hot(indices: IntArray | int, class_count: int) -> FloatArray:
    """Return an array of shape (*indices.shape, class_count). A negative index gives zeros."""
    return (np.expand_dims(indices, -1) == np.arange(class_count)).astype(np.float64)


def repeat_mixture(mixture: FloatArray, sentence_count: int) -> FloatArray:
    """Return a read-only (sentence_count, topic_count) view of `mixture` (topic_count,)."""
    return np.broadcast_to(mixture, (sentence_count, len(mixture)))


def stream_batches(
    sentence_count: int,
    seed: int,
    device: torch.device,
    codec: WordCodec,
    generate_batch: Callable[[slice, BatchRng], TokenBatch],
    sampling_config: SamplingConfig,
) -> Iterator[Split]:
    """Yield the sentences of `generate_batch(rows, rng)`, each preceded by the prompt.

    `rows` is the batch's slice of `range(sentence_count)`. The batches are generated in order.
    """
    batch_size = codec.select_batch_size(device, sampling_config)
    starts = range(0, sentence_count, batch_size)
    for start, batch_seed in zip(starts, derive_batch_seeds(seed, starts), strict=True):
        stop = min(sentence_count, start + batch_size)
        rng = BatchRng(stop - start, batch_seed, device)
        # These settings must not stay active while the caller runs, so `yield` is outside.
        with torch.no_grad(), use_reproducible_numerics(device):
            batch = generate_batch(slice(start, stop), rng)
        is_word = batch.targets != END
        lengths = batch.sum_per_sentence(is_word.long()).cpu().numpy()
        offsets = np.concatenate([[0], lengths]).cumsum()
        tokens = batch.targets[is_word].cpu().numpy()
        if prompt := sampling_config.prompt:
            tokens = np.insert(tokens, offsets[:-1].repeat(len(prompt)), prompt * len(lengths))
            offsets = offsets + len(prompt) * np.arange(len(offsets))
        yield codec.decode_split(Split(tokens, offsets, np.full(len(lengths), NO_LABEL)))


def derive_batch_seeds(seed: int, starts: Iterable[int]) -> Iterator[tuple[int, ...]]:
    """Yield a `BatchRng` seed for the batch at each row of `starts`, with distinct random streams.

    Without the check, two CPU batches would be identical in 4% of calls for 10 million sentences.
    """
    used_cpu_seeds = set()
    for start in starts:
        batch_seed: tuple[int, ...] = (seed, start)
        while (cpu_seed := derive_seed(batch_seed) % _CPU_SEED_COUNT) in used_cpu_seeds:
            batch_seed += (1,)
        used_cpu_seeds.add(cpu_seed)
        yield batch_seed


def concatenate_batches(batches: Iterable[Split]) -> Split:
    """Return the unlabeled sentences of all `batches` as one split."""
    splits = list(batches)
    tokens = np.concatenate([split.tokens for split in splits])
    offsets = np.concatenate([[0], *(split.lengths for split in splits)]).cumsum()
    text_arrays = [split.texts for split in splits if split.texts is not None]
    texts = np.concatenate(text_arrays) if text_arrays else None
    return Split(tokens, offsets, np.full(len(offsets) - 1, NO_LABEL), texts=texts)


def _average_by_document(
    values: FloatArray, weights: FloatArray | IntArray, document_offsets: IntArray
) -> FloatArray:
    """Return each document's weighted mean of the rows of `values` (sentence_count, size).

    `weights` (sentence_count,) is normalized first, so a document's only row is returned exactly.
    """
    starts = document_offsets[:-1]
    fractions = weights / np.add.reduceat(weights, starts).repeat(np.diff(document_offsets))
    return np.add.reduceat(values * fractions[:, None], starts)
