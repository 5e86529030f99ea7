"""Writing of generated files to paths that the user names, without loss of the user's data.

A regular file is replaced only if it is empty, or if tavae wrote it and nobody has edited it.
A symlink is followed. A pipe, a character device and an open file descriptor are written to.
"""

import os
import re
import stat
from collections.abc import Iterable, Mapping
from pathlib import Path

from tavae_dist.errors import InputError
from tavae_dist.files import open_atomic
from tavae_dist.report.checksum import has_checksum, has_valid_checksum
from tavae_dist.report.legacy_files import is_legacy_file

_MAX_SYMLINK_DEPTH = 40
_MAX_LISTED_FILES = 5
# The first bytes of the generated formats. A file with others is not read, because it can be huge.
_SIGNATURES = (b"\xef\xbb\xbf", b"<", b"#", b"%")
# A CSV file of `render_csv` without rows, which has no cell for a checksum.
_EMPTY_CSV = re.compile(rb"\xef\xbb\xbf[a-z,]+,protocol,warnings,checksum\r\n")


def write_files(content_by_path: Mapping[Path, bytes], force: bool) -> None:
    """Write all files, or none if `check_paths` rejects any path."""
    check_paths(content_by_path, force)
    for path, content in content_by_path.items():
        descriptor = find_file_descriptor(path)
        if descriptor is not None or _is_stream(path):
            # Opening a descriptor's path again would truncate a file that it is redirected to.
            stream = path.open("wb") if descriptor is None else os.fdopen(os.dup(descriptor), "wb")
            with stream:
                stream.write(content)
            continue
        target = Path(os.path.realpath(path))
        with open_atomic(target) as file:
            if target.exists():
                os.fchmod(file.fileno(), stat.S_IMODE(target.stat().st_mode))
            file.write(content)


def check_paths(paths: Iterable[Path], force: bool) -> None:
    """Raise `InputError` if a path cannot be written or, without `force`, has the user's data."""
    conflicts = []
    for path in paths:
        if find_file_descriptor(path) is not None or _is_stream(path):
            continue
        _check_writable(path)
        if not force and path.exists() and (conflict := _describe_conflict(path)):
            conflicts.append(conflict)
    if conflicts:
        lines = conflicts[:_MAX_LISTED_FILES]
        if omitted_count := len(conflicts) - len(lines):
            lines.append(f"{omitted_count} more files would be overwritten.")
        lines.append("Nothing was written. Choose another path, or add --force to overwrite.")
        raise InputError("\n".join(lines))


def find_file_descriptor(path: Path) -> int | None:
    """Return the open file descriptor that `path` names, as /dev/stdout and /dev/fd/3 do."""
    for _ in range(_MAX_SYMLINK_DEPTH):
        if not os.path.islink(path):  # noqa: PTH114 (`Path.is_symlink` can raise)
            break
        if os.path.realpath(path.parent) == os.path.realpath("/dev/fd"):
            return int(path.name)
        path = path.parent / path.readlink()
    return None


def _is_stream(path: Path) -> bool:
    try:
        mode = path.stat().st_mode
    except OSError:
        return False
    return stat.S_ISFIFO(mode) or stat.S_ISCHR(mode)


def _check_writable(path: Path) -> None:
    target = Path(os.path.realpath(path))
    directory = next(parent for parent in (*target.parents, target) if os.path.lexists(parent))
    if os.path.lexists(target) and not target.is_file():
        problem = "it is not a regular file"
    elif not directory.is_dir():
        problem = f"{directory} is not a directory"
    elif not os.access(directory, os.W_OK | os.X_OK):
        problem = f"the directory {directory} is read-only"
    elif target.exists() and not os.access(target, os.W_OK):
        problem = "it is read-only"
    else:
        return
    raise InputError(f"Cannot write {path}: {problem}. Choose another path with --to or --csv.")


def _describe_conflict(path: Path) -> str | None:
    """Return why the existing file `path` must not be replaced, or None if it may be."""
    with path.open("rb") as file:
        content = file.read(8)
        if content.startswith(_SIGNATURES):
            content += file.read()
    if not content or has_valid_checksum(content) or _EMPTY_CSV.fullmatch(content):
        return None
    if has_checksum(content):
        return f"{path} was edited after tavae wrote it."
    if is_legacy_file(path, content):
        return None
    return f"{path} exists, and is not an unedited file that tavae wrote."
