"""Text generation and label or topic inference with a trained CTERM-GAN generator."""

from collections.abc import Callable, Iterator

import numpy as np
import torch
from scipy import special

from tavae_dist.data.batches import EVALUATION_BATCH_TOKENS, build_evaluation_batches
from tavae_dist.data.corpus import FloatArray, IntArray, Split
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.data.vocabulary import Vocabulary
from tavae_dist.distributed.numerics import use_reproducible_numerics
from tavae_dist.generation.codec import SubwordCodec
from tavae_dist.generation.text_generator import (
    TextGenerator,
    concatenate_batches,
    repeat_mixture,
    stream_batches,
)
from tavae_dist.models.ctermgan.generator import Generator
from tavae_dist.models.ctermgan.pretrained_generator import PretrainedGenerator
from tavae_dist.nn.controlled_decoding import generate_tokens
from tavae_dist.nn.decoding import SamplingConfig
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.token_batch import TokenBatch
from tavae_dist.nn.transfer import copy_to_device
from tavae_dist.topics.conditions import Conditions


class CtermganTextGenerator(TextGenerator):
    def __init__(
        self,
        generator: Generator,
        vocabulary: Vocabulary,
        word_tokenizer: Tokenizer,
        conditions: Conditions,
    ) -> None:
        self.generator = generator
        self.vocabulary = vocabulary
        if isinstance(generator, PretrainedGenerator):
            self.codec = SubwordCodec(vocabulary, generator.decoder, word_tokenizer)
        self.conditions = conditions
        self.topic_count = conditions.topic_count
        self.topic_names = conditions.names
        self.is_steerable = generator.topic_count > 0
        self.infers_mixtures_from_full_vocabulary = conditions.kind == "labels"
        self.is_bag_of_words = conditions.kind == "topics"
        self.strength = generator.config.default_strength
        self.no_repeat_ngram = generator.config.sampling_no_repeat_ngram

    @property
    def temperature(self) -> float:
        return float(self.generator.temperature)

    @property
    def device(self) -> torch.device:
        return self.generator.temperature.device

    def get_top_word_ids(self, word_count: int) -> IntArray:
        return self.conditions.get_top_word_ids(word_count, self.vocabulary)

    def infer_mixtures(self, split: Split) -> FloatArray:
        """Return LDA's topic weights, or p(label | sentence) by Bayes' rule on the generator.

        The shape is (sentence_count, topic_count).
        """
        conditions = self.conditions
        if conditions.kind == "topics":
            return conditions.infer_topics(split, self.vocabulary)
        log_likelihoods = np.empty((len(split), conditions.topic_count))
        for indices in build_evaluation_batches(split, EVALUATION_BATCH_TOKENS[self.device.type]):
            padded_tokens = self.encode_padded(split, indices)
            for label, one_hot_mixture in enumerate(conditions.example_mixtures):
                mixtures = np.tile(one_hot_mixture, (len(indices), 1))
                log_likelihoods[indices, label] = self.compute_log_likelihoods(
                    padded_tokens, mixtures
                )
        return special.softmax(log_likelihoods + np.log(conditions.example_probabilities), 1)

    def generate_from_prior(
        self, sentence_count: int, seed: int, sampling_config: SamplingConfig
    ) -> Split:
        return concatenate_batches(
            self.stream_sentences(sentence_count, None, seed, sampling_config)
        )

    def generate_from_mixtures(
        self, mixtures: FloatArray, seed: int, sampling_config: SamplingConfig
    ) -> Split:
        sampling_config = self.apply_sampling_defaults(sampling_config, has_mixture=True)
        return concatenate_batches(
            self._stream_decoded(len(mixtures), lambda rows: mixtures[rows], seed, sampling_config)
        )

    def stream_sentences(
        self,
        sentence_count: int,
        mixture: FloatArray | None,
        seed: int,
        sampling_config: SamplingConfig,
    ) -> Iterator[Split]:
        """Without `mixture`, each sentence's is sampled from `conditions.example_mixtures`."""
        conditions = self.conditions
        rng = np.random.default_rng(seed)
        sampling_config = self.apply_sampling_defaults(sampling_config, mixture is not None)

        def get_mixtures(rows: slice) -> FloatArray:
            row_count = rows.stop - rows.start
            if mixture is not None:
                return repeat_mixture(mixture, row_count)
            return rng.choice(
                conditions.example_mixtures, row_count, p=conditions.example_probabilities
            )

        return self._stream_decoded(sentence_count, get_mixtures, seed, sampling_config)

    def encode_padded(self, split: Split, indices: IntArray) -> IntArray:
        """Return the generator's tokens of these sentences, (batch_size, sequence_length + 1)."""
        return self.codec.encode_split(split.take(indices)).to_padded_array(np.arange(len(indices)))

    @torch.no_grad()
    def compute_log_likelihoods(self, padded_tokens: IntArray, mixtures: FloatArray) -> FloatArray:
        """Return log p(sentence i | mixture i), (batch_size,).

        `padded_tokens` is (batch_size, sequence_length + 1), `mixtures` (batch_size, topic_count).
        """
        batch = TokenBatch.from_padded_array(padded_tokens, self.device)
        with use_reproducible_numerics(self.device):
            nll = self.generator.compute_nll(batch, self.copy_mixtures_to_device(mixtures))
            return -batch.sum_per_sentence(nll.double()).cpu().numpy()

    def copy_mixtures_to_device(self, mixtures: FloatArray) -> torch.Tensor:
        """Return `mixtures` (batch_size, topic_count) with the generator's device and dtype."""
        weight = self.generator.output.weight
        return copy_to_device(mixtures, weight.device, weight.dtype)

    def _stream_decoded(
        self,
        sentence_count: int,
        get_mixtures: Callable[[slice], FloatArray],
        seed: int,
        sampling_config: SamplingConfig,
    ) -> Iterator[Split]:
        """Generate batches. `get_mixtures(rows)` returns a batch's (batch_size, topic_count)."""

        def generate_batch(rows: slice, rng: BatchRng) -> TokenBatch:
            batch_mixtures = self.copy_mixtures_to_device(get_mixtures(rows))
            return generate_tokens(self.generator, batch_mixtures, rng, sampling_config)

        return stream_batches(
            sentence_count, seed, self.device, self.codec, generate_batch, sampling_config
        )
