"""The training log, written both as JSON Lines and as TensorBoard events."""

import json
import shutil
import socket
import time
from collections.abc import Mapping, Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TypedDict

from tensorboard.compat.proto.event_pb2 import Event  # type: ignore[import-untyped]
from tensorboard.summary.writer.record_writer import RecordWriter  # type: ignore[import-untyped]
from torch.utils.tensorboard import summary

from tavae_dist.files import open_binary_log, open_text_log, read_json_lines, write_bytes


class MetricsEvent(TypedDict):
    """One line of metrics.jsonl."""

    step: int
    time: float  # Unix time
    scalars: Mapping[str, float]  # by TensorBoard tag
    texts: Mapping[str, Sequence[str]]  # lines by TensorBoard tag


class MetricsLogger:
    """Appends to both logs. It first deletes the events after `initial_step`, as those steps are
    trained again after a resume."""

    def __init__(
        self,
        metrics_file: Path,
        tensorboard_directory: Path,
        initial_step: int,
        hyperparameters: Mapping[str, object],
    ) -> None:
        retained_events: list[MetricsEvent] = [
            event for event in read_json_lines(metrics_file) if event["step"] <= initial_step
        ]
        lines = [json.dumps(event) + "\n" for event in retained_events]
        write_bytes(metrics_file, "".join(lines).encode())
        # Rewrite the event files, because not every reader of them supports `purge_step`.
        shutil.rmtree(tensorboard_directory, ignore_errors=True)
        tensorboard_directory.mkdir(parents=True, exist_ok=True)
        event_file_name = f"events.out.tfevents.{int(time.time())}.{socket.gethostname()}"
        with ExitStack() as stack:
            self._file = stack.enter_context(open_text_log(metrics_file))
            # `SummaryWriter` writes in a thread, which prints a traceback if the disk is full.
            self._record_writer = RecordWriter(
                stack.enter_context(open_binary_log(tensorboard_directory / event_file_name))
            )
            self._write_record(wall_time=time.time(), file_version="brain.Event:2")
            self._write_hyperparameters(hyperparameters)
            for event in retained_events:
                self._write_to_tensorboard(event)
            self._open_files = stack.pop_all()

    def write_event(
        self, step: int, scalars: Mapping[str, float], texts: Mapping[str, Sequence[str]]
    ) -> None:
        event = MetricsEvent(step=step, time=time.time(), scalars=scalars, texts=texts)
        self._file.write(json.dumps(event) + "\n")
        self._write_to_tensorboard(event)
        self._record_writer.flush()

    def close(self) -> None:
        self._open_files.close()

    def _write_hyperparameters(self, hyperparameters: Mapping[str, object]) -> None:
        values = {
            key: value if isinstance(value, int | float) else str(value)
            for key, value in hyperparameters.items()
        }
        # Without the experiment summary, TensorBoard derives the columns of its HParams table from
        # all runs instead of from one.
        _experiment, session_start, _session_end = summary.hparams(values, {})
        self._write_record(wall_time=time.time(), summary=session_start)

    def _write_to_tensorboard(self, event: MetricsEvent) -> None:
        summaries = [summary.scalar(tag, value) for tag, value in event["scalars"].items()]
        for tag, lines in event["texts"].items():
            # Indent as a code block, or TensorBoard would render corpus text as Markdown and HTML.
            summaries.append(summary.text(tag, "\n".join(f"    {line}" for line in lines)))
        for tag_summary in summaries:
            self._write_record(wall_time=event["time"], step=event["step"], summary=tag_summary)

    def _write_record(self, **event_fields: object) -> None:
        self._record_writer.write(Event(**event_fields).SerializeToString())
