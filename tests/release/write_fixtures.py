"""Write the stored files of a release, and the outputs that the release computes from them.

    git worktree add /tmp/release 9d50819
    python tests/release/write_fixtures.py /tmp/release tests/release/version_1

This writes `files.tar.xz` and `expected.json`. Run it once per stored format version, and never
regenerate its output with later code: the tests would then compare that code with itself.

The corpus is a subset of CLINC150 (see CREDITS.md beside the shipped corpora).
"""

import argparse
import csv
import io
import json
import logging
import os
import platform
import shutil
import signal
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir, redirect_stderr, redirect_stdout
from importlib.metadata import version
from pathlib import Path

# Stored files contain absolute paths, so they are written under a fixed, neutral one.
BUILD_DIRECTORY = Path("/tmp/tavae-release-fixtures")
HOST_NAME = "example-host"
LABELS = ("banking", "kitchen_and_dining", "travel")

DATA = ["data.path=requests.csv", "data.max_length=12", "data.max_words=150"]
COMMON = [*DATA, "device=cpu", "train.batch_size=16", "eval.samples=2", "eval.sentences=100"]
TAVAE = [
    *COMMON,
    "model.embedding_size=8",
    "model.hidden_size=8",
    "model.topic_hidden_size=4",
    "model.latent_size=2",
    "model.topics=3",
    "model.flow_depth=2",
    "train.learning_rate=0.03",
]
CTERMGAN = [
    *COMMON,
    "model=ctermgan",
    "recipe=tuned",
    "model.embedding_size=8",
    "model.head_size=8",
    "model.discriminator_size=2",
    "model.rounds=6",
    "train.learning_rate=0.03",
    "train.validation_samples=30",
]
TUNED = ["recipe=tuned", "model.encoder_size=4", "model.softmax_words=100", "model.free_nats=0.5"]
FINISHED_RUNS = {
    "tavae": [*TAVAE, *TUNED, "train.epochs=10", "train.validate_every=100"],
    "ctermgan": [*CTERMGAN, "train.epochs=6", "model.semantic_epochs=1", "train.validate_every=60"],
}
# Resumed weights are compared, so these runs use no noise that differs between releases: dropout,
# and the Gumbel noise at temperatures above 0.15 (here, of the first two adversarial rounds).
SHORT = ["model.dropout=0", "train.max_steps=8", "train.validate_every=3"]
# By name: the overrides, and the progress line after which the run trains one more step.
STOPPED_RUNS = {
    "tavae_stopped": ([*TAVAE, *TUNED, *SHORT], "train 3/8"),
    "ctermgan_stopped_in_pretraining": ([*CTERMGAN, *SHORT, "model.rounds=0"], "generator 3/8"),
    "ctermgan_stopped_in_adversarial": (
        [*CTERMGAN, *SHORT, "seed=1", "model.inverse_temperature=1000"],
        "adversarial 3/6",
    ),
}
STUDY = [*DATA, "study=tavae_all", "cluster=local", "only=lda_10", "seeds=2", "model.passes=5"]
SWEEP = [
    *TAVAE,
    *SHORT,
    "space=space.yaml",
    "recipe=quick",
    "model.kl_ramp=0.2",
    "objective.sentences=40",
    "tune.search=grid",
    "tune.rungs=2",
    "tune.seeds=0",
    "tune.parallel=1",
    "tune.trials=2",
]
SPACE = "search:\n  model.lambda_t: [0.5, 1.0, 2.0]\n"

TEXTS = ["what is the balance of my bank account", "i need to book a flight"]
INFERENCE = [["topics"], ["infer", *TEXTS]]
GENERATION = [
    *(["generate", "-n1", f"--topic={index}", "--temperature=0"] for index in range(3)),
    ["generate", "-n3", "--seed=1"],
]
REWRITING = [
    ["reconstruct", *TEXTS],
    ["transfer", *TEXTS, "--topic=1"],
    ["interpolate", *TEXTS, "--steps=3"],
    ["traverse", TEXTS[0], "--dimension=0", "--steps=3"],
]
MODEL_COMMANDS = {
    "tavae": [*INFERENCE, *GENERATION, *REWRITING],
    "ctermgan": [*INFERENCE, *GENERATION],
    "lda": INFERENCE,
}


class StopTrigger(io.StringIO):
    """A stderr that raises SIGTERM at a given progress line, so the stop step is deterministic."""

    def __init__(self, line_prefix):
        super().__init__()
        self.line_prefix = line_prefix

    def write(self, text):
        if text.startswith(f"{self.line_prefix}  valid"):
            signal.raise_signal(signal.SIGTERM)
        return super().write(text)


def run_command(*arguments, stop_after=None):
    """Run `tavae` in this process and return its JSON output, with relative paths."""
    from tavae_dist.cli.main import main

    stdout, stderr = io.StringIO(), StopTrigger(stop_after) if stop_after else io.StringIO()
    with redirect_stdout(stdout), redirect_stderr(stderr):
        exit_code = main([*arguments, "--json"])
    if exit_code != (128 + signal.SIGTERM if stop_after else 0):
        raise RuntimeError(f"tavae {arguments} exited with {exit_code}:\n{stderr.getvalue()}")
    return json.loads(stdout.getvalue().replace(f"{Path.cwd()}/", "") or "null")


def write_corpus(checkout):
    path = next(checkout.glob("tavae_dist/**/clinc150/train.csv"))
    with path.open(encoding="utf-8", newline="") as file:
        rows = [(x["text"], x["domain"]) for x in csv.DictReader(file) if x["domain"] in LABELS]
    with Path("requests.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file).writerows([("text", "label"), *rows[::10]])


def train_runs():
    """Fill `runs/` and `exports/`. Return the run directories by name."""
    directories = {
        name: run_command("train", *overrides)["run_dir"]
        for name, overrides in FINISHED_RUNS.items()
    }
    directories["lda"] = run_command("submit", *STUDY)["runs"][0]["run_dir"]
    for name, directory in directories.items():
        run_command("export", directory, f"exports/{name}")
    for name, (overrides, stop_after) in STOPPED_RUNS.items():
        previous = set(Path().glob("runs/*/run.json"))
        run_command("train", *overrides, stop_after=stop_after)
        (path,) = set(Path().glob("runs/*/run.json")) - previous
        directories[name] = str(path.parent)
    Path("space.yaml").write_text(SPACE)
    run_command("tune", *SWEEP)
    return directories


def remove_optional_files():
    """Limit the archive's size: delete the code snapshot and all but the last checkpoints."""
    shutil.rmtree("runs/code")
    for directory in Path().glob("runs/*/checkpoints"):
        for path in sorted(directory.iterdir())[:-1]:
            path.unlink()


def anonymize_provenance():
    for path in Path().glob("runs/*/provenance.json"):
        starts = json.loads(path.read_text())
        for start in starts:
            start["host"], start["command"][0] = HOST_NAME, "tavae"
        path.write_text(json.dumps(starts, indent=2))
    for path in list(Path().rglob("*.tfevents.*")):
        path.rename(path.with_name(path.name.replace(f".{platform.node()}.", f".{HOST_NAME}.")))


def check_anonymity(checkout):
    paths = [checkout, Path(__file__).resolve().parent, sys.prefix, sys.base_prefix, Path.home()]
    forbidden = [*(f"{path}/" for path in paths), f'"{platform.node()}"', f".{platform.node()}."]
    for path in Path().rglob("*"):
        content = bytes(path) + (path.read_bytes() if path.is_file() else b"")
        if matches := [text for text in forbidden if text.encode() in content]:
            raise RuntimeError(f"{path} contains {matches}.")


def remove_prose(value):
    """Drop the values that a later release may reword."""
    if isinstance(value, dict):
        prose_keys = ("protocols", "warnings")
        return {key: remove_prose(x) for key, x in value.items() if key not in prose_keys}
    return [remove_prose(x) for x in value] if isinstance(value, list) else value


def record_command(*arguments):
    return {"arguments": arguments, "output": remove_prose(run_command(*arguments))}


def record_scores(*arguments):
    output = run_command(*arguments)
    keys = ("id", "run_dir", "resumed_from_step", "steps", "best_step", "metrics")
    return {"arguments": arguments, "output": {key: output[key] for key in keys}}


def read_report_cells(path):
    """Return the run directories, mean and standard deviation of each numeric cell."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        rows = [row for row in csv.DictReader(file) if row["mean"]]
    return sorted({",".join([row["runs"], row["mean"], row["sd"]]) for row in rows})


def record_outputs(directories):
    """Run the commands that the tests repeat. Those that modify the stored files come last."""
    expected = {
        "run_directories": directories,
        "train_overrides": FINISHED_RUNS,
        "prepare": record_command("prepare", *DATA),
        "status": record_command("status"),
        "results": record_command("results"),
        "report": record_command("report"),
        "study": record_command("submit", *STUDY, "--dry-run"),
        "sweep": record_command("tune", *SWEEP),
        "inference": {
            name: [
                record_command(x[0], directories[name], *x[1:], "--device=cpu") for x in commands
            ]
            for name, commands in MODEL_COMMANDS.items()
        },
    }
    expected["report_cells"] = read_report_cells(Path("runs/report/report.csv"))
    expected["evaluate"] = {
        name: record_scores("evaluate", directories[name], "device=cpu") for name in MODEL_COMMANDS
    }
    expected["resume"] = {name: record_scores("resume", directories[name]) for name in STOPPED_RUNS}
    return expected


def save_resumed_weights(run_directory, output_path):
    from safetensors.numpy import load_file, save_file

    tensors = load_file(max(run_directory.glob("checkpoints/*.safetensors")))
    output_path.parent.mkdir(exist_ok=True)
    save_file({key: x for key, x in tensors.items() if key.startswith("model/")}, output_path)


def write_archive(path):
    def remove_owner(member):
        return member.replace(uid=0, gid=0, uname="", gname="", mtime=0, deep=False)

    with tarfile.open(path, "w:xz", preset=9) as archive:
        for entry in sorted(Path().iterdir()):
            archive.add(entry, filter=remove_owner)


def write_fixtures(checkout, output_directory):
    write_corpus(checkout)
    directories = train_runs()
    remove_optional_files()
    anonymize_provenance()
    run_command("results")  # creates the database
    with tempfile.TemporaryDirectory() as temporary_directory:
        copy_directory = Path(temporary_directory).resolve() / "copy"
        shutil.copytree(BUILD_DIRECTORY, copy_directory)
        with chdir(copy_directory):
            expected = record_outputs(directories)
        for name in STOPPED_RUNS:
            output_path = Path("resumed_weights", f"{name}.safetensors")
            save_resumed_weights(copy_directory / directories[name], output_path)
    check_anonymity(checkout)
    commit = subprocess.check_output(["git", "-C", checkout, "rev-parse", "HEAD"], text=True)
    release = {"commit": commit.strip(), "torch": version("torch")}
    output_directory.mkdir(parents=True, exist_ok=True)
    document = json.dumps({"release": release, **expected}, indent=1)
    (output_directory / "expected.json").write_text(f"{document}\n")
    write_archive(output_directory / "files.tar.xz")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("checkout", type=Path, help="a git checkout of the released commit")
    parser.add_argument("output_directory", type=Path)
    options = parser.parse_args()
    checkout, output_directory = options.checkout.resolve(), options.output_directory.resolve()
    if not (checkout / "tavae_dist").is_dir():
        parser.error(f"checkout={checkout} contains no tavae_dist package.")
    sys.path.insert(0, str(checkout))
    os.environ.update(PYTHONPATH=str(checkout), OMP_NUM_THREADS="1")
    os.environ.pop("TAVAE_DATABASE", None)
    sys.argv = ["tavae"]  # recorded in provenance.json
    logging.basicConfig()  # binds the log to the real stderr, before it is redirected
    BUILD_DIRECTORY.mkdir()
    try:
        with chdir(BUILD_DIRECTORY):
            write_fixtures(checkout, output_directory)
    finally:
        shutil.rmtree(BUILD_DIRECTORY)


if __name__ == "__main__":
    main()
