"""Sweeps on a real two-node SLURM cluster."""

import json
import re
import stat
import sys

import pytest
from support import ROOT, wait_until
from sweep_support import (
    GAN_SWEEP,
    TAVAE_SWEEP,
    UNBOUNDED_TRIALS,
    read_provenance_by_run,
    read_rung_scores,
)

pytestmark = pytest.mark.slurm
TUNE_SCRIPT = ROOT / "slurm" / "tune.sh"
# Calls the Ray head node at the address argv[1] without a token, and prints the gRPC status.
UNAUTHENTICATED_REQUEST_PROGRAM = """import grpc, sys
try:
    grpc.insecure_channel(sys.argv[1]).unary_unary("/ray.rpc.NodeInfoGcsService/GetAllNodeInfo")(b"")
except grpc.RpcError as error:
    print(error.code().name)"""


def read_job_logs(login_node):
    return "".join(path.read_text() for path in sorted(login_node.directory.rglob("*.out")))


def wait_for_sweeps(login_node):
    """Return the sweeps when all jobs have ended. Assert that they are done and left no process."""
    wait_until(login_node.is_queue_empty, 900, poll_interval=1)
    sweeps = login_node.run_tavae("results")["sweeps"]
    assert {sweep["status"] for sweep in sweeps} == {"done"}, read_job_logs(login_node)
    ps_output = login_node("srun", "--nodes=2", "--ntasks-per-node=1", "ps", "-eo", "stat=,args=")
    assert not re.findall(r"^[^Z].*(?:ray|tavae).*", ps_output, re.MULTILINE)
    return sweeps


def wait_for_condition(login_node, condition):
    """Wait until `condition` holds. Fail with the job logs if all jobs end before that."""
    wait_until(lambda: condition() or login_node.is_queue_empty(), 400, poll_interval=0.5)
    assert condition(), read_job_logs(login_node)


def list_starts(output_directory):
    """Return the provenance record of every start of every run."""
    return [
        start for starts in read_provenance_by_run(output_directory).values() for start in starts
    ]


@pytest.mark.parametrize("settings", [TAVAE_SWEEP, pytest.param(GAN_SWEEP, marks=pytest.mark.slow)])
def test_two_node_sweep_of_two_corpora_resumes_after_preemption(settings, login_node, two_corpora):
    output_directory = login_node.directory / "runs"
    sbatch_command = ["sbatch", "--nodes=2", "--cpus-per-task=1", TUNE_SCRIPT]
    login_node(*sbatch_command, *settings, two_corpora, "tune.trials=3")
    wait_for_condition(login_node, lambda: read_rung_scores(output_directory))
    (rendezvous_directory,) = output_directory.glob("sweeps/*/.meeting-*")
    assert stat.S_IMODE((rendezvous_directory / "token").stat().st_mode) == 0o600
    login_node("sbatch", "--partition=urgent", "-w", "node2", "-c8", "-o/dev/null", "--wrap=true")
    wait_for_condition(login_node, lambda: "PREEMPTION" in read_job_logs(login_node))
    scores_at_preemption = read_rung_scores(output_directory)

    start_message = "2 run(s) at a time, on 2 node(s)"
    wait_for_condition(login_node, lambda: read_job_logs(login_node).count(start_message) == 2)
    head_address_file = next(output_directory.glob("sweeps/*/.meeting-*-1/head.json"))
    head_address = json.loads(head_address_file.read_text())
    grpc_status = login_node(sys.executable, "-c", UNAUTHENTICATED_REQUEST_PROGRAM, head_address)
    assert grpc_status.strip() == "UNAUTHENTICATED"

    (sweep,) = wait_for_sweeps(login_node)
    final_scores = read_rung_scores(output_directory)
    assert scores_at_preemption.items() < final_scores.items()
    assert sum(rung == 0 for *_, rung in final_scores) == 6
    assert len(sweep["best"]) == 3
    placements = {(start["host"], start["threads"]) for start in list_starts(output_directory)}
    assert placements == {("node1", 1), ("node2", 1)}
    assert len(login_node.run_tavae("results")["runs"]) == 6
    pretraining_count = len(list(output_directory.glob("pretraining/*/metrics.jsonl")))
    assert pretraining_count == (2 if settings is GAN_SWEEP else 0)
    assert not list(output_directory.glob("sweeps/*/.meeting-*/token"))


@pytest.mark.slow
def test_two_sweeps_share_a_node(login_node, requests_csv):
    settings = [*TAVAE_SWEEP, f"data.path={requests_csv}", "data.label=null", "tune.trials=2"]
    sbatch_options = ["--nodelist=node1", "--cpus-per-task=2", "--mem=4G"]
    login_node("sbatch", *sbatch_options, TUNE_SCRIPT, *settings)
    second_settings = [*settings, "cluster=slurm", "cluster.sbatch.nodelist=node1", "tune.seed=1"]
    second_sweep = login_node.run_tavae("tune", *second_settings)
    wait_for_condition(
        login_node,
        lambda: login_node("squeue", "-h", "-o%T %N").splitlines() == ["RUNNING node1"] * 2,
    )
    with pytest.raises(AssertionError, match="already running or queued"):
        login_node.run_tavae("tune", *second_settings)
    assert second_sweep["id"] in {sweep["id"] for sweep in wait_for_sweeps(login_node)}
    assert sorted(re.findall(r"(\d) run\(s\) at a time", read_job_logs(login_node))) == ["1", "2"]
    # The first trial of both sweeps has the recipe's values, and is therefore the same run.
    assert len(login_node.run_tavae("results")["runs"]) == 3


@pytest.mark.slow
def test_sweep_is_requeued_at_the_time_limit_but_not_after_cancellation(login_node, requests_csv):
    settings = [*TAVAE_SWEEP, f"data.path={requests_csv}", *UNBOUNDED_TRIALS]
    job_id = login_node("sbatch", "--parsable", "--cpus-per-task=1", TUNE_SCRIPT, *settings).strip()

    def read_start_steps():
        return [start["from_step"] for start in list_starts(login_node.directory / "runs")]

    wait_for_condition(login_node, read_start_steps)
    login_node("scontrol", "update", f"job={job_id}", "timelimit=2")
    wait_for_condition(login_node, lambda: "Stopped by SIGUSR2" in read_job_logs(login_node))
    login_node("scontrol", "update", f"job={job_id}", "timelimit=720")
    wait_for_condition(login_node, lambda: len(read_start_steps()) > 1)
    assert read_start_steps()[1] > 0
    login_node.run_tavae("cancel", login_node.run_tavae("status")["sweeps"][0]["id"])
    login_node.wait_for_results()
    assert login_node.run_tavae("status")["sweeps"][0]["status"] == "cancelled"
