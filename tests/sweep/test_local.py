"""Sweeps on a real local Ray cluster, in a network namespace with no external connectivity."""

import json
import os
import re
import shutil
import signal
import subprocess
import sys
from contextlib import suppress
from pathlib import Path

import pytest
import yaml
from support import TAVAE_COMMAND, assert_same_model, wait_until
from sweep_support import TAVAE_SWEEP, UNBOUNDED_TRIALS, read_provenance_by_run, read_rung_scores

pytestmark = pytest.mark.server
# The namespace has a default route, so Ray could choose a non-loopback address to listen on.
NETWORK_SETUP_SCRIPT = """ip link set lo up; ip link add out type veth peer name nowhere
ip addr add 192.0.2.7/24 dev out; ip link set out up; ip link set nowhere up
ip route add default dev out; echo up; exec sleep 3600"""
STRACE_COMMAND = ["strace", "-f", "--seccomp-bpf", "-qq"]
STRACE_COMMAND += ["-e", "trace=bind,connect,sendto,sendmsg,sendmmsg"]


class NetworkNamespace:
    """A runner of commands in the network namespace of the process `init_pid`."""

    def __init__(self, init_pid, directory):
        self.init_pid = init_pid
        self.directory = directory
        self.output_directory = directory / "runs"

    def start_process(self, *command):
        return subprocess.Popen(
            ["nsenter", f"--target={self.init_pid}", "--net", *map(str, command)],
            cwd=self.directory,
            start_new_session=True,
            stdout=subprocess.PIPE,
            stderr=subprocess.PIPE,
            text=True,
        )

    def run_command(self, *command):
        process = self.start_process(*command)
        stdout, stderr = process.communicate(timeout=600)
        assert process.returncode == 0, stderr
        return stdout

    def start_sweep(self, *overrides):
        return self.start_process(*TAVAE_COMMAND, "tune", *TAVAE_SWEEP, *overrides)

    def run_sweep(self, *overrides, wrapper_command=()):
        command = [*wrapper_command, *TAVAE_COMMAND, "tune", *TAVAE_SWEEP, *overrides, "--json"]
        return json.loads(self.run_command(*command))

    def list_pids(self):
        """Return the pids of all processes in the namespace, except `init_pid`."""
        namespace_id = Path(f"/proc/{self.init_pid}/ns/net").readlink()
        pids = []
        for process_directory in Path("/proc").glob("[0-9]*"):
            pid = int(process_directory.name)
            with suppress(OSError):
                is_member = (process_directory / "ns" / "net").readlink() == namespace_id
                if is_member and pid != self.init_pid:
                    pids.append(pid)
        return pids


@pytest.fixture
def namespace(tmp_path):
    if os.geteuid() != 0 or not all(map(shutil.which, ("ip", "strace"))):
        pytest.skip("the network namespace needs root, iproute2 and strace")
    with subprocess.Popen(
        ["unshare", "--net", "sh", "-ec", NETWORK_SETUP_SCRIPT], stdout=subprocess.PIPE
    ) as init_process:
        assert init_process.stdout.readline() == b"up\n"
        network_namespace = NetworkNamespace(init_process.pid, tmp_path)
        yield network_namespace
        for pid in [*network_namespace.list_pids(), init_process.pid]:
            with suppress(ProcessLookupError):
                os.kill(pid, signal.SIGKILL)


def test_sweep_uses_only_loopback_and_resumes_after_sigkill(namespace, two_corpora, tavae):
    output_directory = namespace.output_directory
    space = {"search": {"train.learning_rate": [0.003, 0.01, 1e30]}}
    (namespace.directory / "rates.yaml").write_text(yaml.safe_dump(space))
    overrides = [two_corpora, "space=rates.yaml", "tune.search=grid", "tune.parallel=1"]
    process = namespace.start_sweep(*overrides, "tune.trials=2")
    wait_until(lambda: read_rung_scores(output_directory) or process.poll(), 300, poll_interval=0.2)
    listening_sockets = namespace.run_command("ss", "-Hltun").splitlines()
    assert listening_sockets
    assert all("127.0.0.1" in line.split()[4] for line in listening_sockets), listening_sockets
    assert "already running" in tavae.run_expecting_error("tune", *TAVAE_SWEEP, *overrides)
    os.killpg(process.pid, signal.SIGKILL)
    process.communicate()
    wait_until(lambda: not namespace.list_pids(), 30)
    assert tavae("status")["sweeps"][0]["status"] == "failed"

    scores_before_resume = read_rung_scores(output_directory)
    result = namespace.run_sweep(
        *overrides, "tune.seeds=1", wrapper_command=[*STRACE_COMMAND, "-o", "syscalls"]
    )
    assert not namespace.list_pids()
    syscall_log = (namespace.directory / "syscalls").read_text()
    addresses = re.findall(r'inet_(?:addr|pton)\([^"]*"([^"]+)"', syscall_log)
    assert addresses
    assert set(addresses) <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}

    assert scores_before_resume.items() <= read_rung_scores(output_directory).items()
    assert (result["trials"], result["runs"]["diverged"]) == (3, 2)
    ranking_groups = [best_trial["corpora"] for best_trial in result["best"]]
    assert ranking_groups == [["requests"], ["captions"], ["requests", "captions"]]

    # The exported config with a retraining seed defines a run that the sweep has already trained.
    best_trial = result["best"][1]
    run = tavae(
        "train", f"config={best_trial['config']}", "seed=1", "eval.samples=2", "eval.sentences=20"
    )
    assert [run["run_dir"]] == best_trial["retrained"]["captions"]["run_dirs"]
    assert run["resumed_from_step"] == run["steps"]
    assert best_trial["retrained_objective"] == pytest.approx(run["metrics"]["valid_objective"])

    listing = tavae("results", "sweep=rates")
    assert len(listing["runs"]) == sum(result["runs"].values())
    assert listing["sweeps"][0]["status"] == "done"
    assert tavae("tune", *TAVAE_SWEEP, *overrides) == result  # a finished sweep does not start Ray
    provenance = read_provenance_by_run(output_directory)
    first_commands = {tuple(starts[0]["command"][:2]) for starts in provenance.values()}
    assert first_commands == {("tavae", "tune")}
    assert tavae("report")["sweeps"] == 1


@pytest.mark.slow
@pytest.mark.parametrize("strategy", ["ddp", "deepspeed"])
def test_trial_on_two_ranks_matches_a_single_rank_run(strategy, namespace, requests_csv, tavae):
    corpus_settings = [f"data.path={requests_csv}", "data.label=null"]
    result = namespace.run_sweep(
        *corpus_settings, "tune.trials=1", "ranks=2", f"strategy={strategy}"
    )
    ((run_name, starts),) = read_provenance_by_run(namespace.output_directory).items()
    actual_starts = [(start["from_step"], start["ranks"], start["strategy"]) for start in starts]
    assert actual_starts == [(0, 2, strategy), (4, 2, strategy)]
    expected = tavae(
        "train",
        f"config={result['best'][0]['config']}",
        f"objective.rungs={1 / 3}",
        "eval.samples=2",
        "eval.sentences=20",
        "device=cpu",
        "output=single_rank",
    )
    assert_same_model(tavae("resume", namespace.output_directory / run_name), expected)


@pytest.mark.slow
def test_sigint_and_cancel_save_runs_and_a_killed_worker_fails_one_run(
    namespace, requests_csv, tavae
):
    overrides = [f"data.path={requests_csv}", *UNBOUNDED_TRIALS, "tune.parallel=1"]

    def list_running_runs(after_step):
        runs = tavae("status")["runs"]
        return [run for run in runs if run["status"] == "running" and run["step"] > after_step]

    process = namespace.start_sweep(*overrides)
    wait_until(lambda: list_running_runs(0), 300, poll_interval=1)
    os.killpg(process.pid, signal.SIGINT)
    _, stderr = process.communicate(timeout=60)
    assert "The same command continues the sweep" in stderr
    assert (process.returncode, namespace.list_pids()) == (130, [])
    (first_run,) = tavae("status")["runs"]
    assert first_run["status"] == "stopped"

    process = namespace.start_sweep(*overrides)
    wait_until(lambda: list_running_runs(first_run["step"]), 300, poll_interval=1)
    starts = read_provenance_by_run(namespace.output_directory)[Path(first_run["run_dir"]).name]
    assert starts[1]["from_step"] == first_run["step"]
    for pid in namespace.list_pids():
        # The actor's process is named after ResourceTrainable, which `with_resources` defines.
        if Path(f"/proc/{pid}/cmdline").read_bytes().startswith(b"ray::Resource"):
            os.kill(pid, signal.SIGKILL)
    wait_until(
        lambda: any(run["id"] != first_run["id"] for run in list_running_runs(0)),
        300,
        poll_interval=1,
    )
    assert len(tavae("cancel", "--all")["cancelled"]) == 1
    _, stderr = process.communicate(timeout=60)
    assert "The worker process died" in stderr
    status = tavae("status")
    assert sorted(run["status"] for run in status["runs"]) == ["failed", "stopped"]
    assert (status["sweeps"][0]["status"], namespace.list_pids()) == ("cancelled", [])


def test_ray_is_imported_lazily_with_cluster_networking_disabled():
    program = """import sys, tavae_dist.sweep.start
assert not {"ray", "torch"} & sys.modules.keys()
from tavae_dist.sweep.ray_cluster.startup import ray_constants
assert not ray_constants.ENABLE_RAY_CLUSTER"""
    environment = os.environ | {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "1"}
    process = subprocess.run([sys.executable, "-c", program], env=environment, check=False)
    assert process.returncode == 0
