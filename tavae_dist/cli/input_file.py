"""Reading of the `--file` of an inference command, with the readers of `tavae prepare`."""

import logging
import re
from pathlib import Path

from tavae_dist.cli.corpus_summary import format_files
from tavae_dist.config.overrides import parse_overrides
from tavae_dist.config.schema import ReaderConfig
from tavae_dist.config.validation import validate_section
from tavae_dist.data.readers.documents import read_documents
from tavae_dist.data.readers.summary import create_summary

log = logging.getLogger(__name__)


def is_reader_setting(argument: str) -> bool:
    return bool(re.match(r"data\.\w+=", argument))


def read_input_file(path: Path, settings: list[str]) -> list[str]:
    """Return one text for each document at `path`. `settings` are `data.KEY=VALUE` arguments."""
    defaults = ReaderConfig(label=None, split=None).model_dump()
    config = validate_section(ReaderConfig, defaults, parse_overrides(settings), prefix="data.")
    return [text for text, _ in _read_rows(path, config)]


def read_labeled_file(path: Path) -> list[tuple[str, str | None]]:
    """Return the text and label of each training document at `path`."""
    return _read_rows(path, ReaderConfig())


def _read_rows(path: Path, config: ReaderConfig) -> list[tuple[str, str | None]]:
    summary = create_summary()
    documents = [
        (" ".join(texts).strip(), label)
        for texts, label, split_name in read_documents(path, config, summary)
        if split_name == "train" or config.split is None
    ]
    log.info("%s", format_files(summary))
    for warning in summary["warnings"]:
        log.warning("%s", warning)
    return documents
