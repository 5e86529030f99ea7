"""The output of the commands that generate text: its seed, its sentences and its progress.

Imports inside functions are slow ones; see the package's docstring.
"""

from __future__ import annotations

import json
import logging
import sys
import time
from argparse import Namespace
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing
from itertools import batched
from typing import TYPE_CHECKING, TypedDict

from tavae_dist.cli.command import Command

if TYPE_CHECKING:
    from tavae_dist.api import Samples, SampleStream

log = logging.getLogger(__name__)

_SAMPLES_PER_WRITE = 512
_PROGRESS_DELAY_SECONDS = 1  # so that a bar is not mixed with the output of `| head`


class SamplesResult(TypedDict):
    seed: int | None  # None if nothing was sampled
    count: int
    samples: Iterable[str]  # may be an iterator that generates them


def build_samples_result(
    samples: Samples | SampleStream, args: Namespace, sample_count: int
) -> SamplesResult:
    """Return the result for `samples`, and log their seed unless `--seed` set it."""
    log_drawn_seed(samples.seed, args)
    return {"seed": samples.seed, "count": sample_count, "samples": samples}


def log_drawn_seed(seed: int | None, args: Namespace) -> None:
    if args.seed is None and seed is not None:
        log.info("Sampling with --seed %d", seed)


class SamplingCommand(Command[SamplesResult]):
    """A command that prints generated texts, one per line, as they become available."""

    def render(self, result: SamplesResult) -> str:
        return "\n".join(result["samples"])

    def print_result(self, result: SamplesResult, as_json: bool) -> None:
        from tqdm import tqdm

        from tavae_dist.training.progress import ProgressBar

        # JSON is a single line, which a bar on the same terminal would overwrite.
        shows_progress = not (as_json and sys.stdout.isatty())
        start_time = time.monotonic()
        progress = None
        with ExitStack() as stack:
            for printed_count, text in self._format_chunks(result, as_json):
                with tqdm.external_write_mode():  # clears the bar, and then redraws it
                    print(text, end="", flush=True)
                if progress:
                    progress.update(printed_count)
                elif time.monotonic() - start_time >= _PROGRESS_DELAY_SECONDS:
                    progress = ProgressBar(
                        self.name, result["count"], printed_count, shows_progress
                    )
                    stack.enter_context(closing(progress))

    def _format_chunks(self, result: SamplesResult, as_json: bool) -> Iterator[tuple[int, str]]:
        """Yield each part of the output, with the number of samples up to its end."""
        completed_count = 0
        prefix = f'{{"seed": {json.dumps(result["seed"])}, "samples": ['
        for samples in batched(result["samples"], _SAMPLES_PER_WRITE):
            completed_count += len(samples)
            if as_json:
                suffix = "]}\n" if completed_count == result["count"] else ""
                yield completed_count, prefix + json.dumps(samples)[1:-1] + suffix
                prefix = ", "
            else:
                yield completed_count, self.render({**result, "samples": samples}) + "\n"
