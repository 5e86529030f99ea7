"""Jobs to which SLURM allocates the sandbox's fake GPUs, which CUDA cannot use."""

import json

import pytest
import torch
from support import ROOT, TAVAE_COMMAND
from sweep_support import TAVAE_SWEEP

pytestmark = [
    pytest.mark.slurm,
    pytest.mark.skipif(torch.cuda.is_available(), reason="jobs would use this machine's GPU"),
]
EXPECTED_ERROR = "cannot use the GPU"


def test_runs_fail_in_a_job_with_an_unusable_gpu(login_node, tiny_settings):
    settings = [*tiny_settings, "device=auto", "only=full", "seeds=2", "cluster.runs_per_gpu=2"]
    first_run, second_run = login_node.submit_study(*settings, "cluster.sbatch.hold=true")["runs"]
    assert first_run["job"] == second_run["job"]
    assert "gpu:1" in login_node("squeue", "--noheader", "--format=%b")
    login_node("scontrol", "release", first_run["job"])
    runs = login_node.wait_for_results()
    assert [run["status"] for run in runs] == ["failed"] * 2
    assert all(EXPECTED_ERROR in run["error"] for run in runs), runs


def test_device_auto_uses_the_cpu_in_a_job_without_a_gpu(login_node, tiny_settings):
    login_node.submit_study(
        *tiny_settings, "device=auto", "only=lstm_lm", "seeds=1", "cluster.gpus_per_rank=0"
    )
    assert [run["status"] for run in login_node.wait_for_results()] == ["done"]


def test_doctor_fails_on_an_unusable_gpu(login_node):
    report = json.loads(login_node.run_expecting_failure(*TAVAE_COMMAND, "doctor", "--json"))
    (device_check,) = (check for check in report["checks"] if check["check"] == "devices")
    assert device_check["outcome"] == "failed"
    assert EXPECTED_ERROR in device_check["detail"]
    assert f"torch {torch.__version__}" in device_check["detail"]


@pytest.mark.slow
def test_sweep_fails_when_its_trials_share_an_unusable_gpu(login_node, requests_csv):
    settings = [*TAVAE_SWEEP, f"data.path={requests_csv}", "device=auto", "tune.gpus=0.5"]
    login_node(
        "sbatch", "--cpus-per-task=2", ROOT / "slurm" / "tune.sh", *settings, "tune.trials=2"
    )
    assert {run["status"] for run in login_node.wait_for_results()} == {"failed"}
    (sweep,) = login_node.run_tavae("status")["sweeps"]
    assert sweep["status"] == "failed"
    assert EXPECTED_ERROR in sweep["error"]
    job_log = next(login_node.directory.glob("*.out")).read_text()
    assert "2 run(s) at a time, on 1 node(s), with GPUs" in job_log
