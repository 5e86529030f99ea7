"""The all-gather of `BatchRng`."""

import pytest
import torch

from tavae_dist.nn.rng import BatchRng

CPU = torch.device("cpu")
GLOBAL_ROWS = torch.arange(1.0, 9.0).view(4, 2)


def test_gather_batch_needs_no_all_reduce_if_all_rows_are_local():
    assert BatchRng(4, [0], CPU).gather_batch(GLOBAL_ROWS).equal(GLOBAL_ROWS)


def test_gather_batch_combines_the_rows_of_all_ranks():
    first_rank_contribution = torch.cat([GLOBAL_ROWS[:2], torch.zeros(2, 2)])
    rng = BatchRng(4, [0], CPU, slice(2, 4), all_reduce_sum=lambda x: x + first_rank_contribution)
    assert rng.gather_batch(GLOBAL_ROWS[2:]).equal(GLOBAL_ROWS)


def test_gather_batch_raises_if_rows_are_missing_and_there_is_no_all_reduce():
    rng = BatchRng(4, [0], CPU, slice(2, 4))
    with pytest.raises(RuntimeError, match=r"got 2 of .* 4 rows.* without all_reduce_sum"):
        rng.gather_batch(GLOBAL_ROWS[2:])
