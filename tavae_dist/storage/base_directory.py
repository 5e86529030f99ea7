"""The files that run and sweep directories have in common: record, result, state, job and lock."""

import errno
import fcntl
import os
import signal
import tempfile
import time
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Self, Unpack

from filelock import FileLock, Timeout

from tavae_dist.errors import (
    InputError,
    RunLockedError,
    add_corruption_advice,
    check_format_version,
)
from tavae_dist.files import PARTIAL_FILE_PATTERN, read_json, read_json_object, write_json
from tavae_dist.storage.records import JobRecord, StateDetails, StateRecord

KILLED_MESSAGE = "The process was killed."

_LOCK_TIMEOUT_SECONDS = 2  # not 0, because `is_locked` in another process holds the lock briefly
_STALE_PARTIAL_FILE_SECONDS = 60  # a newer partial file may belong to a submission in progress
_RESERVED_BYTE_COUNT = 2**14  # enough for state.json and cause.txt


@dataclass(frozen=True)
class RunState:
    """The status and progress of a run or sweep. The field names are the keys of state.json."""

    # "queued", "running", "stopped" (by a signal), "paused" (at a sweep's rung), "cancelled",
    # "failed" or "done".
    status: str
    step: int = 0  # the number of completed training steps; for a sweep, of started trials
    steps: int | None = None  # the planned total of `step`, if it is known
    error: str | None = None  # the error message, if the status is "failed"
    trained_at: float | None = None  # while running: the estimated Unix time of the last step


class BaseDirectory[Record: Mapping[str, object], Result]:
    """The directory of a run or sweep. `Record` is its definition and `Result` its result.json."""

    KIND: ClassVar[str]  # "run" or "sweep"; the record file is <KIND>.json
    FORMAT_VERSION: ClassVar[int]
    PARENT_NAME: ClassVar[str] = ""  # the parent directory, relative to the output directory

    def __init__(self, path: Path) -> None:
        self.path = path
        self.record_file = path / f"{self.KIND}.json"
        self.result_file = path / "result.json"
        self.log_file = path / "output.log"  # used when several runs share a job or a terminal
        self.cancellation_file = path / "cancelled"  # created by `tavae cancel`
        self._failure_file = path / "cause.txt"
        self._lock_file = path / ".lock"

    @classmethod
    def exists_at(cls, path: Path) -> bool:
        return (path / f"{cls.KIND}.json").is_file()

    @classmethod
    def list_all(cls, output_directory: Path) -> list[Self]:
        parent = output_directory / cls.PARENT_NAME
        # Strings are filtered and sorted several times faster than `Path`s.
        names = sorted(entry.name for entry in os.scandir(parent)) if parent.is_dir() else []
        return [
            cls(parent / name)
            for name in names
            if os.path.lexists(f"{parent}/{name}/{cls.KIND}.json")
        ]

    @classmethod
    def find_matches(cls, name: str, output_directory: Path) -> list[Self]:
        """Return the directories that `name` matches.

        `name` is a path, or the name or id prefix of a directory in `output_directory`.
        """
        if cls.exists_at(Path(name)):
            return [cls(Path(name).absolute())]
        matches = []
        for directory in cls.list_all(output_directory):
            directory_id = directory.path.name.rpartition("-")[2]
            if name == directory.path.name or directory_id.startswith(name):
                matches.append(directory)
        return matches

    @classmethod
    def find(cls, name: str, output_directory: Path) -> Self:
        """Return the one directory that `name` matches. Raise `InputError` for none or several."""
        matches = cls.find_matches(name, output_directory)
        if len(matches) == 1:
            return matches[0]
        if matches:
            problem = f"{len(matches)} {cls.KIND}s in {output_directory} match {name!r}."
        else:
            problem = f"No {cls.KIND} in {output_directory} matches {name!r}."
        raise InputError(f"{problem} Pass a {cls.KIND} directory, or an id from `tavae status`.")

    def read_record(self) -> Record:
        with add_corruption_advice(f"Repeat the command that started the {self.KIND}."):
            record = read_json_object(self.record_file, "format")
        check_format_version(record["format"], self.FORMAT_VERSION, self.path)
        return record

    def write_record(self, record: Record) -> None:
        write_json(self.record_file, {"format": self.FORMAT_VERSION, **record})

    def read_result(self) -> Result | None:
        return self._read_optional_json(self.result_file.name)

    def read_job(self) -> JobRecord | None:
        """Return the SLURM job that was last submitted for this directory, if any."""
        with add_corruption_advice("Delete it, after checking that the job has ended."):
            return self._read_optional_json("job.json")

    def write_job(self, job_id: str, log_file: Path) -> None:
        write_json(self.path / "job.json", {"id": job_id, "log": str(log_file)})

    def clear_job(self) -> None:
        (self.path / "job.json").unlink(missing_ok=True)

    def write_state(self, status: str, **details: Unpack[StateDetails]) -> None:
        """Update state.json.

        Unless `details` sets them, `step` and `steps` keep their stored values, and `error` and
        `trained_at` are reset to None.
        """
        if status in ("queued", "stopped", "paused", "done"):
            self.clear_failure()
        state = {**self._read_state_record(), "status": status, "error": None, "trained_at": None}
        write_json(self.path / "state.json", {**state, **details})

    def read_state(self) -> RunState:
        """Return the state from state.json, corrected by the lock and the other files.

        A killed process cannot update state.json, so "running" without the lock means "failed".
        """
        stored = self._read_state_record()
        if stored["status"] == "running":
            if self.is_locked():
                return RunState(**stored)
            # The process may have exited normally between the first read and the lock check.
            stored = self._read_state_record()
        status, error = stored["status"], stored.get("error")
        if self.result_file.exists():
            status, error = "done", None
        elif self.cancellation_file.exists():
            status, error = "cancelled", None
        elif failure_message := self.read_failure():
            status, error = "failed", failure_message
        elif status == "running":
            status, error = "failed", KILLED_MESSAGE
        return RunState(status, stored.get("step", 0), stored.get("steps"), error)

    def record_failure(self, message: str) -> None:
        """Write `message` to cause.txt, unless that file exists. Any rank may call this.

        The first rank to fail has the root cause. The others only lose their connection to it.
        """
        with suppress(OSError), self._failure_file.open("x", encoding="utf-8") as file:
            file.write(message)

    @contextmanager
    def reserve_disk_space(self) -> Iterator[None]:
        """Occupy some space until the block exits, so that a full disk can then be recorded."""
        with ExitStack() as stack:
            with suppress(OSError):
                file = stack.enter_context(tempfile.TemporaryFile(dir=self.path, buffering=0))
                file.write(bytes(_RESERVED_BYTE_COUNT))
            yield

    def record_killed_rank(self, rank: int, signal_number: int) -> None:
        message = f"Rank {rank} was killed by {signal.Signals(signal_number).name}."
        if signal_number == signal.SIGKILL:
            message += " It may have run out of memory."
        self.record_failure(message)

    def read_failure(self) -> str | None:
        with suppress(FileNotFoundError):
            return self._failure_file.read_text(encoding="utf-8", errors="replace")
        return None

    def clear_failure(self) -> None:
        self._failure_file.unlink(missing_ok=True)

    def is_locked(self) -> bool:
        if not self.path.exists():
            return False
        try:
            with FileLock(self._lock_file, timeout=0):
                return False
        except Timeout:
            return True
        except OSError as error:
            if error.errno not in (errno.EACCES, errno.EPERM, errno.EROFS):
                raise
        try:  # FileLock needs write access, but a shared `flock` does not
            with self._lock_file.open("rb") as file:
                fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except OSError as error:  # the lock is held, or cannot be tested: trust state.json
            return not isinstance(error, FileNotFoundError)
        return False

    @contextmanager
    def acquire_lock(self) -> Iterator[None]:
        """Hold the directory's exclusive write lock, and delete stale partial files.

        The operating system releases the lock if the process dies.
        """
        try:
            lock = FileLock(self._lock_file).acquire(timeout=_LOCK_TIMEOUT_SECONDS)
        except Timeout:
            raise RunLockedError(f"Another process is training {self.path}.") from None
        with lock:
            for partial_file in self.path.rglob(PARTIAL_FILE_PATTERN):
                if time.time() - partial_file.stat().st_mtime > _STALE_PARTIAL_FILE_SECONDS:
                    partial_file.unlink()
            yield

    def _read_state_record(self) -> StateRecord:
        try:
            return self._read_optional_json("state.json") or StateRecord(status="queued")
        except InputError as error:  # a corrupt state.json must not prevent resuming
            return {"status": "failed", "error": str(error)}

    def _read_optional_json(self, file_name: str) -> Any:
        try:
            return read_json(self.path / file_name)
        except FileNotFoundError:
            return None


RunOrSweepDirectory = BaseDirectory[Any, Any]
