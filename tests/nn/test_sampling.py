"""Categorical sampling and top-p filtering."""

import torch
from hypothesis import given
from hypothesis import strategies as st

from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.sampling import apply_top_p, sample_token_ids

CPU = torch.device("cpu")


@given(st.lists(st.sampled_from([0.0, 0.0, 1e-3, 0.3, 1.0]), min_size=1, max_size=70).filter(any))
def test_samples_follow_distribution_and_exclude_zero_probability_tokens(weights):
    sample_count = 20_000
    probs = torch.tensor(weights) / sum(weights)
    uniform = BatchRng(1, [len(weights)], CPU).sample_uniform(sample_count, 2)
    extreme_values = torch.tensor([1e-38, 1 - 2**-24])
    uniform[0, :4] = torch.cartesian_prod(extreme_values, extreme_values)
    token_ids = sample_token_ids(probs[None], uniform)[0]
    frequencies = token_ids.bincount(minlength=len(probs)) / sample_count
    assert (frequencies[probs == 0] == 0).all()
    assert ((frequencies - probs).abs() <= 5 * (probs / sample_count).sqrt() + 3e-4).all()


@given(st.lists(st.integers(0, 20), min_size=1).filter(any), st.integers(0, 99))
def test_top_p_retains_token_if_more_probable_tokens_sum_below_top_p(counts, percent):
    top_p = (percent + 0.371) / 100  # the offset avoids equality with a cumulative probability
    probs = torch.tensor([counts]).double() / sum(counts)
    expected = [
        sum(other for other in counts if other > count) / sum(counts) < top_p for count in counts
    ]
    assert (apply_top_p(probs, top_p)[0] > 0).tolist() == expected
