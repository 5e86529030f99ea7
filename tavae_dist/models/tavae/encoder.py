"""The encoder q(z_s | x): a Bi-LSTM, a diagonal Gaussian and a Householder flow (section 2.4)."""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tavae_dist.models.tavae.config import TavaeConfig
from tavae_dist.nn.bilstm import BiLstm
from tavae_dist.nn.fusion import fusible


class SequencePosterior(NamedTuple):
    """A batch of distributions q(z_s | x): diagonal Gaussians followed by reflections."""

    mean: Tensor  # (batch_size, latent_size), of the Gaussian before the flow
    log_var: Tensor  # (batch_size, latent_size)
    reflections: Tensor  # (batch_size, flow_depth, latent_size): the unit vectors v_k of eq. 16

    def transform_noise(self, noise: Tensor) -> Tensor:
        """Return z_s for standard normal `noise`, both (batch_size, latent_size) (eq. 16).

        All reflections are applied at once. Reflection k subtracts c_k v_k, where
        c_k = 2 v_k . (z_0 - sum over j < k of c_j v_j), which is a triangular system for c.
        """
        z_0 = torch.addcmul(self.mean, noise, (self.log_var / 2).exp())
        v = self.reflections
        flow_depth = v.size(1)
        if flow_depth == 0:
            return z_0
        dot_products = 2 * (v @ torch.cat([v, z_0[:, None]], 1).mT)
        gram, projections = dot_products.split([flow_depth, 1], 2)
        c = torch.linalg.solve_triangular(gram, projections, upper=False, unitriangular=True)
        return z_0 - (c * v).sum(1)

    @property
    def flow_mean(self) -> Tensor:
        """The mean of z_s after the flow, (batch_size, latent_size)."""
        return self.transform_noise(torch.zeros_like(self.mean))

    def compute_pairwise_log_prob(self, z_s: Tensor) -> Tensor:
        """Return the log density of each point under each sentence's posterior.

        `z_s` is (point_count, latent_size), and the result is (point_count, batch_size).
        """
        z = z_s[:, None]
        for v in reversed(self.reflections.unbind(1)):  # a reflection is its own inverse
            z = z - 2 * v * (v * z).sum(2, keepdim=True)
        terms = (z - self.mean).square() / self.log_var.exp() + self.log_var + math.log(math.tau)
        return -terms.sum(2) / 2

    @fusible
    def compute_kl(self) -> Tensor:
        """Return KL(q(z_s | x) || N(0, I)), (batch_size,) (eq. 6).

        N(0, I) is invariant under reflections, so the KL does not depend on the flow.
        """
        return (self.mean.square() + self.log_var.exp() - 1 - self.log_var).sum(1) / 2

    def compute_log_prior_over_posterior(self, noise: Tensor, z_s: Tensor) -> Tensor:
        """Return log p(z_s) - log q(z_s | x), (batch_size,), for `z_s = transform_noise(noise)`.

        Reflections preserve volume, so there is no Jacobian term.
        """
        return (noise.square() + self.log_var - z_s.square()).sum(1) / 2


class SequenceEncoder(nn.Module):
    def __init__(self, config: TavaeConfig) -> None:
        super().__init__()
        hidden_size = config.encoder_size or config.hidden_size  # of each direction
        self.lstm = BiLstm(config.embedding_size, hidden_size)
        self.to_gaussian = nn.Linear(2 * hidden_size, 2 * config.latent_size)
        # The first reflection vector is computed from the Bi-LSTM's state, and each later one from
        # the previous vector.
        self.flow = nn.ModuleList(
            nn.Linear(2 * hidden_size if k == 0 else config.latent_size, config.latent_size)
            for k in range(config.flow_depth)
        )

    def forward(self, embedded: Tensor, lengths: Tensor) -> SequencePosterior:
        """Encode `embedded` (batch_size, sequence_length, embedding_size), padded on the right.

        `lengths` is (batch_size,).
        """
        final_state = self.lstm(embedded, lengths)
        v = final_state
        vectors = []
        for layer in self.flow:
            v = layer(v)
            vectors.append(v)
        mean, log_var = self.to_gaussian(final_state).chunk(2, 1)
        if not vectors:
            return SequencePosterior(mean, log_var, mean.new_empty(len(mean), 0, mean.size(1)))
        return SequencePosterior(mean, log_var, _normalize_vectors(torch.stack(vectors, 1)))


@fusible
def _normalize_vectors(vectors: Tensor) -> Tensor:
    return F.normalize(vectors, dim=2)
