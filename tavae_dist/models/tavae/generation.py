"""Topic words, latent inference and text generation with a trained TA-VAE."""

from collections.abc import Iterator

import numpy as np
import torch

from tavae_dist.data.batches import EVALUATION_BATCH_TOKENS, build_evaluation_batches
from tavae_dist.data.corpus import FloatArray, IntArray, Split
from tavae_dist.distributed.numerics import use_reproducible_numerics
from tavae_dist.generation.codec import WordCodec
from tavae_dist.generation.text_generator import (
    TextGenerator,
    concatenate_batches,
    repeat_mixture,
    stream_batches,
)
from tavae_dist.models.tavae.model import Tavae
from tavae_dist.nn.decoding import SamplingConfig
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.token_batch import TokenBatch


class TavaeTextGenerator(TextGenerator):
    def __init__(self, model: Tavae, codec: WordCodec, topic_names: list[str]) -> None:
        self.model = model
        self.codec = codec
        self.vocabulary = codec.vocabulary
        self.topic_count = model.config.topic_count
        self.topic_names = topic_names
        self.is_steerable = self.topic_count > 0
        self.has_z_s = model.encoder is not None
        self.strength = model.config.default_strength
        self.no_repeat_ngram = model.config.sampling_no_repeat_ngram

    @property
    def temperature(self) -> float:
        return self.model.config.sampling_temperature

    @property
    def device(self) -> torch.device:
        return self.model.embedding.weight.device

    @torch.no_grad()
    def get_top_word_ids(self, word_count: int) -> IntArray:
        if not self.model.topics:
            return np.empty((0, word_count), np.int64)
        return self.model.topics.get_top_word_ids(word_count).cpu().numpy()

    @torch.no_grad()
    def infer_latents(self, split: Split) -> tuple[FloatArray, FloatArray]:
        """Return z_s (sentence_count, latent_size) and z_t (sentence_count, topic_count).

        They are posterior means. With a guide, that of z_t includes the pseudo-counts that
        `Tavae.infer_latents` adds.
        """
        z_s = np.empty((len(split), self.model.config.latent_size))
        z_t = np.empty((len(split), self.topic_count))
        for indices in build_evaluation_batches(split, EVALUATION_BATCH_TOKENS[self.device.type]):
            batch = TokenBatch.from_padded_array(split.to_padded_array(indices), self.device)
            with use_reproducible_numerics(self.device):
                batch_z_s, batch_z_t = self.model.infer_latents(batch)
            z_s[indices] = batch_z_s.cpu().numpy()
            z_t[indices] = batch_z_t.cpu().numpy()
        return z_s, z_t

    def infer_mixtures(self, split: Split) -> FloatArray:
        _, z_t = self.infer_latents(split)
        return z_t

    def generate_from_prior(
        self, sentence_count: int, seed: int, sampling_config: SamplingConfig
    ) -> Split:
        return concatenate_batches(self._stream_decoded(sentence_count, seed, sampling_config))

    def generate_from_mixtures(
        self, mixtures: FloatArray, seed: int, sampling_config: SamplingConfig
    ) -> Split:
        return concatenate_batches(
            self._stream_decoded(len(mixtures), seed, sampling_config, z_t=mixtures)
        )

    def stream_sentences(
        self,
        sentence_count: int,
        mixture: FloatArray | None,
        seed: int,
        sampling_config: SamplingConfig,
    ) -> Iterator[Split]:
        z_t = None if mixture is None else repeat_mixture(mixture, sentence_count)
        return self._stream_decoded(sentence_count, seed, sampling_config, z_t=z_t)

    def decode_latents(
        self, z_s: FloatArray, z_t: FloatArray, seed: int, sampling_config: SamplingConfig
    ) -> Split:
        return concatenate_batches(self._stream_decoded(len(z_s), seed, sampling_config, z_s, z_t))

    def _stream_decoded(
        self,
        sentence_count: int,
        seed: int,
        sampling_config: SamplingConfig,
        z_s: FloatArray | None = None,
        z_t: FloatArray | None = None,
    ) -> Iterator[Split]:
        """Decode `z_s` and `z_t` in batches. A latent that is None is sampled from its prior."""
        has_requested_mixture = z_s is None and z_t is not None
        sampling_config = self.apply_sampling_defaults(sampling_config, has_requested_mixture)

        def generate_batch(rows: slice, rng: BatchRng) -> TokenBatch:
            prior_z_s, prior_log_z_t = self.model.sample_prior(rng)
            batch_z_s = prior_z_s if z_s is None else torch.tensor(z_s[rows]).to(prior_z_s)
            batch_z_t = (
                prior_log_z_t.exp() if z_t is None else torch.tensor(z_t[rows]).to(prior_z_s)
            )
            return self.model.generate_tokens(batch_z_s, batch_z_t, rng, sampling_config)

        return stream_batches(
            sentence_count, seed, self.device, self.codec, generate_batch, sampling_config
        )
