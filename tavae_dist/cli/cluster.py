"""The commands that submit studies, and monitor and cancel jobs, on SLURM or on this machine.

Imports inside functions are slow ones; see the package's docstring.
"""

from __future__ import annotations

import logging
import time
from argparse import ArgumentParser, Namespace
from collections.abc import Sequence
from datetime import timedelta
from pathlib import Path
from typing import TYPE_CHECKING, TypedDict

from tavae_dist.cli.arguments import (
    OUTPUT_HELP,
    add_output_argument,
    add_overrides_argument,
    parse_output_directory,
    parse_positive_integer,
)
from tavae_dist.cli.command import Command, JsonObject
from tavae_dist.cli.tables import (
    NO_RUNS_MESSAGE,
    RUN_COLUMNS,
    TableRow,
    format_run_table,
    format_table,
    format_warning_notes,
)
from tavae_dist.config.overrides import parse_overrides
from tavae_dist.errors import InputError
from tavae_dist.storage.run_warnings import (
    WarningNotes,
    read_warnings,
)

if TYPE_CHECKING:
    from tavae_dist.launch.status import JobStatusResolver
    from tavae_dist.storage.base_directory import RunOrSweepDirectory
    from tavae_dist.storage.run_directory import RunDirectory
    from tavae_dist.storage.sweep_directory import SweepDirectory

log = logging.getLogger(__name__)

# The arguments of `python -m` that train a submitted run. The run's directory is appended.
RESUME_COMMAND = ("tavae_dist", "resume", "--unless-cancelled")


class SubmitCommand(Command[JsonObject]):
    """Submit a study: the set of runs that fills the tables of a paper.

    Runs that are finished, running or queued are skipped. Failed runs are restarted.

    tavae submit study=tavae_all cluster.partition=gpu --dry-run
    tavae submit study=tavae_all cluster=local data=coco recipe=quick seeds=1
    tavae submit study=tavae_all cluster=local cluster.runs_per_gpu=8
    tavae submit study=tavae_all data=ptb only=table_2,lda
    """

    name = "submit"
    summary = "run a study on SLURM or on this machine"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_overrides_argument(
            parser, "study=NAME, and overrides of the study, the cluster and every run's config"
        )
        parser.add_argument(
            "--dry-run",
            action="store_true",
            help="print the run count and the batch script, and submit nothing",
        )
        parser.add_argument("--cancelled", action="store_true", help="also restart cancelled runs")

    def run(self, args: Namespace) -> JsonObject:
        from tavae_dist.launch.status import JobStatusResolver
        from tavae_dist.launch.study import expand_study
        from tavae_dist.launch.submit import plan_submission, submit_study

        study = expand_study(parse_overrides(args.overrides), args.dry_run)
        if args.dry_run:
            pending_runs, script = plan_submission(study, args.cancelled)
            return {
                "would_submit": len(pending_runs),
                "in_study": len(study.runs),
                "script": script,
            }
        submitted_runs = submit_study(RESUME_COMMAND, study, args.cancelled)
        rows = _build_run_rows([run.directory for run in study.runs], JobStatusResolver())
        return {
            "submitted": len(submitted_runs),
            "failed": sum(row["status"] == "failed" for row in rows),
            "absent_corpora": list(study.record.missing_corpora),
            "runs": rows,
        }

    def render(self, result: JsonObject) -> str:
        if "would_submit" in result:
            counts = f"{result['would_submit']} of the study's {result['in_study']} runs"
            return f"{result['script'] or ''}\n# Would submit {counts}.".lstrip()
        runs = result["runs"]
        sentences = [f"Submitted {result['submitted']} of the study's {len(runs)} runs."]
        if any(run["status"] == "cancelled" for run in runs):
            sentences.append("Add --cancelled to restart the cancelled runs.")
        sentences.append("See `tavae status`, and then `tavae report`.")
        return f"{_format_status(runs, [])}\n\n{' '.join(sentences)}"


class SweepStatus(TypedDict):
    id: str
    name: str
    status: str
    trials: str | int | None  # progress such as "3/27"; None or 0 before the sweep starts
    error: str | None
    sweep_dir: str
    job: str | None
    log: str | None


class StatusResult(TypedDict):
    runs: list[TableRow]
    sweeps: list[SweepStatus]


class StatusCommand(Command[StatusResult]):
    """Show the status, progress, remaining time, error and warnings of each run and sweep.

    tavae status output=runs
    """

    name = "status"
    summary = "show the progress of runs and sweeps"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_output_argument(parser)

    def run(self, args: Namespace) -> StatusResult:
        from tavae_dist.launch.status import JobStatusResolver
        from tavae_dist.storage.run_directory import RunDirectory
        from tavae_dist.storage.sweep_directory import SweepDirectory

        output_directory = parse_output_directory(args.overrides)
        status_resolver = JobStatusResolver()
        sweeps = [
            _build_sweep_row(sweep, status_resolver)
            for sweep in SweepDirectory.list_all(output_directory)
        ]
        runs = _build_run_rows(RunDirectory.list_all(output_directory), status_resolver)
        return {"runs": runs, "sweeps": sweeps}

    def render(self, result: StatusResult) -> str:
        return _format_status(result["runs"], result["sweeps"])


class CancelResult(TypedDict):
    cancelled: list[str]  # run and sweep directories


class CancelCommand(Command[CancelResult]):
    """Cancel runs or sweeps.

    A running run saves a checkpoint first. It stays cancelled until you resume it.

    tavae cancel 3f9c 71ab
    tavae cancel --all output=runs
    """

    name = "cancel"
    summary = "cancel queued or running runs and sweeps"

    def add_arguments(self, parser: ArgumentParser) -> None:
        parser.add_argument(
            "positionals",
            nargs="*",
            metavar="RUN",
            help=f"directories or id prefixes of runs or sweeps; output=DIR sets {OUTPUT_HELP}",
        )
        parser.add_argument(
            "--all", action="store_true", help="cancel every queued or running run and sweep"
        )

    def run(self, args: Namespace) -> CancelResult:
        from tavae_dist.launch.cancel import cancel_runs
        from tavae_dist.launch.status import JobStatusResolver

        names, overrides = [], []
        for argument in args.positionals:
            if "=" in argument and not Path(argument).exists():  # a path may contain "="
                overrides.append(argument)
            else:
                names.append(argument)
        output_directory = parse_output_directory(overrides)
        if bool(names) == args.all:
            raise InputError("Pass either the runs to cancel or --all.")
        status_resolver = JobStatusResolver()
        if args.all:
            directories = _list_active_directories(output_directory, status_resolver)
        else:
            directories = [_find_run_or_sweep(name, output_directory) for name in names]
        cancelled = cancel_runs(directories, status_resolver)
        return {"cancelled": [str(directory.path) for directory in cancelled]}

    def render(self, result: CancelResult) -> str:
        lines = [f"Cancelled {path}" for path in result["cancelled"]]
        return "\n".join(lines) or "Nothing to cancel."


class DoctorCommand(Command[JsonObject]):
    """Check a SLURM cluster with a short job: storage, devices, rendezvous, locks and requeueing.

    tavae doctor cluster.partition=gpu
    tavae doctor cluster=my_site cluster.nodes=2 output=/scratch/runs
    """

    name = "doctor"
    summary = "check a SLURM cluster with a short job"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_overrides_argument(
            parser,
            "overrides of cluster, cluster.*, output, ranks or device; see cluster/slurm.yaml",
        )
        parser.add_argument(
            "--wait",
            type=parse_positive_integer,
            default=1800,
            dest="timeout_seconds",
            metavar="SECONDS",
            help="the timeout for the job, including its time in the queue (default: 1800)",
        )

    def run(self, args: Namespace) -> JsonObject:
        from tavae_dist.config.compose import pop_cluster_config
        from tavae_dist.config.schema import SlurmClusterConfig
        from tavae_dist.launch.slurm.doctor import check_site
        from tavae_dist.runner.compose import compose_run

        overrides = parse_overrides(args.overrides)
        cluster = pop_cluster_config(overrides)
        if not isinstance(cluster, SlurmClusterConfig):
            raise InputError(
                "`tavae doctor` requires a SLURM cluster, but cluster.kind is local. "
                "Set cluster=slurm."
            )
        if unknown_keys := overrides.keys() - {"output", "ranks", "device"}:
            raise InputError(
                f"Unknown setting {min(unknown_keys)}: this command accepts only cluster, "
                "cluster.*, output, ranks and device."
            )
        config = compose_run(overrides)
        return check_site(cluster, config.output, config.ranks, config.device, args.timeout_seconds)

    def render(self, result: JsonObject) -> str:
        table = format_table(result["checks"], ("check", "outcome", "detail"))
        return f"{table}\n\nLog: {result['log']}"


def _build_run_rows(
    run_directories: Sequence[RunDirectory], status_resolver: JobStatusResolver
) -> list[TableRow]:
    """Return each run's summary and status, in table order. Unreadable runs are skipped."""
    from tavae_dist.storage.run_directory import summarize_record

    rows: list[TableRow] = []
    for directory in run_directories:
        try:
            job = directory.read_job()
            summary = summarize_record(directory.read_record())
            state = status_resolver.resolve_state(directory)
        except InputError as error:
            log.warning("Skipping an unreadable run: %s", error)
            continue
        remaining_seconds = None
        if state.trained_at is not None:
            remaining_seconds = max(0, round(state.trained_at - time.time()))
        log_file = job["log"] if job else None
        if directory.log_file.exists():  # a run that shares a job has a separate log
            log_file = str(directory.log_file)
        rows.append(
            {
                **summary,
                "status": state.status,
                "step": state.step,
                "steps": state.steps,
                "error": state.error,
                "warnings": read_warnings(directory.result_file) if state.status == "done" else [],
                "seconds_left": remaining_seconds,
                "log": log_file,
                "run_dir": str(directory.path),
                "job": job["id"] if job else None,
            }
        )
    sort_columns = [column for column in RUN_COLUMNS if column != "id"]
    return sorted(rows, key=lambda row: [row[column] for column in sort_columns])


def _build_sweep_row(sweep: SweepDirectory, status_resolver: JobStatusResolver) -> SweepStatus:
    name, _, sweep_id = sweep.path.name.rpartition("-")
    state = status_resolver.resolve_state(sweep)
    job = sweep.read_job()
    return {
        "id": sweep_id,
        "name": name,
        "status": state.status,
        "trials": state.steps and f"{state.step}/{state.steps}",
        "error": state.error,
        "sweep_dir": str(sweep.path),
        "job": job["id"] if job else None,
        "log": job["log"] if job else None,
    }


def _format_status(runs: Sequence[TableRow], sweeps: Sequence[TableRow]) -> str:
    """Format the runs and their warnings, the sweeps, and each failure's error and log path."""
    sections = []
    if runs:
        notes = WarningNotes()
        run_rows = [
            {
                **run,
                "progress": run["steps"] and f"{run['step']}/{run['steps']}",
                "remaining": _format_remaining_time(run),
                "warnings": notes.add_runs({run["id"]: run["warnings"]}),
            }
            for run in runs
        ]
        sections.append(format_run_table(run_rows, ("progress", "remaining", "job", "warnings")))
        sections.append(format_warning_notes(notes))
    if sweeps:
        sweep_rows = [{**sweep, "sweep": sweep["id"]} for sweep in sweeps]
        sections.append(format_table(sweep_rows, ("sweep", "name", "status", "trials", "job")))
    for row in (*runs, *sweeps):
        if row["error"]:
            log_line = f"\nLog: {row['log']}" if row["log"] else ""
            sections.append(f"{row['id']}: {row['error']}{log_line}")
    return "\n\n".join(filter(None, sections)) or NO_RUNS_MESSAGE


def _format_remaining_time(run: TableRow) -> str | None:
    if run["status"] == "running" and run["step"] == run["steps"]:
        return "evaluating"
    return None if run["seconds_left"] is None else str(timedelta(seconds=run["seconds_left"]))


def _list_active_directories(
    output_directory: Path, status_resolver: JobStatusResolver
) -> list[RunOrSweepDirectory]:
    """Return the sweeps and runs that are queued or running, or have an active SLURM job."""
    from tavae_dist.storage.run_directory import RunDirectory
    from tavae_dist.storage.sweep_directory import SweepDirectory

    directories: list[RunOrSweepDirectory] = [
        *SweepDirectory.list_all(output_directory),
        *RunDirectory.list_all(output_directory),
    ]
    return [
        directory
        for directory in directories
        if status_resolver.find_active_job(directory)
        or status_resolver.resolve_state(directory).status in ("queued", "running")
    ]


def _find_run_or_sweep(name: str, output_directory: Path) -> RunOrSweepDirectory:
    """Return the run that matches `name`, or the matching sweep if no run matches."""
    from tavae_dist.storage.run_directory import RunDirectory
    from tavae_dist.storage.sweep_directory import SweepDirectory

    matching_sweeps = SweepDirectory.find_matches(name, output_directory)
    if matching_sweeps and not RunDirectory.find_matches(name, output_directory):
        return SweepDirectory.find(name, output_directory)
    return RunDirectory.find(name, output_directory)
