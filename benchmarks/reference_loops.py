"""Unoptimized implementations of sampling and importance weighting, on a trained model's layers."""

import math

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tavae_dist.data.corpus import IntArray, Split
from tavae_dist.data.vocabulary import END, PAD, START
from tavae_dist.models.ctermgan.generation import CtermganTextGenerator
from tavae_dist.models.ctermgan.generator import RecurrentGenerator
from tavae_dist.models.tavae.generation import TavaeTextGenerator
from tavae_dist.models.tavae.model import Tavae
from tavae_dist.nn.decoding import DecoderState
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.token_batch import TokenBatch

CPU = torch.device("cpu")
PERPLEXITY_BATCH_SIZE = 64


@torch.no_grad()
def generate_sentences(
    text_generator: TavaeTextGenerator | CtermganTextGenerator, batch_size: int
) -> list[str]:
    """Sample one batch for topic 1. Every sentence is decoded to the maximum length."""
    topic_ids = torch.ones(batch_size, dtype=torch.long)
    mixtures = F.one_hot(topic_ids, text_generator.topic_count).float()
    model: Tavae | RecurrentGenerator
    if isinstance(text_generator, TavaeTextGenerator):
        model = text_generator.model
        decoder = model.decoder
        assert decoder.to_state is not None
        output_layer = decoder.output
        z = torch.cat([torch.randn(batch_size, model.config.latent_size), mixtures], 1)
        state = tuple(decoder.to_state(z).tanh()[None].chunk(2, 2))

        def decode_step(embeddings: Tensor, state: DecoderState) -> tuple[Tensor, DecoderState]:
            hidden, state = decoder.lstm(torch.cat([embeddings, z], 1)[:, None], state)
            return decoder.compute_output_features(hidden[:, 0], z), state
    else:
        model = text_generator.generator
        assert model.f_theta is not None
        output_layer = model.output
        bound_cell = model.core.bind_to_batch(batch_size, model.f_theta(mixtures))
        state = bound_cell.initial_state

        def decode_step(embeddings: Tensor, state: DecoderState) -> tuple[Tensor, DecoderState]:
            return bound_cell.step(bound_cell.project_inputs(embeddings), state)

    tokens = [torch.full((batch_size,), START)]
    for _ in range(model.max_sequence_length):
        features, state = decode_step(model.embedding(tokens[-1]), state)
        logits = F.linear(features, output_layer.weight, output_layer.bias)
        probabilities = (logits / text_generator.temperature).softmax(1)
        tokens.append(torch.multinomial(probabilities, 1)[:, 0])
    sentences = []
    for token_ids in torch.stack(tokens[1:], 1).tolist():
        length = token_ids.index(END) if END in token_ids else len(token_ids)
        sentences.append(text_generator.vocabulary.decode(token_ids[:length]))
    return sentences


@torch.no_grad()
def compute_perplexity(model: Tavae, split: Split, order: IntArray, sample_count: int) -> float:
    """Return the importance-weighted perplexity per token, with one forward pass per sample.

    Padded batches are taken in `order`, a (sentence_count,) permutation of the sentences.
    """
    log_likelihood = 0.0
    batch_starts = range(PERPLEXITY_BATCH_SIZE, len(order), PERPLEXITY_BATCH_SIZE)
    for indices in np.split(order, batch_starts):
        batch = TokenBatch.from_padded_array(split.to_padded_array(indices), CPU)
        rng = BatchRng(len(indices), [0], CPU)
        log_weights = torch.stack(
            [_sample_log_weights(model, batch, rng) for _ in range(sample_count)]
        )
        log_likelihood += float((log_weights.logsumexp(0) - math.log(sample_count)).sum())
    token_count = len(split.tokens) + len(split)  # each sentence also has an end token
    return math.exp(-log_likelihood / token_count)


def _sample_log_weights(model: Tavae, batch: TokenBatch, rng: BatchRng) -> Tensor:
    """Return log p(x, z) - log q(z | x) of shape (batch_size,), for one z ~ q(z | x)."""
    decoder, topic_model = model.decoder, model.topics
    assert topic_model is not None
    q_s = model.encode(batch)
    noise = rng.sample_normal(model.config.latent_size)
    z_s = q_s.transform_noise(noise)
    bag_of_words = topic_model.compute_bag_of_words(batch)
    q_t, p_t = topic_model.compute_posterior_and_prior(bag_of_words, z_s, rng)
    log_z_t = q_t.rsample_log(rng)
    z = torch.cat([z_s, log_z_t.exp().float()], 1)
    hidden = decoder(model.embedding(batch.tokens[:, :-1]), z).flatten(0, 1)
    features = decoder.compute_output_features(
        hidden, z.repeat_interleave(batch.sequence_length, 0)
    )
    logits = F.linear(features, decoder.output.weight, decoder.output.bias)
    targets = batch.tokens[:, 1:].flatten()
    nll = F.cross_entropy(logits, targets, ignore_index=PAD, reduction="none")
    log_ratio = (
        q_s.compute_log_prior_over_posterior(noise, z_s)
        + p_t.log_prob(log_z_t)
        - q_t.log_prob(log_z_t)
    )
    return log_ratio - nll.view(len(batch), -1).sum(1)
