"""Posterior samples for the estimates of log p(x) and of mutual information."""

from collections.abc import Sequence

import torch
from torch import Tensor

from tavae_dist.models.tavae.model import Tavae
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.token_batch import TokenBatch


@torch.no_grad()
def sample_importance_weights(
    model: Tavae,
    batch: TokenBatch,
    sample_count: int,
    seed: Sequence[int],
    decoder_batch: TokenBatch | None = None,
) -> dict[str, Tensor]:
    """Sample each sentence's latents `sample_count` times. `model` must be in evaluation mode.

    Return these float64 tensors:

    - "log_weight" (batch_size, sample_count): the log of p(x | z) p(z_s) p(z_t | z_s) divided by
      the proposal's density.
    - "nll", "kl_s" and "kl_t" (batch_size, posterior_sample_count): -log p(x | z) and the
      closed-form KL divergences, for those samples whose z_t is from the posterior.

    The fraction `prior_proposals` of the samples takes z_t from its prior, because a posterior that
    is concentrated on one topic would never propose the other topics that explain the sentence.
    """
    rng = BatchRng(len(batch), seed, batch.tokens.device)
    topic_model = model.topics
    decoder_batch = decoder_batch or batch
    embedded = model.decoder_embedding(decoder_batch.tokens[:, :-1])
    q_s = model.encode(batch) if model.encoder else None
    bag_of_words = topic_model.compute_bag_of_words(batch) if topic_model else None
    if q_s is None:  # without latents, one pass gives the exact likelihood
        sample_count = 1
    prior_sample_count = int(sample_count * model.config.prior_proposals) if topic_model else 0
    proposal_sample_counts = torch.tensor(
        [sample_count - prior_sample_count, prior_sample_count]
    ).double()
    log_posterior_fraction, log_prior_fraction = (
        (proposal_sample_counts / sample_count).log().tolist()
    )

    samples = []
    for sample_index in range(sample_count):
        z = embedded.new_zeros(len(batch), 0)
        log_ratio = kl_s = kl_t = embedded.new_zeros(len(batch), dtype=torch.float64)
        if q_s is not None:
            noise = rng.sample_normal(model.config.latent_size)
            z = z_s = q_s.transform_noise(noise)
            log_ratio = q_s.compute_log_prior_over_posterior(noise, z_s).double()
            kl_s = q_s.compute_kl().double()
        if topic_model and bag_of_words is not None:
            q_t, p_t = topic_model.compute_posterior_and_prior(bag_of_words, z_s, rng)
            log_z_t = (p_t if sample_index < prior_sample_count else q_t).rsample_log(rng)
            log_q, log_p = q_t.log_prob(log_z_t), p_t.log_prob(log_z_t)
            log_proposal = torch.logaddexp(
                log_q + log_posterior_fraction, log_p + log_prior_fraction
            )
            log_ratio = log_ratio + log_p - log_proposal
            kl_t = q_t.compute_kl(p_t)
            z = torch.cat([z_s, log_z_t.exp().to(z_s.dtype)], 1)
        features = model.compute_output_features(decoder_batch, embedded, z)
        token_nll = model.output.compute_nll(features, decoder_batch.targets)
        nll = decoder_batch.sum_per_sentence(token_nll.double())
        samples.append(torch.stack([log_ratio - nll, nll, kl_s, kl_t]))

    log_weight, nll, kl_s, kl_t = torch.stack(samples, 2)
    return {
        "log_weight": log_weight,
        "nll": nll[:, prior_sample_count:],
        "kl_s": kl_s[:, prior_sample_count:],
        "kl_t": kl_t[:, prior_sample_count:],
    }


@torch.no_grad()
def compute_pairwise_log_densities(
    model: Tavae, batch: TokenBatch, seed: Sequence[int]
) -> dict[str, Tensor]:
    """Return a (batch_size, batch_size) matrix for z_s (key "s") and, if present, z_t (key "t").

    Entry (i, j) is the log density of a sample for sentence i under the posterior of sentence j.
    """
    rng = BatchRng(len(batch), seed, batch.tokens.device)
    q_s = model.encode(batch)
    z_s = q_s.transform_noise(rng.sample_normal(model.config.latent_size))
    log_densities = {"s": q_s.compute_pairwise_log_prob(z_s).double()}
    if model.topics:
        bag_of_words = model.topics.compute_bag_of_words(batch)
        q_t, _ = model.topics.compute_posterior_and_prior(bag_of_words, z_s, rng)
        log_densities["t"] = q_t.compute_pairwise_log_prob(q_t.rsample_log(rng))
    return log_densities
