"""Alignment of tokenized sentences with the text that they were tokenized from.

A text's tokens contain all of its non-space characters, in normalized form. So a number of token
characters identifies a position in the text, in scripts with or without spaces.
"""

from collections.abc import Iterable
from functools import lru_cache

import numpy as np
import regex

from tavae_dist.data.normalization import remove_invisible_characters
from tavae_dist.data.tokenizer import Tokenizer

_GRAPHEME = regex.compile(r"\X")


def clean_text(text: str) -> str:
    """Remove invisible characters, collapse each run of whitespace to a space, and strip."""
    return " ".join(remove_invisible_characters(text).split())


def slice_text(text: str, spans: Iterable[tuple[int, int]], tokenizer: Tokenizer) -> list[str]:
    """Return the substring of the repaired `text` for each span, with `clean_text` applied.

    A span is a non-empty range (start, end) of characters in the concatenation of the tokens.
    """
    text = clean_text(text)
    graphemes = list(text) if text.isascii() else _GRAPHEME.findall(text)
    lengths = {grapheme: _count_token_characters(grapheme, tokenizer) for grapheme in {*graphemes}}
    ends = np.fromiter(map(lengths.__getitem__, graphemes), np.int64).cumsum()
    substrings = []
    for start, end in spans:
        # The graphemes with the span's first and last character. Normalization can expand one
        # grapheme to several tokens, so it may be in two spans.
        first, last = ends.searchsorted([start + 1, end]).clip(max=len(graphemes) - 1)
        substrings.append("".join(graphemes[first : last + 1]).strip())
    return substrings


@lru_cache(2**16)
def _count_token_characters(grapheme: str, tokenizer: Tokenizer) -> int:
    return sum(map(len, tokenizer.split_tokens(grapheme)))
