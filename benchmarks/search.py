"""Compare the training steps that the default search and a random search need. Takes half an hour.

python -m benchmarks.search SEED [key=value ...]
"""

import statistics
import sys

from benchmarks.sweeps import run_sweep


def main(seed: str, *overrides: str) -> None:
    """Rank each trial that the default search finishes among 24 fully trained random trials.

    The steps spent so far are printed as a fraction of the random search's total.
    """
    seed_overrides = (f"seed={seed}", f"tune.seed={seed}")
    non_tune_overrides = [override for override in overrides if not override.startswith("tune.")]
    _, random_runs = run_sweep(
        *seed_overrides, *non_tune_overrides, "tune.search=random", "tune.trials=24", "tune.rungs=1"
    )
    random_scores = [run.scores[0] for run in random_runs if run.scores]
    random_objectives = [score["objective"] for score in random_scores]
    random_step_count = sum(score["step"] for score in random_scores)
    print(
        f"Random search: best {max(random_objectives):.4f}, "
        f"median {statistics.median(random_objectives):.4f}; {random_step_count} steps"
    )

    sweep, runs = run_sweep(*seed_overrides, *overrides)
    last_rung = sweep.read_record()["tune"]["rungs"] - 1
    evaluations = sorted(
        (score["time"], trial_index, rung)
        for trial_index, run in enumerate(runs)
        for rung, score in enumerate(run.scores)
    )
    step_count = 0.0
    for _, trial_index, rung in evaluations:
        scores = runs[trial_index].scores
        step_count += scores[rung]["step"] - (scores[rung - 1]["step"] if rung else 0)
        if rung == last_rung:
            objective = scores[rung]["objective"]
            better_count = sum(other > objective for other in random_objectives)
            print(
                f"After {step_count / random_step_count:.3f} of those steps, trial {trial_index} "
                f"finishes at {objective:.4f}; {better_count} random trials are better"
            )
    print(f"All {len(runs)} trials took {step_count / random_step_count:.3f} of those steps")


if __name__ == "__main__":
    main(*sys.argv[1:])
