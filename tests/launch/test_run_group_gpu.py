"""Interleaved training of a run group (runs that share a GPU) on a real GPU."""

import json
from pathlib import Path

import pytest
from support import LONG_TRAINING, assert_same_model

pytestmark = pytest.mark.gpu


def test_interleaved_runs_equal_separate_runs_on_a_gpu(tavae, tiny_settings):
    settings = [*tiny_settings, *LONG_TRAINING, "device=cuda"]
    study_settings = ["study=tavae_all", "only=full", "seeds=3"]
    tavae("submit", *study_settings, "cluster=local", "cluster.runs_per_gpu=3", *settings)
    rows = tavae("results")["runs"]
    assert [row["status"] for row in rows] == ["done"] * 3
    for row in rows:
        directory = Path(row["run_dir"])
        starts = json.loads((directory / "provenance.json").read_text())
        # A run that had fallen back to a separate process would restart before its last step.
        start_steps = [start["from_step"] for start in starts]
        assert start_steps == [0, 300], (directory / "output.log").read_text()
        assert starts[0]["command"][0].endswith("interleaved.py")
        assert starts[0]["device"] != "cpu"
        expected = tavae("train", *settings, f"seed={row['seed']}", "output=separate")
        assert expected["id"] == row["id"]
        assert_same_model(row, expected, exact=True)
