"""The log-space Dirichlet distribution, and the MMD between its samples."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import special, stats

from tavae_dist.models.tavae.dirichlet import Dirichlet
from tavae_dist.models.tavae.mmd import compute_mmd
from tavae_dist.nn.rng import BatchRng

CPU = torch.device("cpu")


def sample_log_z(alpha, sample_count, seed=0):
    return Dirichlet(alpha.expand(sample_count, -1)).rsample_log(
        BatchRng(sample_count, [seed], CPU)
    )


@pytest.mark.parametrize("concentrations", [[0.1, 0.3, 2.0], [1.0, 1.0, 1.0], [40.0, 3.0, 700.0]])
def test_samples_have_beta_marginal_and_analytic_gradient(concentrations):
    alpha = torch.tensor(concentrations).double().requires_grad_()
    alpha_0, alpha_sum = alpha[0].item(), sum(concentrations)
    log_z = sample_log_z(alpha, 100_000)
    marginal = stats.beta(alpha_0, alpha_sum - alpha_0)
    assert stats.kstest(log_z[:, 0].detach().exp(), marginal.cdf).pvalue > 1e-3
    # E[log z_0] = digamma(alpha_0) - digamma(alpha_sum)
    expected = special.polygamma(1, alpha_0) * np.eye(3)[0] - special.polygamma(1, alpha_sum)
    (actual,) = torch.autograd.grad(log_z[:, 0].mean(), alpha)
    np.testing.assert_allclose(actual, expected, rtol=0.02)


def test_log_prob_matches_scipy():
    alpha, z = np.array([0.2, 3.0, 1.5]), np.array([0.1, 0.6, 0.3])
    actual = Dirichlet(torch.tensor(alpha)[None]).log_prob(torch.tensor(z).log()[None])
    assert actual.item() == pytest.approx(stats.dirichlet(alpha).logpdf(z))


@given(st.lists(st.floats(-1e4, 1e4, width=32), min_size=4, max_size=40))
def test_densities_kl_and_gradients_are_finite_for_extreme_logits(values):
    logits = torch.tensor(values[: len(values) // 2 * 2]).view(2, 1, -1).requires_grad_()
    q, p = Dirichlet.from_logits(logits[0]), Dirichlet.from_logits(logits[1])
    log_z = q.rsample_log(BatchRng(1, [0], CPU))
    total = q.log_prob(log_z) + p.log_prob(log_z) + q.compute_kl(p)
    assert log_z.exp().sum().item() == pytest.approx(1)
    assert q.compute_kl(p) >= -1e-6
    assert total.isfinite()
    assert torch.autograd.grad(total, logits)[0].isfinite().all()


def test_mmd_is_zero_for_equal_distributions_and_large_for_different_ones():
    uniform_alpha = torch.ones(50).double()
    sparse_alpha = torch.full((50,), 0.01).double()
    lambda_info = 500

    def compute_mean_mmd(first_alpha, second_alpha):
        estimates = []
        for index in range(100):
            x = sample_log_z(first_alpha, 32, seed=2 * index).exp()
            y = sample_log_z(second_alpha, 32, seed=2 * index + 1).exp()
            estimates.append(compute_mmd(x, y, bandwidth=0.5))
        return np.mean(estimates)

    assert abs(lambda_info * compute_mean_mmd(uniform_alpha, uniform_alpha)) < 0.2
    assert lambda_info * compute_mean_mmd(uniform_alpha, sparse_alpha) > 20
