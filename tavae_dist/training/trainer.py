"""The training loop of all models. plan.py defines phase, step, update and optimizer group.

One training step, on every rank:

1. `Trainer._run_phase` calls `StepExecutor.train_step` (step.py).
2. For each update of the phase, the executor freezes all but the update's optimizer group, calls
   `Update.load_batch` for each micro-batch, and passes the batches to the group's strategy.
3. The strategy (strategies.py) copies them to the device, calls `Update.compute_losses` and
   `backward` on each, sums the gradients over ranks, clips them, and steps the optimizer.
4. The loss values stay on the device until logging, validation or a checkpoint is due. The trainer
   then sums them over ranks, checks that they are finite, and logs their means.
"""

import logging
import math
import time
from collections import defaultdict
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import ExitStack, closing
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import torch
from tqdm import tqdm

from tavae_dist.config.schema import StrategyConfig
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.errors import DivergedError, PausedError
from tavae_dist.files import read_json_lines
from tavae_dist.processes import StopFlag, build_stopped_error
from tavae_dist.training.best_model import BestModelTracker
from tavae_dist.training.checkpoints import CheckpointManager
from tavae_dist.training.logger import MetricsLogger
from tavae_dist.training.plan import Phase, TrainingPlan
from tavae_dist.training.progress import ProgressBar
from tavae_dist.training.scheduler import StepIterator, wait_for_stream
from tavae_dist.training.step import StepExecutor
from tavae_dist.training.strategies import StackedLossTerms

log = logging.getLogger(__name__)

# Each progress report writes a file with fsync, possibly on a network file system.
_PROGRESS_INTERVAL_SECONDS = 2.0


@dataclass(frozen=True)
class TrainerOutputConfig:
    """The paths that a `Trainer` writes to, and the intervals in global steps."""

    checkpoint_directory: Path
    best_weights_file: Path
    metrics_file: Path
    tensorboard_directory: Path
    checkpoint_every: int
    log_every: int
    # Takes the global step, the total step count, and the estimated seconds of training remaining.
    on_progress: Callable[[int, int, float | None], None] = lambda step, step_count, seconds: None
    hyperparameters: Mapping[str, object] = field(default_factory=dict)  # shown in TensorBoard


@dataclass
class _LogWindow:
    """The steps since losses were last logged."""

    initial_capture_or_verify_count: (
        int  # `StepExecutor.capture_or_verify_count` at the start of the window
    )
    start_time: float = field(default_factory=time.perf_counter)
    step_losses: list[StackedLossTerms] = field(default_factory=list)


class Trainer:
    """Runs a `TrainingPlan` on one rank. The constructor restores the latest checkpoint, if any.

    All ranks must call the same methods in the same order. Only rank 0 reads and writes files.
    """

    def __init__(
        self,
        plan: TrainingPlan,
        dist_context: DistributedContext,
        strategy_config: StrategyConfig,
        output_config: TrainerOutputConfig,
        stop_flag: StopFlag,
    ) -> None:
        self.plan = plan
        self.dist_context = dist_context
        self.strategy_config = strategy_config
        self.output_config = output_config
        self.stop_flag = stop_flag
        self.checkpoints = CheckpointManager(output_config.checkpoint_directory, plan)
        self.global_step = 0  # the number of completed steps, over all phases

        checkpointed_best_weights = None
        if checkpoint := dist_context.run_on_rank_zero_and_broadcast(self.checkpoints.load_latest):
            self.checkpoints.restore(checkpoint)
            self.global_step = checkpoint.metadata["step"]
            checkpointed_best_weights = checkpoint.extract_section("best")
        self.initial_step = self.global_step
        self._last_checkpoint_step = self.global_step
        self._best_model = BestModelTracker(
            output_config.best_weights_file, plan, dist_context, checkpointed_best_weights
        )

        self._metrics_logger: MetricsLogger | None = None  # opened on rank 0 only
        self._is_estimate_printed = False
        self._last_report_time = 0.0
        # The remaining time is extrapolated from the speed since this step and time.
        self._timing_start_step = self.global_step
        self._timing_start_time = time.monotonic()

    def iterate_steps(self, end_step: float = math.inf) -> StepIterator:
        """Train the remaining phases that end at or before the global step `end_step`.

        This generator yields after each step and while it waits for the device, so that several
        runs can share a process. `scheduler.run_to_completion` runs it without interruption.
        """
        self._pause_if_due()
        if self.global_step >= end_step:
            return
        with ExitStack() as stack:
            self._open_metrics_logger(stack)
            phase_start = 0
            for phase in self.plan.phases:
                phase_end = phase_start + phase.step_count
                if self.global_step < phase_end <= end_step:
                    yield from self._run_phase(phase, self.global_step - phase_start)
                phase_start = phase_end

    def restore_best_weights(self) -> int:
        """Load the weights that validation selected into the model, and return their step."""
        if self._best_model.best_score == math.inf:
            raise DivergedError(" ".join(["No weights passed validation.", *self.read_warnings()]))
        return self._best_model.restore_weights()

    def log_validation_metrics(self, metrics: Mapping[str, float]) -> None:
        """Log validation metrics that were computed after `iterate_steps` finished."""
        with ExitStack() as stack:
            self._open_metrics_logger(stack)
            self._write_metrics(_prefix_keys("valid", metrics), {})

    def read_warnings(self) -> list[str]:
        """Return the first validation warning of each kind, also from before a resume."""
        return self.dist_context.run_on_rank_zero_and_broadcast(
            lambda: _summarize_warnings(read_json_lines(self.output_config.metrics_file))
        )

    def _run_phase(self, phase: Phase, first_phase_step: int) -> StepIterator:
        progress_bar = ProgressBar(
            phase.name, phase.step_count, first_phase_step, self.dist_context.is_rank_zero
        )
        executor = StepExecutor(self.plan, phase, self.dist_context, self.strategy_config)
        with closing(progress_bar), closing(executor):
            self._timing_start_step = self.global_step
            self._timing_start_time = time.monotonic()
            self.plan.model.train()
            window = _LogWindow(executor.capture_or_verify_count)
            for phase_step in range(first_phase_step, phase.step_count):
                window.step_losses.append(executor.train_step(phase_step))
                self.global_step += 1
                yield 0.0  # other runs in this process may now take a step

                completed_step_count = phase_step + 1
                stop_signal = self.dist_context.synchronize_signal(self.stop_flag)
                should_validate = _is_validation_due(phase, completed_step_count)
                should_save = stop_signal != 0 or self._is_checkpoint_due(
                    phase, completed_step_count
                )
                should_log = self.global_step % self.output_config.log_every == 0
                if not (should_log or should_validate or should_save):
                    continue

                yield from wait_for_stream(self.dist_context.device)
                # This raises if a loss is not finite, so it must precede validation and saving.
                self._log_window(window, executor, phase_step, progress_bar)
                if should_validate or should_save:  # both hold at the last step of a phase
                    executor.gather_weights()
                if should_validate:
                    self._validate_model(phase, completed_step_count, progress_bar)
                if should_save:
                    executor.gather_optimizer_state()
                    self._save_checkpoint()
                self._pause_if_due()
                if stop_signal:
                    raise build_stopped_error(stop_signal, f"and saved at step {self.global_step}")
                window = _LogWindow(executor.capture_or_verify_count)

    def _is_checkpoint_due(self, phase: Phase, completed_step_count: int) -> bool:
        return (
            self.global_step % self.output_config.checkpoint_every == 0
            or completed_step_count == phase.step_count
            or completed_step_count in phase.extra_validations
        )

    def _pause_if_due(self) -> None:
        if self.global_step >= self.plan.pause_step:
            raise PausedError(f"Paused at step {self.global_step}.")

    def _log_window(
        self, window: _LogWindow, executor: StepExecutor, phase_step: int, progress_bar: ProgressBar
    ) -> None:
        """Log the mean losses and throughput of `window`, and the schedules at `phase_step`."""
        phase = executor.phase
        mean_terms = self._reduce_losses(window.step_losses)
        elapsed_seconds = time.perf_counter() - window.start_time
        sentences_per_second = len(window.step_losses) * phase.batch_size / elapsed_seconds
        # Steps that capture or verify a CUDA graph are much slower, and would distort the estimate.
        if executor.capture_or_verify_count == window.initial_capture_or_verify_count:
            self._print_estimate_once(
                phase.batch_size / sentences_per_second / phase.relative_step_duration
            )
        scalars = {
            **_prefix_keys(phase.name, mean_terms),
            **_prefix_keys("schedule", executor.get_schedule_values(phase_step)),
            "throughput/sentences_per_second": sentences_per_second,
        }
        self._write_metrics(scalars, {})
        total_losses = {name: mean for name, mean in mean_terms.items() if name.endswith("loss")}
        progress_bar.update(
            phase_step + 1,
            f"{_format_metrics(total_losses)}  {sentences_per_second:.0f} sentences/s",
        )

    def _reduce_losses(self, step_losses: Sequence[StackedLossTerms]) -> dict[str, float]:
        """Return each loss term, summed over ranks and averaged over the steps.

        This is the only device-to-host copy of losses. It raises `DivergedError` if a term is not
        finite at any step.
        """
        local_values = torch.stack([losses.values for losses in step_losses])
        # Shape (step_count, column_count)
        values = self.dist_context.all_reduce_sum(local_values).double().cpu().numpy()
        # A group with several updates per step repeats its names. Average those columns.
        column_names = np.array(step_losses[0].names)
        term_names = list(dict.fromkeys(step_losses[0].names))
        terms = np.stack([values[:, column_names == name].mean(1) for name in term_names], 1)
        first_step = self.global_step - len(step_losses) + 1
        for step, row in enumerate(terms.tolist(), first_step):
            self._check_finite(dict(zip(term_names, row, strict=True)), f"at step {step}")
        return dict(zip(term_names, terms.mean(0).tolist(), strict=True))

    def _check_finite(self, values: Mapping[str, float], location: str) -> None:
        non_finite_names = [name for name, value in values.items() if not math.isfinite(value)]
        if not non_finite_names:
            return
        if self._last_checkpoint_step:
            checkpoint_status = f"The last checkpoint is from step {self._last_checkpoint_step}."
        else:
            checkpoint_status = "No checkpoint has been saved."
        raise DivergedError(
            f"Training diverged: non-finite {', '.join(non_finite_names)} {location}. "
            f"{checkpoint_status} Lower the learning rate of this phase: its "
            "model.*_learning_rate setting if it has one, and otherwise train.learning_rate."
        )

    def _validate_model(
        self, phase: Phase, completed_step_count: int, progress_bar: ProgressBar
    ) -> None:
        """Compute and log the validation metrics, and update the best model."""
        self.plan.model.eval()
        with torch.no_grad():
            validation = phase.validate()
            self._check_finite(validation.metrics, f"in validation at step {self.global_step}")
            metrics = dict(validation.metrics)
            if compute_extra_metrics := phase.extra_validations.get(completed_step_count):
                metrics.update(compute_extra_metrics())
        self.plan.model.train()

        texts = dict(validation.texts)
        if validation.warning:
            texts["warning"] = [validation.warning]
        self._write_metrics(_prefix_keys("valid", metrics), texts)
        if validation.score is not None:
            self._best_model.update_best(validation.score, self.global_step)
        progress_bar.print_line(
            f"{phase.name} {completed_step_count}/{phase.step_count}  "
            f"valid: {_format_metrics(metrics)}\n{validation.warning or ''}"
        )

    def _save_checkpoint(self) -> None:
        magnitudes = [parameter.detach().abs().max() for parameter in self.plan.trained_parameters]
        max_magnitude = float(torch.stack(magnitudes).max())
        self._check_finite({"weights": max_magnitude}, f"at step {self.global_step}")
        self.dist_context.run_on_rank_zero_and_broadcast(
            lambda: self.checkpoints.save(self.global_step, self._best_model.best_weights)
        )
        if self.dist_context.is_rank_zero:
            self._report_progress()
        self._last_checkpoint_step = self.global_step

    def _open_metrics_logger(self, stack: ExitStack) -> None:
        """Open the logger on rank 0. `stack` closes it."""

        def open_logger() -> None:
            logger = MetricsLogger(
                self.output_config.metrics_file,
                self.output_config.tensorboard_directory,
                self.global_step,
                self.output_config.hyperparameters,
            )
            self._metrics_logger = stack.enter_context(closing(logger))
            self._report_progress()

        self.dist_context.run_on_rank_zero_and_broadcast(open_logger)

    def _write_metrics(
        self, scalars: Mapping[str, float], texts: Mapping[str, Sequence[str]]
    ) -> None:
        if self._metrics_logger:
            self._metrics_logger.write_event(self.global_step, scalars, texts)
            if time.monotonic() - self._last_report_time > _PROGRESS_INTERVAL_SECONDS:
                self._report_progress()

    def _report_progress(self) -> None:
        self._last_report_time = time.monotonic()
        elapsed_seconds = self._last_report_time - self._timing_start_time
        remaining_relative_duration = self.plan.compute_remaining_relative_duration(
            self.global_step
        )
        elapsed_relative_duration = (
            self.plan.compute_remaining_relative_duration(self._timing_start_step)
            - remaining_relative_duration
        )
        seconds = (
            elapsed_seconds * remaining_relative_duration / elapsed_relative_duration
            if elapsed_relative_duration
            else None
        )
        self.output_config.on_progress(self.global_step, self.plan.step_count, seconds)

    def _print_estimate_once(self, seconds_per_relative_unit: float) -> None:
        if self._is_estimate_printed or not self.dist_context.is_rank_zero:
            return
        self._is_estimate_printed = True
        seconds = seconds_per_relative_unit * self.plan.compute_remaining_relative_duration(
            self.global_step
        )
        log.info(
            "Estimated training time: %s for %d more steps, without validation and evaluation",
            tqdm.format_interval(seconds),
            self.plan.step_count - self.global_step,
        )


def _is_validation_due(phase: Phase, completed_step_count: int) -> bool:
    return (
        completed_step_count == phase.step_count
        or completed_step_count in phase.extra_validations
        or completed_step_count % phase.validate_every == 0
    )


def _summarize_warnings(events: Iterable[Mapping[str, Any]]) -> list[str]:
    occurrences_by_kind: defaultdict[str, list[tuple[int, str]]] = defaultdict(list)
    for event in events:
        for warning in event["texts"].get("warning", ()):
            occurrences_by_kind[warning.partition(":")[0]].append((event["step"], warning))
    return [
        f"Step {step} (and {len(later)} more): {warning}" if later else f"Step {step}: {warning}"
        for (step, warning), *later in occurrences_by_kind.values()
    ]


def _prefix_keys(prefix: str, values: Mapping[str, float]) -> dict[str, float]:
    return {f"{prefix}/{name}": value for name, value in values.items()}


def _format_metrics(metrics: Mapping[str, float]) -> str:
    return "  ".join(f"{name} {_format_value(value)}" for name, value in metrics.items())


def _format_value(value: float) -> str:
    if abs(value) < 1:
        return f"{value:.3f}"
    return f"{value:.2f}" if abs(value) < 1e6 else f"{value:.2e}"
