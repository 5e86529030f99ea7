"""Submission, status, cancellation and `tavae doctor` on a real two-node SLURM cluster.

The cluster has no accounting database.
"""

import itertools
import json
import re
import shutil
import sys
from pathlib import Path

import pytest
import strategy_cases
from support import (
    ABLATIONS,
    ROOT,
    TAVAE_COMMAND,
    TINY_GAN,
    UNBOUNDED_TRAINING,
    assert_same_model,
    list_checkpoint_steps,
    load_tensorboard_events,
    wait_until,
)

pytestmark = pytest.mark.slurm
ONE_RUN = ["only=full", "seeds=1"]


def get_statuses(runs):
    return [run["status"] for run in runs]


@pytest.mark.parametrize(
    ("selection", "run_count"),
    [(["only=full,lstm_lm,lda"], 3), pytest.param([], 17, marks=pytest.mark.slow)],
)
def test_sbatch_script_produces_results_curves_and_report(selection, run_count, login_node):
    settings = ["data=coco", "recipe=quick", "device=cpu", "seeds=1", *selection]
    login_node("sbatch", ROOT / "slurm" / "tavae_all.sh", *settings)
    runs = login_node.wait_for_results()
    job_log_file = next(login_node.directory.glob("*.out"))
    assert get_statuses(runs) == ["done"] * run_count, job_log_file.read_text()
    assert login_node.run_tavae("report")["runs"] == {"done": run_count}
    for run in runs:
        if run["model"] != "lda":
            assert run["metrics"]["valid_ppl"] < 200
            assert load_tensorboard_events(run["run_dir"]).Scalars("train/loss")[-1].step == 300
    job_ids = [run["job"].split("_") for run in login_node.run_tavae("status")["runs"]]
    assert len({array_id for array_id, _ in job_ids}) == 1
    assert login_node.submit_study(*settings)["submitted"] == 0


@pytest.mark.slow
def test_sbatch_script_trains_ctermgan_and_its_baselines(login_node, requests_csv):
    script = ROOT / "slurm" / "ctermgan_all.sh"
    login_node("sbatch", script, f"data.path={requests_csv}", *TINY_GAN, "seeds=1", "only=table_3")
    models = ["conditioned_lstm", "ctermgan", "ctermgan_mle", "relgan"]
    actual = [(run["model"], run["status"]) for run in login_node.wait_for_results()]
    assert actual == [(model, "done") for model in models]
    assert len(list(login_node.directory.glob("runs/pretraining/*/metrics.jsonl"))) == 3


def test_two_ranks_on_two_nodes_match_a_single_process(login_node, tiny_settings, trained_run):
    srun_command = ["srun", "--nodes=2", "--ntasks-per-node=1"]
    assert sorted(login_node(*srun_command, "hostname").split()) == ["node1", "node2"]
    stdout = login_node(*srun_command, *TAVAE_COMMAND, "train", *tiny_settings, "--json")
    assert_same_model(json.loads(stdout), trained_run)


def test_ranks_with_different_settings_are_rejected(login_node, tiny_settings):
    script = 'exec "$@" seed=$SLURM_PROCID'
    with pytest.raises(AssertionError, match="different settings"):
        login_node(
            "srun", "--ntasks=2", "bash", "-c", script, "-", *TAVAE_COMMAND, "train", *tiny_settings
        )


@pytest.mark.slow
def test_only_failed_runs_are_resubmitted(login_node, tiny_settings):
    settings = [
        *tiny_settings,
        ABLATIONS,
        "seeds=1",
        "cluster.sbatch.hold=true",
        "cluster.memory_per=cpu",
    ]
    dry_run = login_node.submit_study(*settings, "--dry-run")
    assert dry_run["would_submit"] == 4
    assert login_node.run_tavae("status")["runs"] == []
    submitted_runs = login_node.submit_study(*settings)["runs"]
    assert get_statuses(submitted_runs) == ["queued"] * 4
    script = login_node("scontrol", "write", "batch_script", submitted_runs[0]["job"], "-")
    assert script == dry_run["script"]
    assert login_node.submit_study(*settings)["submitted"] == 0

    login_node.run_tavae("cancel", submitted_runs[0]["id"])
    # SLURM keeps no record of a cancelled job of an array that was still pending.
    login_node("scancel", submitted_runs[1]["job"])
    runs = login_node.run_tavae("status")["runs"]
    assert get_statuses(runs) == ["cancelled", "failed", "queued", "queued"]
    assert "cancelled while pending" in runs[1]["error"]
    assert len(login_node("squeue", "--noheader", "--array").splitlines()) == 2
    assert login_node.submit_study(*settings)["submitted"] == 1
    assert login_node.submit_study(*settings, "--cancelled")["submitted"] == 1
    assert len(login_node.run_tavae("cancel", "--all")["cancelled"]) == 4
    assert login_node.is_queue_empty()


def test_rejected_submission_reports_the_slurm_error(login_node, tiny_settings):
    with pytest.raises(AssertionError, match=r"(?s)SLURM rejected.*invalid partition"):
        login_node.submit_study(*tiny_settings, *ONE_RUN, "cluster.partition=nowhere")
    assert get_statuses(login_node.run_tavae("status")["runs"]) == ["failed"]


def test_failed_setup_command_is_reported_as_the_error(login_node, tiny_settings):
    login_node.submit_study(*tiny_settings, *ONE_RUN, "cluster.setup=echo no such module; exit 3")
    (run,) = login_node.wait_for_results()
    assert "before training began. SLURM reports FAILED. From the job log: no such" in run["error"]


@pytest.mark.slow
def test_runs_that_share_a_job_are_cancelled_independently(login_node, tiny_settings):
    settings = [*tiny_settings, *UNBOUNDED_TRAINING, "only=full", "seeds=2"]
    settings += ["cluster.runs_per_gpu=2"]
    first_run, second_run = login_node.submit_study(*settings)["runs"]
    assert first_run["job"] == second_run["job"]
    wait_until(
        lambda: all(list_checkpoint_steps(run["run_dir"]) for run in (first_run, second_run))
    )

    login_node.run_tavae("cancel", first_run["id"])
    wait_until(
        lambda: login_node.run_tavae("status")["runs"][0]["status"] == "cancelled", poll_interval=1
    )
    remaining_run = login_node.run_tavae("status")["runs"][1]
    log_file = Path(remaining_run["log"])
    assert remaining_run["status"] == "running"
    assert f"Training {remaining_run['run_dir']}" in log_file.read_text()

    login_node("scancel", second_run["job"])
    assert get_statuses(login_node.wait_for_results()) == ["cancelled"] * 2
    assert "and saved at step" in log_file.read_text()
    assert login_node.submit_study(*settings)["submitted"] == 0


@pytest.mark.slow
def test_last_array_job_requeues_only_itself_and_ignores_inherited_cpu_settings(
    login_node, tiny_settings, monkeypatch
):
    monkeypatch.setenv("SLURM_CPU_BIND", "invalid")
    runs = login_node.submit_study(
        *tiny_settings, *UNBOUNDED_TRAINING, "only=full", "seeds=2", "cluster.cpus_per_rank=2"
    )["runs"]
    wait_until(lambda: all(list_checkpoint_steps(run["run_dir"]) for run in runs))

    def read_thread_counts():
        paths = (Path(run["run_dir"]) / "provenance.json" for run in runs)
        return [[start["threads"] for start in json.loads(path.read_text())] for path in paths]

    login_node("scancel", "--signal=USR2", runs[1]["job"])
    wait_until(
        lambda: "PENDING" in login_node("squeue", "--noheader", "--format=%T"), poll_interval=0.5
    )
    assert get_statuses(login_node.run_tavae("status")["runs"]) == ["running", "queued"]
    wait_until(lambda: len(read_thread_counts()[1]) == 2)
    assert read_thread_counts() == [[2], [2, 2]]


def test_queued_job_imports_the_code_snapshot(login_node, tiny_settings):
    package_copy = shutil.copytree(ROOT / "tavae_dist", login_node.directory / "tavae_dist")
    for name in ("configs", "cluster"):
        shutil.copytree(ROOT / name, login_node.directory / name)
    settings = [*tiny_settings, "only=lda", "seeds=1", "cluster.sbatch.hold=true"]
    (run,) = login_node.submit_study(*settings)["runs"]
    (package_copy / "__init__.py").write_text("raise SystemExit('edited')")
    login_node("scontrol", "release", run["job"])
    wait_until(login_node.is_queue_empty, poll_interval=1)
    assert (Path(run["run_dir"]) / "result.json").exists(), Path(run["log"]).read_text()


def test_doctor_passes_on_two_nodes(login_node):
    checks = login_node.run_tavae("doctor", "cluster.nodes=2", "cluster.gpus_per_rank=0")["checks"]
    expected = dict.fromkeys(("storage", "devices", "rendezvous", "locks", "requeue"), "ok")
    assert {check["check"]: check["outcome"] for check in checks} == expected
    assert "node1" in checks[0]["detail"] and "node2" in checks[0]["detail"]


@pytest.mark.slow
def test_doctor_detects_that_requeue_is_disabled(login_node):
    settings = ["device=cpu", "cluster.setup=scontrol update job=$SLURM_JOB_ID requeue=0"]
    stdout = login_node.run_expecting_failure(*TAVAE_COMMAND, "doctor", *settings)
    assert re.search(r"locks +ok.*\nrequeue +failed .*scontrol failed", stdout)


@pytest.mark.slow
def test_every_strategy_on_two_nodes_matches_a_single_process(
    login_node, single_process_references
):
    command = [
        sys.executable,
        strategy_cases.__file__,
        single_process_references,
        login_node.directory,
    ]
    login_node("srun", "--nodes=2", "--ntasks-per-node=1", "--kill-on-bad-exit=1", *command)
    for model, strategy in itertools.product(strategy_cases.MODELS, strategy_cases.STRATEGIES):
        strategy_cases.assert_matches_single_process(
            single_process_references, login_node.directory, model, strategy
        )
