"""The Dirichlet distribution in log space, where sparse samples do not underflow."""

from typing import NamedTuple

import torch
from torch import Tensor

from tavae_dist.nn.fusion import fusible
from tavae_dist.nn.rng import BatchRng

_MAX_ABS_LOG_ALPHA = 9.0
_PROPOSAL_COUNT = 8  # for rejection sampling; each is accepted with probability above 0.95


class Dirichlet(NamedTuple):
    """A batch of Dirichlet distributions."""

    # The concentrations (batch_size, topic_count). They are float64, because a log density is a
    # difference of large terms.
    alpha: Tensor

    @classmethod
    def from_logits(cls, logits: Tensor) -> "Dirichlet":
        """Use `logits` (batch_size, topic_count), clamped, as log alpha."""
        return cls(logits.double().clamp(-_MAX_ABS_LOG_ALPHA, _MAX_ABS_LOG_ALPHA).exp())

    @property
    def mean(self) -> Tensor:
        """E[z], (batch_size, topic_count)."""
        return self.alpha / self.alpha.sum(1, keepdim=True)

    @property
    def expected_log_z(self) -> Tensor:
        """E[log z], (batch_size, topic_count)."""
        return self.alpha.digamma() - self.alpha.sum(1, keepdim=True).digamma()

    def rsample_log(self, rng: BatchRng) -> Tensor:
        """Return a reparameterized sample of log z, (batch_size, topic_count)."""
        topic_count = self.alpha.size(1)
        uniform = rng.sample_uniform(topic_count)
        proposal_noise = rng.sample_normal(topic_count, _PROPOSAL_COUNT)
        acceptance_noise = rng.sample_uniform(topic_count, _PROPOSAL_COUNT)
        return _transform_noise(self.alpha, uniform, proposal_noise, acceptance_noise)

    @fusible
    def log_prob(self, log_z: Tensor) -> Tensor:
        """Return the log density (batch_size,) of z, given `log_z` (batch_size, topic_count)."""
        return ((self.alpha - 1) * log_z).sum(1) - self._compute_log_normalizer()

    def compute_pairwise_log_prob(self, log_z: Tensor) -> Tensor:
        """Return the log density of each point under each distribution.

        `log_z` is (point_count, topic_count), and the result is (point_count, batch_size).
        """
        return log_z @ (self.alpha - 1).T - self._compute_log_normalizer()

    @fusible
    def compute_kl(self, other: "Dirichlet") -> Tensor:
        """Return KL(self || other), (batch_size,)."""
        expectation = ((self.alpha - other.alpha) * self.expected_log_z).sum(1)
        return expectation + other._compute_log_normalizer() - self._compute_log_normalizer()

    def _compute_log_normalizer(self) -> Tensor:
        """Return the log of the multivariate beta function of `alpha`, (batch_size,)."""
        return self.alpha.lgamma().sum(1) - self.alpha.sum(1).lgamma()


@fusible
def _transform_noise(
    alpha: Tensor, uniform: Tensor, proposal_noise: Tensor, acceptance_noise: Tensor
) -> Tensor:
    """Return log z, by normalizing Gamma(alpha) = Gamma(alpha + 1) * uniform ** (1 / alpha)."""
    gamma = _sample_gamma(alpha + 1, proposal_noise.double(), acceptance_noise.double())
    return torch.addcdiv(gamma.log(), uniform.double().log(), alpha).log_softmax(1)


def _sample_gamma(concentration: Tensor, normal: Tensor, uniform: Tensor) -> Tensor:
    """Sample Gamma(concentration, 1) by Marsaglia and Tsang's method, whose symbols are d and v.

    `concentration` is (batch_size, topic_count) and at least 1. The noise `normal` and `uniform`
    is (batch_size, topic_count, proposal_count). Unlike torch's sampler, this one consumes a fixed
    amount of noise, so the rejections of one row do not change the sample of another.
    """
    detached_concentration = concentration.detach()
    d = (detached_concentration - 1 / 3)[..., None]
    v = torch.addcdiv(torch.ones_like(d), normal, d.sqrt(), value=1 / 3).pow(3).relu()
    is_accepted = uniform.log() < torch.addcmul(d * (1 - v + v.log()), normal, normal, value=0.5)
    first_accepted = is_accepted.int().argmax(2, keepdim=True)
    sample = (d * v).gather(2, first_accepted)[..., 0].clamp_min(1e-300)
    if not concentration.requires_grad:
        return sample
    # Add a zero that carries the implicit gradient of `torch.distributions.Gamma.rsample`.
    gradient = torch._standard_gamma_grad(detached_concentration, sample)
    return torch.addcmul(sample, concentration - detached_concentration, gradient)
