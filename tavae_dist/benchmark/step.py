"""Timing of the training step that `tavae train` runs."""

import time
from collections.abc import Sequence
from contextlib import closing
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TypedDict

import torch

from tavae_dist.benchmark.counting import OperatorCounts, count_operators
from tavae_dist.benchmark.workload import (
    FixedBatchSampler,
    Workload,
    build_workload,
    select_interval_midpoints,
)
from tavae_dist.config.schema import StrategyConfig
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.distributed.devices import configure_cpu_runtime, select_device
from tavae_dist.distributed.numerics import use_reproducible_numerics
from tavae_dist.training.scheduler import StepIterator, interleave_runs, wait_for_stream
from tavae_dist.training.step import StepExecutor

_CPU_WARMUP_STEPS = 2


class BenchmarkReport(TypedDict):
    """The output of `tavae bench --json`."""

    work: str  # the workload's name
    vocab: int
    topic_vocab: int
    device: str
    threads: int
    runs: int
    setup_seconds: float  # the duration of the warm-up steps
    seconds_per_step: float
    sentences_per_second: float
    tokens_per_second: int
    gradient_bytes: int  # summed over the updates of one step
    operator_calls: int  # this and `host_reads` are the `OperatorCounts` of one step
    host_reads: int
    graphs: int  # CUDA graphs per run
    eager_fallback: bool  # whether a run had to stop using CUDA graphs


def benchmark_step(
    workload_name: str,
    path: Path,
    min_vocabulary_size: int | None,
    step_count: int,
    device: str,
    run_count: int = 1,
) -> BenchmarkReport:
    """Time `step_count` training steps on the sentences in the file `path`.

    If `run_count` is above 1, that many independent runs share the process, and the reported
    rates are their totals.
    """
    workload = build_workload(workload_name, path, min_vocabulary_size or 0, step_count)
    configure_cpu_runtime()
    dist_context = DistributedContext(select_device(device))
    if dist_context.pads_batches:  # two passes capture and verify every CUDA graph
        warmup_indices = list(range(step_count)) * 2
    else:
        warmup_indices = list(range(min(_CPU_WARMUP_STEPS, step_count // 2)))

    with use_reproducible_numerics(dist_context.device):
        runs = [_BenchmarkRun(workload, dist_context) for _ in range(run_count)]
        setup_seconds = _time_steps(runs, warmup_indices, dist_context.device)
        seconds = _time_steps(runs, range(step_count), dist_context.device) / run_count
        padded_run = _BenchmarkRun(workload, replace(dist_context, force_padding=True))
        counts = padded_run.count_step_operators(step_count // 2)

    strategies = [strategy for run in runs for strategy in run.executor.graphed_strategies]
    corpus = workload.corpus
    token_count = (corpus.splits["train"].lengths + 1)[workload.batches].sum()  # including END
    return BenchmarkReport(
        work=workload_name,
        vocab=len(corpus.vocabulary),
        topic_vocab=len(corpus.vocabulary.topic_word_ids),
        device=dist_context.device.type,
        threads=torch.get_num_threads(),
        runs=run_count,
        setup_seconds=round(setup_seconds, 2),
        seconds_per_step=round(seconds / step_count, 6),
        sentences_per_second=round(workload.batches.size / seconds, 2),
        tokens_per_second=round(token_count / seconds),
        gradient_bytes=runs[0].count_gradient_bytes(),
        operator_calls=counts["operator_calls"],
        host_reads=counts["host_reads"],
        graphs=sum(strategy.graph_count for strategy in strategies) // run_count,
        eager_fallback=not all(strategy.uses_graphs for strategy in strategies),
    )


class _BenchmarkRun:
    """A new model that trains one phase on the workload's batches."""

    def __init__(self, workload: Workload, dist_context: DistributedContext) -> None:
        self._dist_context = dist_context
        self._batches = workload.batches
        config = workload.config
        self._batch_sampler = FixedBatchSampler(
            workload.corpus.splits["train"],
            config.train.batch_size,
            config.seed,
            drop_last=config.train.drop_last,
        )
        self._plan = workload.build_plan(dist_context, self._batch_sampler)
        self._phase = {phase.name: phase for phase in self._plan.phases}[workload.phase_name]
        # The step number of each batch. They span the phase, because the cost of an adversarial
        # round depends on the scheduled Gumbel-softmax temperature.
        self._steps = select_interval_midpoints(self._phase.step_count, len(self._batches))
        if dist_context.device.type == "cuda":
            torch.cuda.synchronize()  # the weights were copied on another stream than the run's

    @cached_property
    def executor(self) -> StepExecutor:
        """The step executor. It is created lazily, so that the run's CUDA stream is current."""
        strategy = StrategyConfig(name="single")
        return StepExecutor(self._plan, self._phase, self._dist_context, strategy)

    def iterate_steps(self, batch_indices: Sequence[int]) -> StepIterator:
        for batch_index in batch_indices:
            self._train_batch(batch_index)
            yield 0.0
        yield from wait_for_stream(self._dist_context.device)

    def count_step_operators(self, batch_index: int) -> OperatorCounts:
        """Count the operators of the run's only step, without CUDA graphs or fused kernels."""
        for strategy in self.executor.graphed_strategies:
            strategy.uses_graphs = False
        with (
            closing(self.executor),
            torch.compiler.set_stance("force_eager"),
            count_operators() as counts,
        ):
            self._train_batch(batch_index)
        return counts

    def count_gradient_bytes(self) -> int:
        groups = [self._plan.optimizer_groups[update.group_name] for update in self._phase.updates]
        return sum(parameter.nbytes for group in groups for parameter in group.module.parameters())

    def _train_batch(self, batch_index: int) -> None:
        self._batch_sampler.indices = self._batches[batch_index]
        self.executor.train_step(self._steps[batch_index])


def _time_steps(
    runs: Sequence[_BenchmarkRun], batch_indices: Sequence[int], device: torch.device
) -> float:
    """Return the seconds that all `runs`, interleaved, take to train on these batches."""
    start_time = time.perf_counter()
    interleave_runs([run.iterate_steps(batch_indices) for run in runs], device)
    return time.perf_counter() - start_time
