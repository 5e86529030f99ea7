"""Decoding of text files, with encoding detection and gzip support."""

import gzip
import io
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import islice
from pathlib import Path
from typing import IO, Any

from tavae_dist.errors import InputError

MAX_LINE_LENGTH = 10_000_000  # characters
_DETECTION_BLOCK_BYTES = 2**22
_CHARACTERS_PER_READ = 2**16
_UTF8 = "utf-8"
_CANDIDATE_ENCODINGS = (
    *("utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"),
    *("cp1252", "cp1250", "cp1254", "mac-roman", "cp1251", "koi8-r", "cp1253", "cp1255", "cp1256"),
    *("cp874", "cp932", "euc_jis_2004", "cp949", "gb18030", "big5hkscs"),
)
_INVALID_BYTE = re.compile("[\udc80-\udcff]")  # as the error handler "surrogateescape" returns it
# More invalid lines than both limits indicate a second encoding rather than a few pasted lines.
_MAX_REPAIRED_LINE_COUNT = 10
_MAX_REPAIRED_LINE_FRACTION = 0.02


class TextFile:
    """A text file that can be read repeatedly. It is decompressed if its suffix is .gz."""

    def __init__(self, path: Path, encoding: str | None = None) -> None:
        """If `encoding` is None, it is detected."""
        self.path = path
        self.encoding = encoding or self._detect_encoding()
        self._repairs_invalid_bytes = encoding is None and self.encoding == _UTF8
        # The lines of a UTF-8 file whose invalid bytes were decoded as Windows-1252.
        self.repaired_line_numbers: list[int] = []

    def read_lines(self, max_length: int = MAX_LINE_LENGTH) -> Iterator[str]:
        """Yield the lines, with each line ending converted to a newline."""
        encoding = "utf-8-sig" if self.encoding == _UTF8 else self.encoding
        with self._open("rt", encoding=encoding, errors="surrogateescape") as file:
            line_count = 0
            # `readline` completes the last line of a block, so only that line can be too long.
            while block := file.read(_CHARACTERS_PER_READ) + file.readline(max_length + 1):
                lines = io.StringIO(block).readlines()
                if _has_invalid_bytes(block):
                    lines = list(map(self._repair_line, lines, range(line_count + 1, 2**63)))
                line_count += len(lines)
                if len(lines[-1]) > max_length:
                    raise InputError(
                        f"{self.path}, line {line_count}: over {max_length:,} characters, which "
                        "is the limit. Put each text on its own line."
                    )
                yield from lines

    def read_first_lines(self, count: int, max_length: int = MAX_LINE_LENGTH) -> list[str]:
        return list(islice(self.read_lines(max_length), count))

    def _repair_line(self, line: str, line_number: int) -> str:
        if not _has_invalid_bytes(line):
            return line
        numbers = self.repaired_line_numbers
        if not numbers or line_number > numbers[-1]:  # the file is read more than once
            numbers.append(line_number)
        limit = max(_MAX_REPAIRED_LINE_COUNT, _MAX_REPAIRED_LINE_FRACTION * numbers[-1])
        if not self._repairs_invalid_bytes or len(numbers) > limit:
            raise InputError(
                f"{self.path}, line {numbers[0]}: not valid {self.encoding}. "
                "Set data.encoding, or save the whole file as UTF-8."
            )
        return _INVALID_BYTE.sub(
            lambda match: bytes([ord(match[0]) & 0xFF]).decode("cp1252", "replace"), line
        )

    @contextmanager
    def _open(self, mode: str, **options: str) -> Iterator[IO[Any]]:
        open_function: Any = gzip.open if self.path.suffix.lower() == ".gz" else open
        try:
            with open_function(self.path, mode, **options) as file:
                yield file
        except (UnicodeError, LookupError) as error:
            raise InputError(
                f"Cannot read {self.path} as {self.encoding} ({error}). Set data.encoding."
            ) from None
        except (gzip.BadGzipFile, EOFError, zlib.error) as error:
            raise InputError(f"{self.path} is not a valid gzip file ({error}).") from None

    def _detect_encoding(self) -> str:
        """Detect the encoding from the first block that has a non-ASCII or a null byte."""
        with self._open("rb") as file:
            blocks = iter(lambda: file.read(_DETECTION_BLOCK_BYTES), b"")
            sample = next((block for block in blocks if not block.isascii() or 0 in block), None)
        if sample is None or _is_mostly_utf8(sample):
            return _UTF8
        import chardet  # slow to import, and a UTF-8 file does not need it

        result = chardet.detect(
            sample, max_bytes=_DETECTION_BLOCK_BYTES, include_encodings=_CANDIDATE_ENCODINGS
        )
        if not (encoding := result["encoding"]):
            raise InputError(
                f"{self.path} is not a text file. If it is an archive, extract it. Otherwise "
                "convert it to plain text, CSV, JSON, .xlsx or Parquet."
            )
        return encoding.lower()


def read_lines(path: Path) -> Iterator[str]:
    return TextFile(path).read_lines()


def _has_invalid_bytes(text: str) -> bool:
    try:
        return not (text.isascii() or text.encode())  # much faster than a search for _INVALID_BYTE
    except UnicodeEncodeError:
        return True


def _is_mostly_utf8(sample: bytes) -> bool:
    """Return whether valid multi-byte characters far outnumber the invalid bytes.

    chardet rules out UTF-8 for the whole file at the first invalid byte.
    """
    text = sample.decode(errors="ignore")
    invalid_count = len(sample) - len(text.encode())
    valid_count = len(text) - len(text.encode("ascii", "ignore"))
    return 0 not in sample and valid_count > 2 * invalid_count
