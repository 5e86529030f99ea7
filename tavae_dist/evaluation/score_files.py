"""Metrics for text files of generated sentences from any program: `tavae score`."""

import itertools
import logging
from collections import defaultdict
from pathlib import Path

import numpy as np

from tavae_dist.data.corpus import NO_LABEL, Split
from tavae_dist.data.readers.formats import get_format
from tavae_dist.data.readers.text import read_lines
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.errors import InputError
from tavae_dist.metrics.bleu import BLEU_PROTOCOL, compute_bleu_scores
from tavae_dist.metrics.overlap import compute_overlap

log = logging.getLogger(__name__)

Lines = list[list[str]]  # the tokens of each line
Scores = dict[str, tuple[float, str]]  # the value and the protocol, by metric name


class IncrementalVocabulary:
    """An encoder of tokenized lines that assigns the next unused id to each new token."""

    def __init__(self) -> None:
        self._token_ids: defaultdict[str, int] = defaultdict(itertools.count().__next__)

    def __call__(self, lines: Lines) -> Split:
        tokens = itertools.chain.from_iterable(lines)
        token_ids = np.fromiter(map(self._token_ids.__getitem__, tokens), np.int64)
        offsets = np.cumsum([0, *map(len, lines)])
        return Split(token_ids, offsets, np.full(len(lines), NO_LABEL))


def score_files(
    samples_path: Path,
    references_path: Path,
    train_path: Path | None,
    sources_path: Path | None,
    pretokenized: bool,
) -> dict[str, float | dict[str, str]]:
    """Return the metrics by name, the counts "samples" and "references", and "protocols".

    `train_path` adds novelty and the copied fraction. `sources_path` adds the overlap of each
    sample with the source on the same line.
    """
    tokenizer = Tokenizer(lowercase=not pretokenized, pretokenized=pretokenized)
    source_lines = _read_tokenized_lines(sources_path, tokenizer) if sources_path else []
    sample_lines = _read_tokenized_lines(samples_path, tokenizer, len(source_lines))
    reference_lines = [line for line in _read_tokenized_lines(references_path, tokenizer) if line]
    if len(sample_lines) < 2:
        raise InputError(f"{samples_path} has one sentence, and self-BLEU needs two or more.")
    if blank_count := sum(not line for line in sample_lines):
        log.warning(
            "%d blank lines of %s count as empty samples, which score 0.", blank_count, samples_path
        )

    encode = IncrementalVocabulary()
    samples = encode(sample_lines)
    tokenization = (
        "split on spaces" if pretokenized else "lower-cased and split by tavae's tokeniser"
    )
    sample_description = f"{len(sample_lines)} samples, {tokenization}"
    bleu_protocol = f"{BLEU_PROTOCOL}; {len(reference_lines)} references; {sample_description}"
    bleu_scores = compute_bleu_scores(samples, encode(reference_lines))
    scores: Scores = {name: (value, bleu_protocol) for name, value in bleu_scores.items()}
    if train_path:
        train_split = encode(
            [line for line in _read_tokenized_lines(train_path, tokenizer) if line]
        )
        scores |= _compute_novelty_scores(samples, train_split, sample_description)
    distinct_fraction = len({tuple(line) for line in sample_lines}) / len(sample_lines)
    scores["distinct"] = distinct_fraction, f"the share among all {sample_description}"
    if sources_path:
        scores |= _compute_source_overlap(sample_lines, source_lines, sources_path)
    return {
        **{name: value for name, (value, _) in scores.items()},
        "samples": len(sample_lines),
        "references": len(reference_lines),
        "protocols": {name: protocol for name, (_, protocol) in scores.items()},
    }


def _read_tokenized_lines(path: Path, tokenizer: Tokenizer, min_line_count: int = 0) -> Lines:
    """Read `path`, and drop trailing blank lines after the first `min_line_count` lines."""
    if not path.is_file():
        raise InputError(f"{path} is not a file.")
    if get_format(path) != "text":
        raise InputError(
            f"{path} has the extension of a table format. "
            "Pass a plain text file with one sentence per line."
        )
    lines = [tokenizer(line) for line in read_lines(path)]
    while len(lines) > min_line_count and not lines[-1]:
        lines.pop()
    if not any(lines):
        raise InputError(f"{path} has no text.")
    return lines


def _compute_novelty_scores(samples: Split, train_split: Split, sample_description: str) -> Scores:
    # This module imports scipy.sparse, which is slow to import and not needed for BLEU.
    from tavae_dist.metrics.diversity import (
        NOVELTY_PROTOCOL,
        build_sentence_keys,
        compute_copied_fraction,
        compute_jaccard_distance,
    )

    novelty = compute_jaccard_distance(samples, train_split)
    copied = compute_copied_fraction(
        build_sentence_keys(samples), set(build_sentence_keys(train_split))
    )
    return {
        "novelty": (novelty, f"{NOVELTY_PROTOCOL}; {sample_description}"),
        "copied": (copied, f"the share of training sentences; {sample_description}"),
    }


def _compute_source_overlap(sample_lines: Lines, source_lines: Lines, sources_path: Path) -> Scores:
    if len(source_lines) != len(sample_lines):
        raise InputError(
            f"{sources_path} has {len(source_lines)} lines for {len(sample_lines)} samples. "
            "--sources must have one line per sample."
        )
    samples = [" ".join(line) for line in sample_lines]
    sources = [" ".join(line) for line in source_lines]
    return {f"source_{name}": score for name, score in compute_overlap(samples, sources).items()}
