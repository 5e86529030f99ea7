"""Metrics of how much information a latent variable holds about its sentence."""

import numpy as np
from scipy import special

from tavae_dist.data.corpus import FloatArray

COLLAPSE_THRESHOLD_NATS = 0.5  # a mutual information below this counts as posterior collapse
ACTIVE_UNIT_VARIANCE_THRESHOLD = (
    0.01  # a latent dimension is active if its posterior mean has a higher variance
)


def count_active_units(posterior_means: FloatArray) -> int:
    """Return the number of active latent dimensions (Burda et al. 2016).

    `posterior_means` is (sentence_count, latent_size).
    """
    return int(np.sum(posterior_means.var(0) > ACTIVE_UNIT_VARIANCE_THRESHOLD))


def compute_mutual_information(log_q: FloatArray) -> float:
    """Estimate the mutual information of a sentence x and its latent z, in nats.

    `log_q` is (sentence_count, sentence_count), where `log_q[i, j]` is log q(z_i | x_j) and z_i is
    drawn from q(z | x_i). The aggregate posterior is the mean over these sentences, so the estimate
    cannot exceed log(sentence_count).
    """
    return float(np.mean(log_q.diagonal() - special.logsumexp(log_q, 1)) + np.log(len(log_q)))
