"""Generated labeled examples, and their CSV and JSON Lines files."""

import csv
import io
import json
import os
import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from typing import NamedTuple, Self

from tavae_dist.errors import InputError
from tavae_dist.files import make_absolute
from tavae_dist.report.destination import check_paths, write_files

_NUMBER = re.compile(r"[+-]?[0-9]+(?:\.[0-9]+)?")


class Example(NamedTuple):
    text: str
    label: str


class Examples(list[Example]):
    """A list of examples, grouped by label. `seed` reproduces it.

    `missing_counts` has the number of examples that a label lacks, for each label that lacks any.
    """

    def __init__(
        self, examples: Iterable[Example], seed: int, missing_counts: Mapping[str, int]
    ) -> None:
        super().__init__(examples)
        self.seed = seed
        self.missing_counts = dict(missing_counts)

    @classmethod
    def from_texts(
        cls, texts_by_label: Mapping[str, list[str]], requested_count: int, seed: int
    ) -> Self:
        items = texts_by_label.items()
        missing_counts = {
            label: requested_count - len(texts)
            for label, texts in items
            if len(texts) < requested_count
        }
        examples = (Example(text, label) for label, texts in items for text in texts)
        return cls(examples, seed, missing_counts)

    def save(self, path: str | os.PathLike[str], force: bool = False) -> None:
        """Write a .csv or .jsonl file atomically. Only `force` replaces a non-empty file."""
        path = make_absolute(os.fspath(path))
        check_examples_path(path, force)
        if not self:
            raise InputError(f"There are no examples, so {path} was not written.")
        write_files({path: _RENDERERS[path.suffix.lower()](self)}, force)


def check_examples_path(path: Path, force: bool) -> None:
    """Raise `InputError` unless `Examples.save` may write `path`."""
    if path.suffix.lower() not in _RENDERERS:
        raise InputError(f"{path} must end with {' or '.join(_RENDERERS)}, which sets its format.")
    # The formats have no field for a checksum, so an existing file may always be the user's.
    check_paths([path], force=True)
    if not force and path.is_file() and path.stat().st_size:
        raise InputError(
            f"{path} exists. Nothing was written. Choose another path, or add --force "
            "(force=True in Python) to overwrite it."
        )


def _render_csv(examples: Iterable[Example]) -> bytes:
    from tavae_dist.report.formats import escape_csv  # it imports jinja2

    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow(Example._fields)
    for example in examples:  # a label such as -1 is not a formula
        writer.writerow(cell if _NUMBER.fullmatch(cell) else escape_csv(cell) for cell in example)
    text = buffer.getvalue()
    return text.encode("utf-8" if text.isascii() else "utf-8-sig")  # Excel then needs the BOM


def _render_json_lines(examples: Iterable[Example]) -> bytes:
    lines = (json.dumps(example._asdict(), ensure_ascii=False) + "\n" for example in examples)
    return "".join(lines).encode()


_RENDERERS = {".csv": _render_csv, ".jsonl": _render_json_lines}
