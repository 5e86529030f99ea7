"""Sampling of the next trial's settings.

The settings depend only on the sweep's record and its earlier trials, so a resumed sweep needs no
sampler state.
"""

import itertools
import random
from collections.abc import Iterator, Sequence

import optuna
from optuna.distributions import (
    BaseDistribution,
    CategoricalDistribution,
    FloatDistribution,
    IntDistribution,
)
from optuna.trial import FrozenTrial, TrialState, create_trial

from tavae_dist.storage.records import SearchDimension, Settings, SweepRecord
from tavae_dist.storage.sweep_directory import Trial
from tavae_dist.sweep.grid import list_grid_values, round_sampled_value

_TPE_STARTUP_TRIAL_COUNT = 8  # TPE samples at random until this many trials have an outcome
_MAX_RANDOM_DRAWS = 1000  # attempts to find untried settings, which a small space can lack


def suggest_settings(record: SweepRecord, trials: Sequence[Trial]) -> Settings | None:
    """Return settings that none of `trials` has, or None if the search space is exhausted."""
    tried_settings = [trial.settings for trial in trials]
    if record["tune"]["search"] == "grid":
        candidates = _iterate_grid_candidates(record)
    else:
        candidates = _iterate_sampled_candidates(record, trials)
    return next((settings for settings in candidates if settings not in tried_settings), None)


def _iterate_grid_candidates(record: SweepRecord) -> Iterator[Settings]:
    points = list(itertools.product(*map(list_grid_values, record["search"].values())))
    # The first trials set the promotion threshold of each rung, so they must span the grid.
    random.Random(record["tune"]["seed"]).shuffle(points)
    return (dict(zip(record["search"], point, strict=True)) for point in points)


def _iterate_sampled_candidates(record: SweepRecord, trials: Sequence[Trial]) -> Iterator[Settings]:
    """Yield candidates in order of preference.

    With tune.search=optuna, these are the recipe's values (for the first trial only), one TPE
    sample, and then random samples. With tune.search=random, all are random samples.
    """
    optuna.logging.set_verbosity(optuna.logging.ERROR)
    dimensions = record["search"]
    distributions = {key: _build_distribution(dimension) for key, dimension in dimensions.items()}
    seed = random.Random(f"{record['tune']['seed']} {len(trials)}").getrandbits(32)
    random_sampler = optuna.samplers.RandomSampler(seed)
    study = optuna.create_study(direction="maximize", sampler=random_sampler)

    def sample_settings() -> Settings:
        values = study.ask(distributions).params
        return {key: round_sampled_value(value, dimensions[key]) for key, value in values.items()}

    if record["tune"]["search"] == "optuna":
        if not trials:
            yield sample_settings() | record["own_values"]
        optuna_trials = [_to_optuna_trial(trial, record, distributions) for trial in trials]
        study.add_trials([trial for trial in optuna_trials if trial is not None])
        study.sampler = optuna.samplers.TPESampler(
            n_startup_trials=_TPE_STARTUP_TRIAL_COUNT, multivariate=True, seed=seed
        )
        yield sample_settings()
    study.sampler = random_sampler
    for _ in range(_MAX_RANDOM_DRAWS):
        yield sample_settings()


def _build_distribution(dimension: SearchDimension) -> BaseDistribution:
    if "choices" in dimension:
        return CategoricalDistribution(dimension["choices"])
    if dimension["whole"]:
        return IntDistribution(int(dimension["low"]), int(dimension["high"]), dimension["log"])
    return FloatDistribution(dimension["low"], dimension["high"], dimension["log"])


def _to_optuna_trial(
    trial: Trial, record: SweepRecord, distributions: dict[str, BaseDistribution]
) -> FrozenTrial | None:
    """Convert `trial` to a completed or pruned Optuna trial, or to None if it has no outcome yet.

    TPE ranks pruned trials by their last rung and then by objective. It ranks those without any
    objective last, so diverged and refused trials are given none.
    """
    corpora = list(record["corpora"])
    rung_count = record["tune"]["rungs"]
    objective_by_rung = {
        rung: objective
        for rung in range(rung_count)
        if (objective := trial.compute_objective(corpora, rung)) is not None
    }
    if any(run.fault in ("diverged", "refused") for run in trial.get_search_runs(corpora)):
        objective_by_rung = {}
    elif not objective_by_rung:
        return None
    final_objective = objective_by_rung.get(rung_count - 1)
    return create_trial(
        state=TrialState.PRUNED if final_objective is None else TrialState.COMPLETE,
        value=final_objective,
        params=trial.settings,
        distributions=distributions,
        intermediate_values=objective_by_rung,
    )
