"""Perplexity estimators for latent-variable models, and their protocols."""

import numpy as np
from scipy import sparse, special

from tavae_dist.data.corpus import FloatArray

PER_TOKEN_PROTOCOL = "per token, counting the end token and <unk>"
PER_WORD_PROTOCOL = "per word or punctuation mark, counting the end token"
PROTOCOLS = {
    "ppl": f"importance-weighted over z_s and z_t, {PER_TOKEN_PROTOCOL}",
    "ppl_elbo": f"from the ELBO, with both KL terms at weight 1, {PER_TOKEN_PROTOCOL}",
    "ppl_reconstruction": (
        "not a likelihood: given latents inferred from the very sentence, no KL, "
        f"{PER_TOKEN_PROTOCOL}"
    ),
    "kl_s": "KL(q(z_s | x) || p(z_s)) in nats per sentence",
    "kl_t": "KL(q(z_t | x, z_s) || p(z_t | z_s)) in nats per sentence",
}


def sum_likelihood_terms(
    log_weight: FloatArray, nll: FloatArray, kl_s: FloatArray, kl_t: FloatArray
) -> FloatArray:
    """Return the sums over sentences of the marginal NLL, `nll`, `kl_s` and `kl_t`, as shape (4,).

    All arguments are (sentence_count, sample_count). `log_weight` is the log importance weight, and
    `nll` is the reconstruction NLL. The results can be summed over batches and ranks.
    """
    log_marginal = np.logaddexp.reduce(log_weight, axis=1) - np.log(log_weight.shape[1])
    term_sums = [term.mean(axis=1).sum() for term in (nll, kl_s, kl_t)]
    return np.array([-log_marginal.sum(), *term_sums])


def compute_perplexities_from_sums(
    sums: FloatArray, sentence_count: int, token_count: int
) -> dict[str, float]:
    """Return the metrics in `PROTOCOLS` from `sums`, the (4,) result of `sum_likelihood_terms`."""
    marginal_nll, nll, kl_s, kl_t = sums
    with np.errstate(over="ignore"):  # a diverged model has an infinite perplexity
        return {
            "ppl": float(np.exp(marginal_nll / token_count)),
            "ppl_elbo": float(np.exp((nll + kl_s + kl_t) / token_count)),
            "ppl_reconstruction": float(np.exp(nll / token_count)),
            "kl_s": float(kl_s / sentence_count),
            "kl_t": float(kl_t / sentence_count),
        }


def compute_lda_elbo(
    word_distributions: FloatArray, bags: sparse.csr_array, mixtures: FloatArray
) -> FloatArray:
    """Return each document's ELBO under LDA with the prior Dirichlet(1 / topic_count).

    `word_distributions` is (topic_count, word_count), `bags` holds (document_count, word_count)
    counts, and `mixtures` holds (document_count, topic_count) posterior means. The result is
    (document_count,).
    """
    topic_count = len(word_distributions)
    gamma = mixtures * (1 + bags.sum(1))[:, None]  # the Dirichlet posterior's concentration
    expected_log_mixtures = special.digamma(gamma) - special.digamma(gamma.sum(1, keepdims=True))
    kl = (
        ((gamma - 1 / topic_count) * expected_log_mixtures - special.gammaln(gamma)).sum(1)
        + special.gammaln(gamma.sum(1))
        + topic_count * special.gammaln(1 / topic_count)
    )
    # These arrays have one entry for each nonzero count in `bags`.
    document_indices = np.repeat(np.arange(len(gamma)), np.diff(bags.indptr))
    topic_weights = np.exp(expected_log_mixtures)[document_indices]
    word_probs = np.einsum("ik,ki->i", topic_weights, word_distributions[:, bags.indices])
    return np.bincount(document_indices, bags.data * np.log(word_probs), len(gamma)) - kl
