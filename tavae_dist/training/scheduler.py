"""The cooperative round-robin scheduler that lets several runs share a process.

Each run is a generator that yields the number of seconds to wait before it is advanced again.
"""

import time
from collections.abc import Generator, Iterator, Sequence

import torch

from tavae_dist.training.streams import get_stream

StepIterator = Generator[float, None, None]


def run_to_completion[Result](steps: Generator[float, None, Result]) -> Result:
    """Advance `steps` until it is exhausted, and return its return value."""
    while True:
        try:
            delay = next(steps)
        except StopIteration as stop_iteration:
            return stop_iteration.value
        if delay:
            time.sleep(delay)


def interleave_runs(runs: Sequence[Iterator[float]], device: torch.device) -> None:
    """Advance `runs` in turn until all are exhausted, each on its own CUDA stream.

    An exception from one run propagates and ends all of them, so each must handle its own errors.
    """
    due_times = dict.fromkeys(range(len(runs)), 0.0)
    streams = [get_stream(device, i) if device.type == "cuda" else None for i in due_times]
    stream_contexts = [torch.cuda.stream(stream) for stream in streams if stream is not None]
    while due_times:
        if (delay := min(due_times.values()) - time.monotonic()) > 0:
            time.sleep(delay)
        for index in [i for i, due_time in due_times.items() if due_time <= time.monotonic()]:
            if stream_contexts:
                with stream_contexts[index]:
                    next_delay = next(runs[index], None)
            else:
                next_delay = next(runs[index], None)
            if next_delay is None:
                del due_times[index]
            else:
                due_times[index] = time.monotonic() + next_delay


def wait_for_stream(device: torch.device) -> StepIterator:
    """Yield until the current stream is idle, so that a device-to-host copy blocks no other run."""
    if device.type == "cuda":
        stream = torch.cuda.current_stream(device)
        while not stream.query():
            yield 0.0
