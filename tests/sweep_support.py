"""Settings and helpers for the tests that run sweeps on Ray."""

import json
from pathlib import Path

from support import SMALL_OBJECTIVE, TINY, TINY_GAN

from tavae_dist.storage.sweep_directory import SweepDirectory

_SHORT_SWEEP = [
    SMALL_OBJECTIVE,
    "eval.sentences=20",
    "data.max_length=8",
    "tune.rungs=2",
    "tune.seeds=0",
]
TAVAE_SWEEP = ["space=tavae", *TINY, *_SHORT_SWEEP, "model.kl_ramp=0.2"]
GAN_SWEEP = ["space=ctermgan", *TINY_GAN, *_SHORT_SWEEP]
# A run with these settings never reaches a rung, and saves a checkpoint only when it is stopped.
UNBOUNDED_TRIALS = ["train.epochs=9999", "train.max_steps=null", "train.checkpoint_every=9999"]


def read_rung_scores(output_directory):
    """Return the scores of the directory's only sweep, by (trial number, corpus, seed, rung).

    Each score includes a timestamp, so a rung that was trained again compares unequal.
    """
    return {
        (trial.number, run.corpus, run.seed, rung): score
        for sweep in SweepDirectory.list_all(output_directory)
        for trial in sweep.read_trials()
        for run in trial.runs
        for rung, score in enumerate(run.scores)
    }


def read_provenance_by_run(output_directory):
    """Return the provenance records of each run, one per start, by the run's directory name."""
    return {
        path.parent.name: json.loads(path.read_text())
        for path in Path(output_directory).glob("*/provenance.json")
    }
