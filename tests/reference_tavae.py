"""A reference implementation of TA-VAE's loss: the equations, with standard torch operators."""

import copy
import itertools

import numpy as np
import torch
import torch.nn.functional as F
from torch import distributions, nn
from torch.nn.utils.rnn import pack_padded_sequence

from tavae_dist.data.corpus import Split
from tavae_dist.data.vocabulary import SPECIAL_TOKENS, Vocabulary
from tavae_dist.models.tavae.dirichlet import Dirichlet
from tavae_dist.models.tavae.model import Tavae
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.sampling import sample_token_ids
from tavae_dist.nn.token_batch import TokenBatch
from tavae_dist.runner.compose import compose_run

CPU = torch.device("cpu")
VOCABULARY = Vocabulary([*SPECIAL_TOKENS, *"abcdefghijklmnopqrstuvwxyz"], list(range(9, 30, 2)))


def build_small_tavae(recipe="paper", **settings):
    sizes = {"embedding_size": 6, "hidden_size": 7, "topic_hidden_size": 5, "latent_size": 4}
    settings = {**sizes, "topics": 3, "flow_depth": 2, **settings}
    overrides = {f"model.{key}": value for key, value in settings.items()}
    config = compose_run({"recipe": recipe, **overrides}).model
    torch.manual_seed(0)
    model = Tavae(config, VOCABULARY, max_length=9).double()
    if config.conjugate_topics and config.topics:
        # The initial weights are zero, so the prior would not depend on z_s.
        model.topics.to_prior.weight.data.normal_(std=0.3)
    return model


def build_small_batch(lengths=(5, 9, 1, 7, 4, 6, 8, 3)):
    generator = torch.Generator().manual_seed(0)
    sentences = [torch.randint(3, 30, (length,), generator=generator).numpy() for length in lengths]
    padded_tokens = Split.from_sentences(sentences).to_padded_array(np.arange(len(sentences)))
    return TokenBatch.from_padded_array(padded_tokens, CPU)


class RecordingRng(BatchRng):
    """A `BatchRng` that appends each noise tensor and dropout mask to `draws`."""

    def __init__(self, batch_size):
        super().__init__(batch_size, [0], CPU)
        self.draws = []

    def _record_draw(self, noise):
        self.draws.append(noise.clone())
        return noise

    def sample_uniform(self, *shape):
        return self._record_draw(super().sample_uniform(*shape))

    def sample_normal(self, *shape):
        return self._record_draw(super().sample_normal(*shape))

    def sample_uniform_per_token(self, batch, feature_count):
        return self._record_draw(super().sample_uniform_per_token(batch, feature_count))

    def apply_dropout(self, x, rate):
        return x * self._record_draw(super().apply_dropout(torch.ones_like(x), rate))


class NoiseReplay:
    """A replacement for `BatchRng` that returns the `draws` of a `RecordingRng` in order."""

    def __init__(self, draws):
        self.draws = iter(draws)

    def __call__(self, *shape):
        return next(self.draws)

    sample_uniform = sample_normal = __call__


def compute_reference_gumbel_softmax(log_p, uniform, temperature, batch):
    """Return softmax((log_p + gumbel) / temperature), (token_count, vocabulary_size).

    `uniform` is the noise that `OutputLayer.sample_gumbel_softmax` drew. Dense noise has one value
    for each word. Sparse noise defines the first arrivals of a Poisson process, and a word with the
    arrival time t has gumbel = -log t - log p.
    """
    uniform = uniform.to(log_p.dtype)
    if uniform.dim() == 2:
        gumbel = -(-uniform.log()).log()
    else:
        uniform = batch.remove_padding(uniform)
        p = log_p.detach().exp()
        arrival_times = (-uniform[..., 0].log()).cumsum(1)
        arrival_ids = sample_token_ids(p, uniform[..., 1:])
        # Every other word arrives after the last of these, with an exponential delay of rate p.
        times = arrival_times[:, -1:] + torch.empty_like(p).exponential_() / p
        times = times.scatter_reduce(1, arrival_ids, arrival_times, "amin")
        gumbel = -times.log() - log_p.detach()
    return ((log_p + gumbel) / temperature).softmax(1)


def compute_reference_encoding(model, embedded, lengths):
    """Return the base Gaussian's mean and log variance, and each sentence's flow as a matrix."""
    encoder = model.encoder
    weights = dict(encoder.lstm.forwards.named_parameters())
    weights |= {f"{name}_reverse": x for name, x in encoder.lstm.backwards.named_parameters()}
    lstm = nn.LSTM(embedded.size(2), encoder.lstm.forwards.hidden_size, bidirectional=True).double()
    packed = pack_padded_sequence(embedded, lengths, batch_first=True, enforce_sorted=False)
    _, (final_hidden, _) = torch.func.functional_call(lstm, weights, (packed,))
    final_state = torch.cat(tuple(final_hidden), 1)
    mean, log_var = encoder.to_gaussian(final_state).chunk(2, 1)
    identity = torch.eye(mean.size(1)).double()
    flow = identity.expand(len(mean), -1, -1)
    v = final_state
    for layer in encoder.flow:  # eq. 16
        v = layer(v)
        flow = (identity - 2 * v[:, :, None] * v[:, None] / (v * v).sum(1)[:, None, None]) @ flow
    return mean, log_var, flow


def build_reference_posterior(mean, log_var, flow):
    """Return q(z_s | x) as a full-covariance Gaussian."""
    covariance = flow @ log_var.exp().diag_embed() @ flow.mT
    return distributions.MultivariateNormal((flow @ mean[..., None])[..., 0], covariance)


def compute_reference_states(model, embedded, z):
    """Return one sentence's decoder states (sequence_length, hidden_size), one step at a time."""
    state = model.decoder.to_state(z).tanh()[None].chunk(2, 1)
    outputs = []
    for token_embedding in embedded:
        output, state = model.decoder.lstm(torch.cat([token_embedding, z])[None], state)
        outputs.append(output[0])
    return torch.stack(outputs)


def compute_reference_logits(model, hidden, z_t):
    """Map one sentence's `hidden` states to logits (sequence_length, vocabulary_size)."""
    decoder = model.decoder
    output_weight = (
        model.embedding.weight if model.config.tied_embeddings else decoder.output.weight
    )
    logits = decoder.project(hidden) @ output_weight.T + decoder.output.bias
    if decoder.topic_bias:
        word_topic_bias = output_weight @ decoder.topic_bias.shift.weight
        logits = logits + decoder.topic_bias.gate(hidden).sigmoid() * (word_topic_bias @ z_t)
    return logits


def compute_reference_mmd(x, y, bandwidth):
    """Return the unbiased estimate of eq. 17, one pair of rows at a time."""

    def compute_kernel(a, b):
        return torch.exp(-(a - b).square().sum() / (2 * bandwidth**2))

    terms = [
        compute_kernel(x[i], x[j]) + compute_kernel(y[i], y[j]) - 2 * compute_kernel(x[i], y[j])
        for i, j in itertools.permutations(range(len(x)), 2)
    ]
    return sum(terms) / len(terms)


def compute_reference_terms(model, batch, draws, guide=None):
    """Return the unweighted terms of `Tavae.forward`, given the noise `draws` that it used."""
    config, topic_model, lengths = model.config, model.topics, batch.host_lengths
    replay_noise = NoiseReplay(draws)
    terms = {}

    def apply_batch_norm(x, norm):
        return (x - x.mean(0)) / (
            x.var(0, correction=0) + norm.eps
        ).sqrt() * norm.weight + norm.bias

    def compute_concentrations(encoder, bag_of_words, z_s):
        features = encoder.layers(bag_of_words)
        if config.posterior_uses_z_s:
            features = torch.cat([features, z_s], 1)
        return apply_batch_norm(encoder.to_alpha(features), encoder.norm).clamp(-9, 9).exp()

    def compute_bag_of_words(token_weights):
        counts = torch.stack([sentence.sum(0) for sentence in token_weights.split(lengths)])
        return counts[:, list(VOCABULARY.topic_word_ids)]

    # z_s
    encoder_inputs = model.embedding(batch.tokens[:, 1:]) * replay_noise()
    mean, log_var, flow = compute_reference_encoding(model, encoder_inputs, lengths)
    z_s = (flow @ (mean + replay_noise() * (log_var / 2).exp())[..., None])[..., 0]
    q_s = build_reference_posterior(mean, log_var, flow)
    p_s = distributions.MultivariateNormal(0 * mean[0], torch.eye(mean.size(1)).double())
    terms["kl_s"] = distributions.kl_divergence(q_s, p_s).mean()

    # z_t and the bag of words (eq. 3)
    targets = torch.cat([batch.tokens[i, 1 : length + 1] for i, length in enumerate(lengths)])
    bag_of_words = compute_bag_of_words(F.one_hot(targets, len(VOCABULARY)).double())
    topic_z_s = z_s.detach() if config.conjugate_topics else z_s
    p_t = distributions.Dirichlet(topic_model.to_prior(topic_z_s).exp())
    alpha = compute_concentrations(topic_model.posterior, bag_of_words, topic_z_s)
    if config.conjugate_topics:
        alpha = alpha + p_t.concentration
    if guide is not None:
        # E[log z_k] under a Dirichlet distribution is the derivative of its log normalizer.
        log_normalizer = (alpha.lgamma().sum(1) - alpha.sum(1).lgamma()).sum()
        (expected_log_z,) = torch.autograd.grad(log_normalizer, alpha, create_graph=True)
        terms["guide"] = -(guide * expected_log_z).sum(1).mean()
        alpha = alpha + config.guide_counts * guide
    q_t = distributions.Dirichlet(alpha)
    z_t = Dirichlet(q_t.concentration).rsample_log(replay_noise).exp()
    terms["kl_t"] = distributions.kl_divergence(q_t, p_t).mean()
    word_logits = apply_batch_norm(topic_model.to_words(z_t), topic_model.word_norm)
    terms["bow"] = -(bag_of_words * word_logits.log_softmax(1)).sum(1).mean()

    # The decoder (eq. 4)
    decoder_inputs = model.embedding(batch.tokens[:, :-1]) * replay_noise()
    dropout_mask = replay_noise()
    z = torch.cat([z_s, z_t], 1)
    logits = []
    for i, length in enumerate(lengths):
        hidden = compute_reference_states(model, decoder_inputs[i, :length], z[i])
        logits.append(compute_reference_logits(model, hidden * dropout_mask[i, :length], z_t[i]))
    log_p = torch.cat(logits).log_softmax(1)
    terms["nll"] = F.nll_loss(log_p, targets, reduction="sum") / len(batch)

    # The discriminator (eq. 7)
    soft_tokens = compute_reference_gumbel_softmax(log_p, replay_noise(), config.temperature, batch)
    soft_bag_of_words = compute_bag_of_words(soft_tokens)
    if config.conjugate_topics:
        frozen_encoder = copy.deepcopy(topic_model.posterior).requires_grad_(False)
        alpha = compute_concentrations(frozen_encoder, soft_bag_of_words, z_s.detach())
        posterior_mean = distributions.Dirichlet(alpha + p_t.concentration.detach()).mean
        log_q = (z_t.detach() * posterior_mean.log()).sum(1)
    else:
        alpha = compute_concentrations(topic_model.posterior, soft_bag_of_words, z_s.detach())
        log_q = distributions.Dirichlet(alpha).log_prob(z_t.detach())
    terms["discriminator"] = -log_q.mean()

    prior_z_t = Dirichlet(p_t.concentration).rsample_log(replay_noise).exp()
    terms["mmd"] = compute_reference_mmd(z_t, prior_z_t, config.mmd_bandwidth)
    return terms
