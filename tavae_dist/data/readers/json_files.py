"""Parsing of JSON Lines files and JSON documents into rows."""

import json
from collections.abc import Callable, Iterator
from functools import partial
from itertools import chain, islice
from typing import Any

from tavae_dist.config.schema import ReaderConfig
from tavae_dist.data.readers.cells import AUTO, SAMPLE_ROW_COUNT
from tavae_dist.data.readers.names import normalize_name, search_split_name
from tavae_dist.data.readers.table import NumberedRow, Table
from tavae_dist.data.readers.text import TextFile
from tavae_dist.errors import InputError

MAX_DOCUMENT_LENGTH = 500_000_000  # characters; a JSON document is parsed in memory
_MAX_KEY_COUNT = 1000
_SPLIT_KEY = "split"
_DECODER = json.JSONDecoder(strict=False)  # allows a literal tab in a string

NumberedValues = Iterator[tuple[int, Any]]


def open_json_table(file: TextFile, config: ReaderConfig) -> Table:
    """Return the table of a JSON Lines file, a JSON array, or an object of arrays by split."""
    first_lines = list(islice(filter(str.strip, file.read_lines(MAX_DOCUMENT_LENGTH)), 2))
    is_json_lines = not first_lines or (len(first_lines) == 2 and _is_json(first_lines[0]))
    del first_lines
    read_values: Callable[[], NumberedValues] = partial(_parse_lines, file)
    if not is_json_lines:
        read_values = partial(enumerate, _list_items(_parse_document(file), file), 1)
    row_name = "line" if is_json_lines else "item"

    sample = [value for _, value in islice(read_values(), SAMPLE_ROW_COUNT)]
    item_type = type(sample[0]) if sample else dict
    names = ["text"] if item_type is str else None
    if item_type is dict:
        names = _collect_keys(iter(sample), file)
        label_name = normalize_name("label" if config.label == AUTO else config.label or "")
        lacks_label = label_name and label_name not in map(normalize_name, names)
        lines = file.read_lines(MAX_DOCUMENT_LENGTH)
        if lacks_label and any(f'"{label_name}"' in line.lower() for line in lines):  # a later key
            names = _collect_keys((value for _, value in read_values()), file)

    def read_rows() -> Iterator[NumberedRow]:
        for number, value in read_values():
            if type(value) is not item_type or item_type not in (dict, list, str):
                raise InputError(
                    f'{file.path}, {row_name} {number}: expected an object such as {{"text": '
                    f'"..."}}, an array or a string, like the other {row_name}s.'
                )
            if isinstance(value, dict):
                yield number, list(map(value.get, names or ()))
            else:
                yield number, value if isinstance(value, list) else [value]

    description = "JSON Lines" if is_json_lines else "JSON"
    summary: Any = {"format": description, "encoding": file.encoding}
    return Table(file.path, summary, read_rows, names, row_name=row_name)


def _is_json(text: str) -> bool:
    try:
        _DECODER.decode(text)
    except (ValueError, RecursionError):
        return False
    return True


def _parse_lines(file: TextFile) -> NumberedValues:
    for line_number, line in enumerate(file.read_lines(), 1):
        if not line.isspace():
            yield line_number, _parse_json(line, file, line_number)


def _parse_document(file: TextFile) -> Any:
    lines = []
    length = 0
    for line in file.read_lines(MAX_DOCUMENT_LENGTH):
        lines.append(line)
        if (length := length + len(line)) > MAX_DOCUMENT_LENGTH:
            raise InputError(
                f"{file.path} has over {MAX_DOCUMENT_LENGTH:,} characters, which is the limit for "
                "a JSON document. Convert it to JSON Lines, with one object on each line."
            )
    return _parse_json("".join(lines), file, 1)


def _parse_json(text: str, file: TextFile, first_line_number: int) -> Any:
    try:
        return _DECODER.decode(text)
    except (ValueError, RecursionError) as error:
        position = getattr(error, "pos", 0)
        line_number = first_line_number + text.rstrip().count("\n", 0, position)
        raise InputError(
            f"{file.path}, line {line_number}: invalid JSON ({getattr(error, 'msg', error)}). "
            "Write one object on each line, or one array of objects."
        ) from None


def _list_items(document: Any, file: TextFile) -> list[Any]:
    """Return the rows of a JSON document. Rows that are listed by split get a split cell."""
    if isinstance(document, list):
        return document
    members = document if isinstance(document, dict) else {}
    arrays = {key: value for key, value in members.items() if isinstance(value, list) and value}
    if arrays and all(map(search_split_name, arrays)):
        return [_add_split(item, search_split_name(key)) for key in arrays for item in arrays[key]]
    if "text" in members:
        return [document]  # a JSON Lines file with one line
    if len(arrays) == 1:
        return next(iter(arrays.values()))
    raise InputError(
        f"{file.path}: expected an array of rows, or an object with an array for each split, but "
        f"the keys are {list(members)[:8]}. Convert it to one object for each text, such as "
        '{"text": "...", "label": "..."}.'
    )


def _add_split(item: Any, split: str | None) -> Any:
    if isinstance(item, list):
        return [*item, split]
    return {**(item if isinstance(item, dict) else {"text": item}), _SPLIT_KEY: split}


def _collect_keys(values: Iterator[Any], file: TextFile) -> list[str]:
    keys = dict.fromkeys(chain.from_iterable(value for value in values if isinstance(value, dict)))
    if len(keys) > _MAX_KEY_COUNT:
        raise InputError(
            f"{file.path}: the objects have over {_MAX_KEY_COUNT:,} distinct keys. Convert it to "
            'one object for each text, such as {"text": "...", "label": "..."}.'
        )
    return list(keys)
