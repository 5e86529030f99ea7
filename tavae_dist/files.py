"""Atomic file writes, JSON and YAML reading, and content hashes."""

import hashlib
import io
import json
import os
import shutil
import uuid
from collections.abc import Buffer, Iterator
from contextlib import contextmanager, suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, BinaryIO

import orjson

from tavae_dist.errors import CorruptFileError, InputError

PARTIAL_FILE_PATTERN = ".*.partial"  # the glob pattern of the temporary files of `open_atomic`


def make_absolute(path: Path | str) -> Path:
    """Return an absolute path with `~` expanded. As in a shell, an unknown `~user` is kept."""
    return Path(os.path.expanduser(path)).absolute()  # noqa: PTH111


@contextmanager
def name_path_in_errors(path: Path | str) -> Iterator[None]:
    """Name `path` in an `OSError` that names a temporary file or, after a write, no file."""
    try:
        yield
    except OSError as error:
        if error.errno and (
            error.filename is None or Path(str(error.filename)).match(PARTIAL_FILE_PATTERN)
        ):
            raise OSError(error.errno, error.strerror, str(path)) from None
        raise


@contextmanager
def create_temporary_path(path: Path) -> Iterator[Path]:
    """Yield an unused path beside `path`. A file that remains there is deleted on exit."""
    path.parent.mkdir(parents=True, exist_ok=True)
    temporary_path = path.with_name(PARTIAL_FILE_PATTERN.replace("*", uuid.uuid4().hex))
    with name_path_in_errors(path):
        try:
            yield temporary_path
        finally:
            temporary_path.unlink(missing_ok=True)


@contextmanager
def open_atomic(path: Path) -> Iterator[BinaryIO]:
    """Yield a temporary file that replaces `path` after it is completely written and synced."""
    with create_temporary_path(path) as temporary_path:
        with temporary_path.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        temporary_path.replace(path)


class _NamedFileIO(io.FileIO):
    def write(self, content: Buffer, /) -> int:
        with name_path_in_errors(str(self.name)):
            return super().write(content)


def open_binary_log(path: Path) -> io.BufferedWriter:
    """Open `path` for appending. The error of a failed write names it."""
    return io.BufferedWriter(_NamedFileIO(path, "a"))


def open_text_log(path: Path) -> io.TextIOWrapper:
    """Open `path` for appending lines. The error of a failed write names it."""
    return io.TextIOWrapper(open_binary_log(path), encoding="utf-8", line_buffering=True)


def quarantine_file(path: Path) -> None:
    """Rename a corrupt file to `*.damaged`, if it exists."""
    with suppress(FileNotFoundError):
        path.replace(path.with_suffix(".damaged"))


def write_bytes(path: Path, content: bytes) -> None:
    with open_atomic(path) as file:
        file.write(content)


def copy_file(source: Path, target: Path) -> None:
    with source.open("rb") as source_file, open_atomic(target) as target_file:
        shutil.copyfileobj(source_file, target_file)


def write_json(path: Path, document: Any) -> None:
    write_bytes(path, json.dumps(document, indent=1, allow_nan=False).encode() + b"\n")


def read_json(path: Path) -> Any:
    try:
        return json.loads(path.read_bytes())
    except ValueError as error:
        raise CorruptFileError(f"{path} is corrupt: it is not valid JSON ({error}).") from None


def read_json_object(path: Path, *required_keys: str) -> Any:
    """Return the JSON object in a file that must exist, or raise `CorruptFileError`."""
    try:
        document = read_json(path)
    except FileNotFoundError:
        raise CorruptFileError(f"{path} is missing.") from None
    for key in required_keys:
        if not isinstance(document, dict) or key not in document:
            raise CorruptFileError(f"{path} is corrupt: it has no {key!r} key.")
    return document


def read_json_lines(path: Path) -> Iterator[Any]:
    """Yield the JSON value on each valid line of `path`, or nothing if it does not exist."""
    if not path.exists():
        return
    for line in path.read_bytes().splitlines():
        with suppress(ValueError):  # a crash can leave a partially written line
            yield orjson.loads(line)


def read_yaml(path: Path) -> dict[str, Any]:
    import yaml  # imported here to shorten the startup of `tavae status`, which reads no YAML

    try:
        tree = yaml.load(path.read_bytes(), yaml.CSafeLoader)
    except yaml.YAMLError as error:
        raise InputError(f"{path} is not valid YAML: {error}") from None
    if not isinstance(tree, dict):
        raise InputError(f"{path} must contain a YAML mapping (`key: value` lines).")
    return tree


def hash_file(path: Path, offset: int = 0) -> str:
    """Return the SHA-256 of the bytes of `path` from `offset` on."""
    with path.open("rb") as file:
        file.seek(offset)
        return hashlib.file_digest(file, "sha256").hexdigest()


def hash_large_file(path: Path, offset: int = 0) -> str:
    """Return `hash_file(path, offset)`. A process reads an unchanged file only once."""
    status = path.stat()
    return _hash_file_version(path, offset, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=1024)
def _hash_file_version(path: Path, offset: int, file_version: tuple[int, ...]) -> str:
    """`file_version` is only part of the cache key."""
    return hash_file(path, offset)


def hash_json(document: Any) -> str:
    return hashlib.sha256(json.dumps(document, sort_keys=True).encode()).hexdigest()


def compute_source_hash() -> str:
    """Hash the contents of all Python files of this package."""
    source_paths = sorted(Path(__file__).parent.rglob("*.py"))
    return hash_json([hash_file(path) for path in source_paths])[:16]
