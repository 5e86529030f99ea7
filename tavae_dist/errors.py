"""Exceptions that the CLI reports as a message, without a traceback."""

import errno
import re
from collections.abc import Iterator
from contextlib import contextmanager

# torch reports a failed allocation as a RuntimeError, and NumPy an impossible one as a ValueError.
_ALLOCATION_FAILURE_PATTERN = re.compile(
    r"you tried to allocate \d+ bytes"  # torch's CPU allocator
    r"|(CUDA )?out of memory(\. Tried to allocate [\d.]+ \w+)?"
    r"|CU\w+_STATUS_\w*ALLOC\w*_FAILED"  # cuBLAS, cuDNN and cuSOLVER
    r"|std::bad_alloc"
    r"|could not create a primitive$"  # oneDNN
    r"|Storage size calculation overflowed|Overflow when unpacking long"
    r"|array is too big|Maximum allowed (dimension|size) exceeded"
)


class TavaeError(Exception):
    exit_code = 1


class InputError(TavaeError):
    """A setting, an input file or a command-line argument is invalid."""

    exit_code = 2


class CorruptFileError(InputError):
    """A stored file is missing or corrupt. `problem` names it, and `advice` says what to do."""

    def __init__(self, problem: str, advice: str = "") -> None:
        super().__init__(problem, advice)
        self.problem = problem

    def __str__(self) -> str:
        return " ".join(filter(None, self.args))


class AllocationError(TavaeError):
    """The host or the GPU has too little memory."""


class RunLockedError(InputError):
    """Another process holds the lock of the run or sweep directory."""


class DivergedError(TavaeError):
    """Training or evaluation produced a NaN or an infinite value."""


class RankLostError(TavaeError):
    """Another rank exited unexpectedly. That rank reports the root cause."""


class PausedError(TavaeError):
    """A run of a sweep reached its target rung and stopped training."""


class StoppedError(TavaeError):
    """A signal interrupted the command, which can be resumed."""

    def __init__(self, message: str, signal_number: int) -> None:
        # Unpickling calls the constructor with `args`, and ranks exchange pickled exceptions.
        super().__init__(message, signal_number)
        self.signal_number = signal_number
        self.exit_code = 128 + signal_number

    def __str__(self) -> str:
        return str(self.args[0])


# Errors caused by the input or the environment. Any other exception indicates a bug.
EXPECTED_ERRORS = (TavaeError, OSError)


def describe_error(error: BaseException) -> str:
    if isinstance(error, OSError) and error.errno in (errno.ENOSPC, errno.EDQUOT):
        return (
            f"Cannot write {error.filename or 'the output'}: {error.strerror}. "
            "Free some space, and repeat the command."
        )
    return str(error) if isinstance(error, EXPECTED_ERRORS) else repr(error)


@contextmanager
def add_corruption_advice(advice: str) -> Iterator[None]:
    """Set the advice of a `CorruptFileError` that the block raises."""
    try:
        yield
    except CorruptFileError as error:
        raise CorruptFileError(error.problem, advice) from None


@contextmanager
def translate_allocation_failures(advice: str) -> Iterator[None]:
    """Raise `AllocationError` if an allocation fails. `advice` names the settings to lower."""
    try:
        yield
    except MemoryError as error:
        detail = f" ({error})" if str(error) else ""
        raise AllocationError(f"Out of memory{detail}. {advice}") from None
    except (RuntimeError, TypeError, ValueError) as error:
        if not (match := _ALLOCATION_FAILURE_PATTERN.search(str(error))):
            raise
        raise AllocationError(f"Out of memory ({match[0]}). {advice}") from None


def check_format_version(actual_version: object, supported_version: int, source: object) -> None:
    """Raise InputError if the versions differ. `source` identifies the file in the message."""
    if actual_version != supported_version:
        raise InputError(
            f"{source} has format version {actual_version}, but this release of tavae-dist reads "
            f"version {supported_version}. Upgrade tavae-dist."
        )
