"""The TA-VAE model and its loss (eq. 8).

A sentence x has two latents:

- The sequence latent z_s (latent_size,), with the prior N(0, I) and the posterior `q_s`.
- The topic latent z_t (topic_count,), a *mixture*: non-negative topic weights that sum to 1. Its
  prior `p_t` = p(z_t | z_s) and its posterior `q_t` = q(z_t | x, z_s) are Dirichlet distributions.

A *guide* is an optional extension of the paper's model: a fixed mixture for each training sentence,
computed before training from clusters, labels or seed words, that supervises z_t.

In shapes, `batch_size` counts this rank's sentences, and `token_count` their predicted tokens.
"""

from pathlib import Path

import torch
from torch import Tensor, nn

from tavae_dist.data.vocabulary import Vocabulary
from tavae_dist.models.tavae.config import TavaeConfig
from tavae_dist.models.tavae.decoder import SequenceDecoder
from tavae_dist.models.tavae.dirichlet import Dirichlet
from tavae_dist.models.tavae.encoder import SequenceEncoder, SequencePosterior
from tavae_dist.models.tavae.mmd import compute_mmd
from tavae_dist.models.tavae.topic_model import TopicModel
from tavae_dist.nn.batch_norm import calibrate_batch_norm
from tavae_dist.nn.controlled_decoding import generate_tokens
from tavae_dist.nn.decoding import DecoderState, DecoderStep, SamplingConfig
from tavae_dist.nn.fusion import fusible
from tavae_dist.nn.output import OutputLayer
from tavae_dist.nn.pretrained_decoder import PretrainedDecoder
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.sampled_softmax import StratifiedCandidateSampler
from tavae_dist.nn.token_batch import TokenBatch


class Tavae(nn.Module):
    """TA-VAE.

    `topics=0` gives a plain VAE. `topics=0` with `latent_size=0` gives a language model.

    With `language_model_directory`, the decoder is that pretrained model. The encoders still read
    words, so a batch then comes with a `decoder_batch` of the same sentences as subwords.
    """

    def __init__(
        self,
        config: TavaeConfig,
        vocabulary: Vocabulary,
        max_length: int,
        language_model_directory: Path | None = None,
    ) -> None:
        super().__init__()
        self.config = config
        self._max_length = max_length
        self.embedding = nn.Embedding(len(vocabulary), config.embedding_size)
        if config.tied_embeddings:  # N(0, 1) is too large for the output layer's weights
            nn.init.normal_(self.embedding.weight, std=0.1)
        self.encoder = SequenceEncoder(config) if config.latent_size else None
        # The topic model: q(z_t), p(z_t) and the bag-of-words decoder. `config.topics` is a count.
        self.topics = TopicModel(config, vocabulary) if config.topics else None
        self.decoder: SequenceDecoder | PretrainedDecoder
        if language_model_directory:
            self.decoder = PretrainedDecoder(
                language_model_directory, config, config.latent_size, config.topic_count
            )
            if not self.encoder:
                self.embedding.requires_grad_(False)  # unused, which DDP does not allow
        else:
            self.decoder = SequenceDecoder(config, self.embedding)
        self.candidate_sampler = None  # for the sampled softmax
        if config.softmax_words and config.softmax_words < self.output.out_features:
            self.candidate_sampler = StratifiedCandidateSampler(
                self.output.out_features, config.softmax_words
            )

    @property
    def topic_count(self) -> int:
        return self.config.topic_count

    @property
    def output(self) -> OutputLayer:
        return self.decoder.output

    @property
    def decoder_embedding(self) -> nn.Embedding:
        if isinstance(self.decoder, PretrainedDecoder):
            return self.decoder.embedding
        return self.embedding

    @property
    def max_sequence_length(self) -> int:
        """The decoder tokens of the longest training sentence, including END."""
        if isinstance(self.decoder, PretrainedDecoder):
            return self.decoder.max_sequence_length
        return self._max_length + 1

    def forward(
        self,
        batch: TokenBatch,
        rng: BatchRng,
        kl_weight: float | Tensor,
        guide_weights: Tensor | None = None,
        decoder_batch: TokenBatch | None = None,
    ) -> dict[str, Tensor]:
        """Return "loss", the negative of eq. 8, and its unweighted terms.

            loss = nll + kl_weight * lambda_s * kl_s                 -L_S (eq. 5)
                 + lambda_bow * bow + kl_weight * lambda_t * kl_t    -L_T (eq. 3)
                 + lambda_d * discriminator                          -L_D (eq. 7)
                 + lambda_info * mmd                                 L_info (eq. 8 and 17)
                 + lambda_guide * guide                              not in the paper

        Each value is a scalar whose sum over the ranks is the mean over `rng.global_batch_size`
        rows: one micro-batch on all ranks.

        `kl_weight` is the KL annealing weight, from 0 to 1. `guide_weights` is
        (batch_size, topic_count), with a row of zeros for a sentence that has no guide.
        """
        config, topic_model = self.config, self.topics
        terms: dict[str, Tensor] = {}  # of any shape; `_combine_terms` sums their elements
        embedded = self.embedding(batch.tokens)  # (batch_size, sequence_length + 1, embedding_size)
        z_s = z_t = embedded.new_zeros(len(batch), 0)  # a disabled latent has size 0

        # Sample z_s ~ q(z_s | x), (batch_size, latent_size) (section 2.4).
        lambda_s: float | Tensor = config.lambda_s
        if self.encoder:
            q_s = self.encoder(self._apply_dropout(embedded[:, 1:], rng), batch.lengths)
            z_s = q_s.transform_noise(rng.sample_normal(config.latent_size))
            terms["kl_s"] = q_s.compute_kl()
            if config.free_nats:  # penalize the KL only if its global mean exceeds `free_nats`
                mean_kl_s = rng.gather_batch(terms["kl_s"].detach()[:, None]).mean()
                lambda_s = lambda_s * (mean_kl_s > config.free_nats)

        # Sample z_t ~ q(z_t | x, z_s), (batch_size, topic_count), and reconstruct the bag of words
        # from it (eq. 3).
        if topic_model:
            bag_of_words = topic_model.compute_bag_of_words(batch)
            q_t, p_t = topic_model.compute_posterior_and_prior(bag_of_words, z_s, rng)
            if guide_weights is not None:  # the expected cross-entropy of z_t against the guide
                terms["guide"] = -guide_weights * q_t.expected_log_z
            q_t = self._add_guide_pseudo_counts(q_t, guide_weights)
            log_z_t = q_t.rsample_log(rng)
            z_t = log_z_t.exp().to(z_s.dtype)
            global_z_t = rng.gather_batch(z_t)  # for batch normalization and the MMD
            terms["kl_t"] = q_t.compute_kl(p_t)
            word_logits = topic_model.compute_word_logits(global_z_t)[rng.local_rows]
            terms["bow"] = -bag_of_words * word_logits.log_softmax(1)

        # Decode z = [z_s, z_t] with teacher forcing (eq. 4).
        z = torch.cat([z_s, z_t], 1)
        if decoder_batch is None:
            decoder_inputs = self._apply_dropout(embedded[:, :-1], rng)
            features = self.compute_output_features(batch, decoder_inputs, z, rng)
        else:  # without dropout, which would destroy the pretrained features
            batch = decoder_batch
            decoder_inputs = self.decoder_embedding(batch.tokens[:, :-1])
            features = self.compute_output_features(batch, decoder_inputs, z)
        candidates = None
        if self.candidate_sampler and self.training:
            candidates = self.candidate_sampler.sample_candidates(rng)

        # Compute -log p(x | z), (token_count,), and the discriminator term (eq. 7): the topic
        # encoder must recover z_t from Gumbel-softmax samples of the decoder's output.
        if topic_model and config.lambda_d and config.discriminator_input == "reconstruction":
            # One softmax gives both the likelihood and the samples (appendix A.3.3).
            terms["nll"], soft_tokens = self.output.sample_gumbel_softmax(
                features, batch, self._gumbel_temperature, rng, candidates=candidates
            )
            terms["discriminator"] = topic_model.compute_discriminator_loss(
                batch, soft_tokens, z_s, log_z_t, rng
            )
        else:
            terms["nll"] = self.output.compute_nll(features, batch.targets, candidates)
            if topic_model and config.lambda_d:
                terms["discriminator"] = self._compute_prior_discriminator_loss(topic_model, rng)
        terms["nll"] = batch.mask_padding(terms["nll"]).sum()

        # Estimate L_info by the MMD between posterior and prior samples of z_t (eq. 17).
        if topic_model and config.lambda_info:
            global_prior_z_t = rng.gather_batch(p_t.rsample_log(rng).exp().to(z_s.dtype))
            mmd = compute_mmd(global_z_t, global_prior_z_t, config.mmd_bandwidth)
            # `mmd` is equal on all ranks. Multiply it by the local batch size, because
            # `_combine_terms` divides by the global one.
            terms["mmd"] = mmd * len(batch)

        weights = {
            "nll": 1.0,
            "bow": config.lambda_bow,
            "kl_s": lambda_s * kl_weight,
            "kl_t": config.lambda_t * kl_weight,
            "discriminator": config.lambda_d,
            "mmd": config.lambda_info,
            "guide": config.lambda_guide,
        }
        return _combine_terms(terms, weights, rng.global_batch_size)

    def compute_output_features(
        self, batch: TokenBatch, embedded: Tensor, z: Tensor, dropout_rng: BatchRng | None = None
    ) -> Tensor:
        """Return the output layer's input (token_count, feature_size), with teacher forcing.

        `embedded` is (batch_size, sequence_length, embedding_size) and starts with START. `z` is
        (batch_size, latent_size + topic_count). Without `dropout_rng`, no dropout is applied.
        """
        hidden = self.decoder(embedded, z)
        if dropout_rng:
            hidden = self._apply_dropout(hidden, dropout_rng)
        return self.decoder.compute_output_features(
            batch.remove_padding(hidden), batch.repeat_per_token(z)
        )

    def calibrate_batch_norms(
        self, batch: TokenBatch, rng: BatchRng, guide_weights: Tensor | None
    ) -> None:
        """Set the topic model's evaluation-mode statistics from a `batch` of training sentences.

        `guide_weights` is (batch_size, topic_count), as in `forward`.
        """
        assert self.topics
        with calibrate_batch_norm(self.topics):
            z_s = self.encode(batch).transform_noise(rng.sample_normal(self.config.latent_size))
            bag_of_words = self.topics.compute_bag_of_words(batch)
            q_t, _ = self.topics.compute_posterior_and_prior(bag_of_words, z_s, rng)
            z_t = (
                self._add_guide_pseudo_counts(q_t, guide_weights)
                .rsample_log(rng)
                .exp()
                .to(z_s.dtype)
            )
            self.topics.compute_word_logits(z_t)

    def encode(self, batch: TokenBatch) -> SequencePosterior:
        """Return q(z_s | x), without dropout."""
        assert self.encoder
        return self.encoder(self.embedding(batch.tokens[:, 1:]), batch.lengths)

    def infer_latents(self, batch: TokenBatch) -> tuple[Tensor, Tensor]:
        """Return the posterior means of z_s and z_t.

        Their shapes are (batch_size, latent_size) and (batch_size, topic_count). With a guide,
        q(z_t) first gets `guide_counts` pseudo-counts in proportion to the topic encoder's output.
        """
        empty_latent = self.embedding.weight.new_zeros(len(batch), 0)
        z_s = self.encode(batch).flow_mean if self.encoder else empty_latent
        if not self.topics:
            return z_s, empty_latent
        rng = BatchRng(len(batch), (), z_s.device)  # describes the batch's rows; draws no noise
        bag_of_words = self.topics.compute_bag_of_words(batch)
        q_t, p_t = self.topics.compute_posterior_and_prior(bag_of_words, z_s, rng)
        if self.config.guide == "none":
            return z_s, q_t.mean
        # The decoder was trained on z_t with the guide's pseudo-counts, but new text has no guide.
        # Use the topic encoder's normalized concentrations, without the prior's, as guide weights.
        word_pseudo_counts = (
            Dirichlet(q_t.alpha - p_t.alpha) if self.config.conjugate_topics else q_t
        )
        return z_s, self._add_guide_pseudo_counts(q_t, word_pseudo_counts.mean).mean

    def sample_prior(self, rng: BatchRng) -> tuple[Tensor, Tensor]:
        """Sample z_s (batch_size, latent_size) and log z_t (batch_size, topic_count)."""
        z_s = rng.sample_normal(self.config.latent_size).to(self.embedding.weight.dtype)
        if not self.topics:
            return z_s, z_s.new_zeros(len(z_s), 0)
        return z_s, self.topics.compute_prior(z_s).rsample_log(rng)

    def generate_tokens(
        self, z_s: Tensor, z_t: Tensor, rng: BatchRng, sampling_config: SamplingConfig
    ) -> TokenBatch:
        """Sample a sentence from p(x | z_s, z_t) for each row.

        `z_s` is (batch_size, latent_size), and `z_t` is (batch_size, topic_count).
        """
        z = torch.cat([z_s, z_t.to(z_s.dtype)], 1)
        return generate_tokens(self, z, rng, sampling_config)

    def start_decoding(self, z: Tensor) -> tuple[DecoderStep, DecoderState]:
        if isinstance(self.decoder, PretrainedDecoder):
            return self.decoder.start_decoding(z)
        return self.decoder.start_decoding(self.embedding, z)

    @property
    def _gumbel_temperature(self) -> float:
        return self.config.temperature if self.training else self.config.eval_temperature

    def _add_guide_pseudo_counts(self, q_t: Dirichlet, guide_weights: Tensor | None) -> Dirichlet:
        return (
            q_t
            if guide_weights is None
            else Dirichlet(q_t.alpha + self.config.guide_counts * guide_weights)
        )

    def _apply_dropout(self, x: Tensor, rng: BatchRng) -> Tensor:
        return rng.apply_dropout(x, self.config.dropout) if self.training else x

    def _compute_prior_discriminator_loss(self, topic_model: TopicModel, rng: BatchRng) -> Tensor:
        """Return -L_D (batch_size,) on sentences generated from the priors, as eq. 7 is written.

        Generation records no gradient. A second, teacher-forced pass over its output provides it.
        """
        z_s, log_z_t = self.sample_prior(rng)
        z_t = log_z_t.exp().to(z_s.dtype)
        batch = self.generate_tokens(z_s, z_t, rng, SamplingConfig())
        embedded = self.decoder_embedding(batch.tokens[:, :-1])
        features = self.compute_output_features(batch, embedded, torch.cat([z_s, z_t], 1))
        _, soft_tokens = self.output.sample_gumbel_softmax(
            features, batch, self._gumbel_temperature, rng, condition_on_argmax=True
        )
        return topic_model.compute_discriminator_loss(batch, soft_tokens, z_s, log_z_t, rng)


@fusible
def _combine_terms(
    terms: dict[str, Tensor], weights: dict[str, float | Tensor], global_batch_size: int
) -> dict[str, Tensor]:
    """Return each term's sum divided by `global_batch_size`, and their weighted sum as "loss"."""
    sums = {name: term.sum().to(terms["nll"].dtype) for name, term in terms.items()}
    loss = torch.stack([weights[name] * term for name, term in sums.items()]).sum()
    return {name: term / global_batch_size for name, term in {"loss": loss, **sums}.items()}
