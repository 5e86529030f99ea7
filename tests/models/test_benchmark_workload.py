"""The benchmark's replacement of each task's batch sampler."""

import numpy as np
import pytest
import torch

from tavae_dist.benchmark.workload import FixedBatchSampler, build_workload
from tavae_dist.data.prepare.locate import SHIPPED_DIRECTORY
from tavae_dist.distributed.context import DistributedContext


@pytest.mark.parametrize("workload_name", ["tavae", "ctermgan-adversarial"])
def test_every_update_loads_the_fixed_batch(workload_name):
    path = SHIPPED_DIRECTORY / "cr" / "negative.txt"
    workload = build_workload(workload_name, path, min_vocabulary_size=0, step_count=2)
    split = workload.corpus.splits["train"]
    batch_sampler = FixedBatchSampler(split, workload.config.train.batch_size, 0)
    plan = workload.build_plan(DistributedContext(torch.device("cpu")), batch_sampler)
    updates = [update for phase in plan.phases for update in phase.updates]
    for indices in workload.batches:
        batch_sampler.indices = indices
        for update in updates:
            tokens = update.load_batch(0, 0).arrays["tokens"]
            np.testing.assert_array_equal(tokens, split.to_padded_array(indices))
