"""Progress output on stderr: a bar on a terminal, and periodic lines in a log file."""

import sys
import time

from tqdm import tqdm

_LINE_INTERVAL_SECONDS = 15


class ProgressBar:
    def __init__(
        self, name: str, total_count: int, initial_count: int = 0, enabled: bool = True
    ) -> None:
        self._name = name
        self._total_count = total_count
        self._initial_count = initial_count
        self._enabled = enabled
        self._start_time = time.monotonic()
        self._last_line_time = self._start_time
        self._uses_bar = enabled and sys.stderr.isatty()
        self._bar = tqdm(
            desc=name,
            total=total_count,
            initial=initial_count,
            disable=not self._uses_bar,
            leave=False,
        )

    def update(self, completed_count: int, postfix: str = "") -> None:
        """Set the progress to `completed_count`, which is a total and not an increment."""
        now = time.monotonic()
        if self._uses_bar:
            self._bar.set_postfix_str(postfix, refresh=False)
            self._bar.update(completed_count - self._bar.n)
        elif now - self._last_line_time >= _LINE_INTERVAL_SECONDS:
            self._last_line_time = now
            seconds_per_item = (now - self._start_time) / (completed_count - self._initial_count)
            remaining_seconds = seconds_per_item * (self._total_count - completed_count)
            self.print_line(
                f"{self._name} {completed_count}/{self._total_count}, "
                f"{tqdm.format_interval(remaining_seconds)} remaining  {postfix}"
            )

    def print_line(self, line: str) -> None:
        if self._enabled:
            tqdm.write(line.rstrip(), sys.stderr)

    def close(self) -> None:
        self._bar.close()
