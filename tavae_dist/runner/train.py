"""What each rank does for a run: train, restore the best weights, evaluate and write the result."""

import logging
import math
import time
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import ExitStack, closing, contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, cast

from tavae_dist.config.model_names import FLUENCY_KEY
from tavae_dist.config.overrides import flatten_config
from tavae_dist.config.schema import StrategyConfig
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.errors import (
    DivergedError,
    InputError,
    PausedError,
    StoppedError,
    describe_error,
    translate_allocation_failures,
)
from tavae_dist.evaluation.result import EvaluationResult, ProgressCallback
from tavae_dist.evaluation.text_metrics import TextEvaluator
from tavae_dist.files import write_bytes, write_json
from tavae_dist.models.family import Task
from tavae_dist.models.registry import FAMILIES
from tavae_dist.nn.memory import limit_parameter_memory
from tavae_dist.processes import StopFlag, build_stopped_error
from tavae_dist.runner.memory import build_evaluation_memory_advice, count_training_copies
from tavae_dist.runner.pretraining import iterate_shared_pretraining
from tavae_dist.runner.provenance import collect_provenance
from tavae_dist.runner.repair import restore_best_weights
from tavae_dist.runner.run import Run, check_batch_size
from tavae_dist.runner.rungs import add_rung_validations, evaluate_last_rung
from tavae_dist.storage.language_models import LanguageModelStore
from tavae_dist.storage.records import RunResult
from tavae_dist.training.progress import ProgressBar
from tavae_dist.training.scheduler import StepIterator, run_to_completion
from tavae_dist.training.trainer import Trainer, TrainerOutputConfig

log = logging.getLogger(__name__)

_HYPERPARAMETER_KEYS = {"model", "train", "recipe", "seed"}  # the config keys shown in TensorBoard


class RankResult(NamedTuple):
    result: RunResult
    initial_step: int  # the global step that the run was resumed from


RankFunction = Callable[[Run, DistributedContext, StrategyConfig, StopFlag], RankResult]


def build_task(run: Run, dist_context: DistributedContext, weight_copy_count: int = 1) -> Task:
    """Build the run's task, if `weight_copy_count` copies of its weights fit in host memory."""
    corpus = run.open_corpus()
    family = FAMILIES[run.config.model.family]
    dist_context.run_on_rank_zero_and_broadcast(
        lambda: family.ensure_fitted_files(run.config, corpus, run.directory)
    )
    with limit_parameter_memory(weight_copy_count):
        return family.build_task(run.config, corpus, run.directory, dist_context)


def train_run(
    run: Run,
    dist_context: DistributedContext,
    strategy_config: StrategyConfig,
    stop_flag: StopFlag,
    pause_rung_index: int | None = None,
    stop_files: Sequence[Path] = (),
) -> RankResult:
    """Train `run` from its latest checkpoint, evaluate it, and write its result.

    A sweep passes `pause_rung_index`, the rung at which to raise `PausedError`, and `stop_files`.
    The run saves a checkpoint and raises `StoppedError` once one of those files exists.
    """
    _check_ranks_have_same_run(run, dist_context)
    with ExitStack() as stack:
        dist_context.run_on_rank_zero_and_broadcast(
            lambda: stack.enter_context(_lock_and_track_status(run, final_status="done"))
        )
        steps = _iterate_training(
            run, dist_context, strategy_config, stop_flag, pause_rung_index, stop_files
        )
        task, trainer = run_to_completion(steps)
        result = _evaluate_and_write_result(run, task, trainer, dist_context, stop_flag)
        return RankResult(result, trainer.initial_step if trainer else 0)


def iterate_training_without_evaluation(
    run: Run, dist_context: DistributedContext, stop_flag: StopFlag
) -> StepIterator:
    """Train `run` on a single rank, and leave it queued for its final evaluation."""
    strategy_config = run.config.strategy.resolve_for_world_size(1)
    with _lock_and_track_status(run, final_status="queued"):
        yield from _iterate_training(run, dist_context, strategy_config, stop_flag)


def _iterate_training(
    run: Run,
    dist_context: DistributedContext,
    strategy_config: StrategyConfig,
    stop_flag: StopFlag,
    pause_rung_index: int | None = None,
    stop_files: Sequence[Path] = (),
) -> Generator[float, None, tuple[Task, Trainer | None]]:
    """Train `run`, yielding as `Trainer.iterate_steps` does. The caller must hold the run's lock.

    Return the task and its trainer, which is None for a model without a training plan (LDA).
    """
    stop_flag.is_cancelled = lambda: any(
        path.exists() for path in (run.directory.cancellation_file, *stop_files)
    )
    task = build_task(run, dist_context, count_training_copies(dist_context, strategy_config))
    if (plan := task.build_plan()) is None:
        if dist_context.is_rank_zero:
            run.directory.add_provenance(collect_provenance(dist_context, strategy_config, 0))
        return task, None
    plan = add_rung_validations(plan, run, task, dist_context, pause_rung_index)
    min_batch_size = min(phase.batch_size for phase in plan.phases)
    check_batch_size(min_batch_size, run.config, dist_context.world_size)

    outputs = _build_output_config(run)
    build_trainer = partial(Trainer, plan, dist_context, strategy_config, outputs, stop_flag)
    trainer = yield from iterate_shared_pretraining(run, build_trainer, partial(_record_start, run))
    yield from trainer.iterate_steps()
    return task, trainer


def _record_start(run: Run, trainer: Trainer) -> None:
    if not trainer.dist_context.is_rank_zero:
        return
    step = trainer.global_step
    run.directory.add_provenance(
        collect_provenance(trainer.dist_context, trainer.strategy_config, step)
    )
    if step < trainer.plan.step_count:
        log.info(
            "Training %s from step %d of %d", run.directory.path, step, trainer.plan.step_count
        )
    else:
        log.info("%s has trained all %d steps", run.directory.path, step)


def evaluate_run(
    run: Run, dist_context: DistributedContext, strategy_config: StrategyConfig, stop_flag: StopFlag
) -> RankResult:
    """Evaluate a finished or paused run.

    A finished run's result is replaced only once the new one is complete. A paused run's result is
    written to `result-at-step-<step>.json`, and the run stays paused.
    """
    _check_ranks_have_same_run(run, dist_context)
    with ExitStack() as stack:
        dist_context.run_on_rank_zero_and_broadcast(
            lambda: stack.enter_context(run.directory.acquire_lock())
        )
        dist_context.run_on_rank_zero_and_broadcast(run.ensure_vocabulary_file)
        task = build_task(run, dist_context)
        plan = task.build_plan()
        is_finished = run.directory.result_file.exists()
        trained_step_count = (
            plan.step_count if plan and is_finished else run.directory.read_state().step
        )
        trainer = None
        if plan:
            dist_context.run_on_rank_zero_and_broadcast(lambda: restore_best_weights(run))
            outputs = _build_output_config(run)
            trainer = Trainer(plan, dist_context, strategy_config, outputs, stop_flag)
            _check_last_checkpoint(run, trainer, trained_step_count)

        if not is_finished:
            result = _compute_result(run, task, trainer, dist_context, stop_flag)
            result["steps"] = trained_step_count
            # `tavae evaluate` recognizes this warning by the word "paused".
            result["warnings"].insert(
                0, f"The run is paused at step {trained_step_count} and is not fully trained."
            )
            if dist_context.is_rank_zero:
                write_json(run.directory.path / f"result-at-step-{trained_step_count}.json", result)
            return RankResult(result, trained_step_count)

        result = _evaluate_and_write_result(run, task, trainer, dist_context, stop_flag)
        if dist_context.is_rank_zero:
            run.directory.write_record(run.record)
            run.directory.add_provenance(
                collect_provenance(dist_context, strategy_config, result["steps"])
            )
        return RankResult(result, result["steps"])


def _check_last_checkpoint(run: Run, trainer: Trainer, trained_step_count: int) -> None:
    # Modules outside the inference model, such as discriminators, are only saved in checkpoints.
    needs_checkpoint = trainer.plan.inference_model is not trainer.plan.model
    if needs_checkpoint and trainer.global_step < trained_step_count:
        raise InputError(
            f"{run.directory.path} needs its last checkpoint, from step {trained_step_count}, "
            "to be evaluated again. `tavae resume` trains the lost steps again, after you delete "
            "any result.json."
        )


def _check_ranks_have_same_run(run: Run, dist_context: DistributedContext) -> None:
    rank_zero_run_id = dist_context.run_on_rank_zero_and_broadcast(lambda: run.record["id"])
    if dist_context.all_reduce_max(run.record["id"] != rank_zero_run_id):
        raise InputError(
            "The ranks were given different settings or data. "
            "Start every rank with the same command and the same files."
        )


def _evaluate_and_write_result(
    run: Run,
    task: Task,
    trainer: Trainer | None,
    dist_context: DistributedContext,
    stop_flag: StopFlag,
) -> RunResult:
    result = _compute_result(run, task, trainer, dist_context, stop_flag)
    if trainer and run.config.objective.rungs:
        last_rung = evaluate_last_rung(run, task, trainer)
        result["metrics"] |= last_rung["metrics"]
        result["protocols"] |= last_rung["protocols"]
    if dist_context.is_rank_zero:
        for name, lines in task.generate_preview().items():
            if lines:
                text = "".join(f"{line}\n" for line in lines)
                write_bytes(run.directory.path / f"{name}.txt", text.encode())
        run.directory.write_result(result)
    return result


def _compute_result(
    run: Run,
    task: Task,
    trainer: Trainer | None,
    dist_context: DistributedContext,
    stop_flag: StopFlag,
) -> RunResult:
    """Load the best weights into the model, and evaluate it."""
    step_count = best_step = 0
    warnings: list[str] = []
    if trainer:
        step_count = trainer.plan.step_count
        best_step = trainer.restore_best_weights()
        warnings = trainer.read_warnings()
        trainer.plan.model.eval()
    with translate_allocation_failures(build_evaluation_memory_advice(run.config)):
        evaluation = _evaluate_task(run, task, dist_context, stop_flag)
    warnings += evaluation.details.pop("warnings", [])
    return cast(
        RunResult,
        {
            "steps": step_count,
            "best_step": best_step,
            "warnings": warnings,
            "metrics": evaluation.metrics,
            "protocols": evaluation.protocols,
            **evaluation.details,  # the optional keys of `RunResult`
            "eval": run.config.eval.explicit_settings,
        },
    )


def _evaluate_task(
    run: Run, task: Task, dist_context: DistributedContext, stop_flag: StopFlag
) -> EvaluationResult:
    """Run the final evaluation, with a progress bar for each stage and checks for stop signals."""
    with ExitStack() as stack:
        progress_bars: dict[str, ProgressBar] = {}

        def report_progress(stage: str, fraction: float) -> None:
            if stage not in progress_bars:
                bar = ProgressBar(f"evaluate {stage}", 100, enabled=dist_context.is_rank_zero)
                progress_bars[stage] = stack.enter_context(closing(bar))
            progress_bars[stage].update(math.ceil(100 * fraction))
            if stop_signal := dist_context.synchronize_signal(stop_flag):
                raise build_stopped_error(stop_signal, "in the final evaluation")

        evaluation = task.evaluate(report_progress)
        _add_text_metrics(evaluation, run, dist_context, report_progress)
    for name, value in evaluation.metrics.items():
        if not math.isfinite(value):
            raise DivergedError(f"The final evaluation gave a non-finite metric: {name}={value}.")
    return evaluation


def _add_text_metrics(
    evaluation: EvaluationResult,
    run: Run,
    dist_context: DistributedContext,
    on_progress: ProgressCallback,
) -> None:
    """Add distinct-2 and, with eval.fluency, fluency, if the model generates text."""
    if not (samples := evaluation.topic_samples or evaluation.default_samples):
        return
    evaluator = TextEvaluator(samples, run.open_corpus(), run.config)
    evaluator.add_distinct_bigrams(evaluation)
    if name := run.config.eval.fluency:
        fingerprint = run.config.eval.fluency_fingerprint
        assert fingerprint, "define_run and update_fluency_model set it"
        directory = LanguageModelStore.from_run(run.directory).locate(
            FLUENCY_KEY, name, fingerprint
        )
        evaluator.add_fluency(evaluation, directory, dist_context, on_progress)


@contextmanager
def _lock_and_track_status(run: Run, final_status: str) -> Iterator[None]:
    """Lock and save the run directory, and set its status to "running".

    On exit, the status becomes `final_status`, or "paused", "stopped" or "failed" after an error.
    """
    directory = run.directory
    with directory.acquire_lock():
        run.save()
        directory.clear_failure()
        directory.write_state("running")
        try:
            with directory.reserve_disk_space():
                yield
        except PausedError:
            directory.write_state("paused")
            raise
        except BaseException as error:
            status = "stopped" if isinstance(error, StoppedError) else "failed"
            if status == "stopped" and directory.cancellation_file.exists():
                log.info("The run was cancelled.")
            with suppress(OSError):  # a full disk must not mask the original error
                directory.write_state(
                    status, error=describe_error(error) if status == "failed" else None
                )
            raise
        directory.write_state(final_status)


def _build_output_config(run: Run) -> TrainerOutputConfig:
    directory = run.directory

    def write_progress(step: int, step_count: int, remaining_seconds: float | None) -> None:
        # state.json stores the estimated Unix time at which training ends as "trained_at".
        end_time = None if remaining_seconds is None else time.time() + remaining_seconds
        directory.write_state("running", step=step, steps=step_count, trained_at=end_time)

    return TrainerOutputConfig(
        checkpoint_directory=directory.checkpoint_directory,
        best_weights_file=directory.weights_file,
        metrics_file=directory.metrics_file,
        tensorboard_directory=directory.tensorboard_directory,
        checkpoint_every=run.config.train.checkpoint_every,
        log_every=run.config.train.log_every,
        on_progress=write_progress,
        hyperparameters={
            "data": run.record["data"],
            **flatten_config(run.config.model_dump(include=_HYPERPARAMETER_KEYS)),
        },
    )
