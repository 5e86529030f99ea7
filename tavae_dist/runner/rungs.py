"""Rungs: the training steps at which a run evaluates the objective of a hyperparameter sweep.

`objective.rungs` gives each rung as a fraction of the last phase that has
`Phase.can_evaluate_objective_at`.
"""

import math
from collections.abc import Mapping
from dataclasses import replace
from functools import partial

import torch

from tavae_dist.distributed.context import DistributedContext
from tavae_dist.errors import DivergedError
from tavae_dist.models.family import Task
from tavae_dist.runner.run import Run
from tavae_dist.storage.records import RungRecord
from tavae_dist.training.plan import Phase, TrainingPlan
from tavae_dist.training.trainer import Trainer


def add_rung_validations(
    plan: TrainingPlan,
    run: Run,
    task: Task,
    dist_context: DistributedContext,
    pause_rung_index: int | None,
) -> TrainingPlan:
    """Return `plan` with an extra validation at each rung, pausing at `pause_rung_index`.

    A rung at the end of its phase gets no validation or pause. `evaluate_last_rung` evaluates it.
    """
    if not (rung_fractions := run.config.objective.rungs):
        return plan
    phase_index = max(
        index for index, phase in enumerate(plan.phases) if phase.can_evaluate_objective_at
    )
    earlier_phases = plan.phases[:phase_index]
    rung_phase, *later_phases = plan.phases[phase_index:]
    phase_start = sum(phase.step_count for phase in earlier_phases)
    rung_steps = [find_rung_step(rung_phase, fraction) for fraction in rung_fractions]

    def evaluate_rungs_at(rung_step: int) -> Mapping[str, float]:
        rung_indices = [index for index, step in enumerate(rung_steps) if step == rung_step]
        return _evaluate_rungs(run, task, dist_context, rung_indices, phase_start + rung_step)

    validations = {
        step: partial(evaluate_rungs_at, step)
        for step in rung_steps
        if step < rung_phase.step_count
    }
    rung_phase = replace(rung_phase, extra_validations=validations)
    # A run that copied these phases from the pretraining cache would skip its rungs.
    uncached_phases = [
        replace(phase, is_cached_pretraining=False) for phase in (rung_phase, *later_phases)
    ]
    pause_step = math.inf
    if pause_rung_index is not None and rung_steps[pause_rung_index] in validations:
        pause_step = phase_start + rung_steps[pause_rung_index]
    return replace(plan, phases=[*earlier_phases, *uncached_phases], pause_step=pause_step)


def find_rung_step(phase: Phase, fraction: float) -> int:
    """Return the number of completed steps of `phase` at which to evaluate a rung.

    It is the first count of at least `fraction * phase.step_count` that
    `phase.can_evaluate_objective_at` accepts, or `phase.step_count` if there is none.
    """
    assert phase.can_evaluate_objective_at
    min_step = max(1, math.ceil(round(fraction * phase.step_count, 6)))
    return next(
        filter(phase.can_evaluate_objective_at, range(min_step, phase.step_count)), phase.step_count
    )


def evaluate_last_rung(run: Run, task: Task, trainer: Trainer) -> RungRecord:
    """Evaluate the rungs that have no record yet, and return the record of the last rung.

    These rungs measure the best weights, so call `Trainer.restore_best_weights` first.
    """
    dist_context = trainer.dist_context
    rung_count = len(run.config.objective.rungs)
    records = dist_context.run_on_rank_zero_and_broadcast(run.directory.read_rungs)
    if missing_indices := [index for index in range(rung_count) if str(index) not in records]:
        with torch.no_grad():
            trainer.log_validation_metrics(
                _evaluate_rungs(run, task, dist_context, missing_indices, trainer.plan.step_count)
            )
    records = dist_context.run_on_rank_zero_and_broadcast(run.directory.read_rungs)
    return records[str(rung_count - 1)]


def _evaluate_rungs(
    run: Run,
    task: Task,
    dist_context: DistributedContext,
    rung_indices: list[int],
    global_step: int,
) -> Mapping[str, float]:
    """Evaluate the objective once, record it for each of `rung_indices`, and return its metrics."""
    evaluation = task.evaluate_objective()
    metrics = evaluation.metrics
    if non_finite_names := [name for name, value in metrics.items() if not math.isfinite(value)]:
        raise DivergedError(
            f"Training diverged: non-finite {', '.join(non_finite_names)} at step {global_step}. "
            "Lower train.learning_rate."
        )
    record: RungRecord = {
        "step": global_step,
        "metrics": {f"valid_{name}": value for name, value in metrics.items()},
        "protocols": {f"valid_{name}": text for name, text in evaluation.protocols.items()},
    }
    dist_context.run_on_rank_zero_and_broadcast(
        lambda: run.directory.add_rungs({str(index): record for index in rung_indices})
    )
    return metrics
