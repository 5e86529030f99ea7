"""The perplexity estimators against closed-form values and numerical integration."""

import numpy as np
import pytest
import torch
from reference_tavae import (
    CPU,
    build_small_batch,
    build_small_tavae,
    compute_reference_logits,
    compute_reference_states,
)
from scipy import special

from tavae_dist.metrics.perplexity import compute_perplexities_from_sums, sum_likelihood_terms
from tavae_dist.models.tavae.likelihood import sample_importance_weights
from tavae_dist.nn.token_batch import TokenBatch


@torch.no_grad()
def integrate_log_likelihood(model, tokens):
    """Return log p(tokens) by quadrature, for a model with a 2-D z_s and two topics.

    It uses Gauss-Hermite quadrature for z_s, and Gauss-Jacobi quadrature for z_t on the simplex.
    """
    nodes, weights = special.roots_hermitenorm(9)
    nodes, weights = torch.tensor(nodes), torch.tensor(weights / weights.sum())
    z_s_nodes, z_s_weights = torch.cartesian_prod(nodes, nodes), weights.outer(weights).flatten()
    embedded = model.embedding(tokens[:-1])
    likelihood = 0.0
    for z_s, z_s_weight in zip(z_s_nodes, z_s_weights, strict=True):
        alpha_0, alpha_1 = model.topics.to_prior(z_s).exp().tolist()
        jacobi_nodes, jacobi_weights = special.roots_jacobi(6, alpha_1 - 1, alpha_0 - 1)
        z_t_weights = jacobi_weights / jacobi_weights.sum()
        for proportion, z_t_weight in zip((jacobi_nodes + 1) / 2, z_t_weights, strict=True):
            z_t = torch.tensor([proportion, 1 - proportion])
            hidden = compute_reference_states(model, embedded, torch.cat([z_s, z_t]))
            logits = compute_reference_logits(model, hidden, z_t)
            log_prob = logits.log_softmax(1).gather(1, tokens[1:, None]).sum()
            likelihood += z_s_weight * z_t_weight * log_prob.exp()
    return likelihood.log().item()


def repeat_sentences(batch, repeat_count):
    return TokenBatch.from_padded_array(
        batch.tokens.repeat_interleave(repeat_count, 0).numpy(), CPU
    )


def test_perplexities_match_closed_form_values():
    sums = sum_likelihood_terms(
        log_weight=np.log([[0.1, 0.3], [0.02, 0.08]]),
        nll=np.array([[1.0, 2.0], [3.0, 2.0]]),
        kl_s=np.full((2, 2), 0.5),
        kl_t=np.array([[1.0, 0.0], [2.0, 1.0]]),
    )
    assert compute_perplexities_from_sums(sums, sentence_count=2, token_count=4) == pytest.approx(
        {
            "ppl": (0.2 * 0.05) ** -0.25,
            "ppl_elbo": np.exp((4 + 1 + 2) / 4),
            "ppl_reconstruction": np.exp(4 / 4),
            "kl_s": 0.5,
            "kl_t": 1.0,
        }
    )


def test_importance_weighted_ppl_converges_to_exact_value_and_elbo_does_not():
    model = build_small_tavae(latent_size=2, topics=2).eval()
    batch = build_small_batch([2, 4, 3])
    model.decoder.output.weight.data *= 8  # so that the logits depend strongly on the latents
    model.encoder.to_gaussian.bias.data += torch.tensor([0.5, -0.3, 0.6, 0.2])
    model.topics.posterior.norm.bias.data -= 0.7
    token_count = sum(batch.host_lengths)
    log_likelihood = sum(
        integrate_log_likelihood(model, tokens[: length + 1])
        for tokens, length in zip(batch.tokens, batch.host_lengths, strict=True)
    )
    exact_ppl = np.exp(-log_likelihood / token_count)

    terms = sample_importance_weights(model, repeat_sentences(batch, 2000), 10, [0])
    terms = {name: term.reshape(3, -1).numpy() for name, term in terms.items()}
    metrics = compute_perplexities_from_sums(sum_likelihood_terms(**terms), 3, token_count)
    assert metrics["ppl"] == pytest.approx(exact_ppl, rel=3e-3)
    assert metrics["ppl_elbo"] > 1.2 * exact_ppl
    # The ELBO equals the mean log weight, which checks the closed-form KL terms against sampling.
    sampled_elbo = terms["log_weight"].mean(1).sum()
    assert metrics["ppl_elbo"] == pytest.approx(np.exp(-sampled_elbo / token_count), rel=1e-2)


def test_prior_proposals_remove_bias_of_narrow_posterior():
    batch = build_small_batch([4])

    def compute_estimation_error(prior_proposals):
        model = build_small_tavae(
            "tuned", latent_size=2, topics=2, prior_proposals=prior_proposals
        ).eval()
        model.decoder.topic_bias.shift.weight.data *= 10
        model.topics.posterior.norm.bias.data = torch.tensor([5.0, -5.0]).double()
        terms = sample_importance_weights(model, repeat_sentences(batch, 4000), 10, [0])
        estimate = terms["log_weight"].exp().mean().log().item()
        return estimate - integrate_log_likelihood(model, batch.tokens[0])

    assert compute_estimation_error(0.35) == pytest.approx(0, abs=0.02)
    assert compute_estimation_error(0) < -0.2
