"""Rule-based sentence segmentation of long texts."""

from itertools import pairwise

import regex

from tavae_dist.data.normalization import normalize_unicode

_ABBREVIATION = r"\b(?:\p{L}|mrs?|ms|dr|prof|st|jr|sr|vs|no|inc|corp|co|ltd|gen|gov|sen|rep|mt|fig)"
_CLOSING_PUNCTUATION = r"""[\p{Pe}\p{Pf}"']*+"""
# The pattern matches any terminator first and then branches with lookbehinds, which scans many
# times faster than a top-level alternation.
_SENTENCE_END = regex.compile(
    r"[\n\p{Sentence_Terminal}](?:"
    rf"(?<=[.!?])(?<![.!?]{{4}})(?<!(?i:{_ABBREVIATION})\.)[.!?]*+{_CLOSING_PUNCTUATION}(?=\s)"
    # In non-Latin scripts, a terminator need not be followed by a space.
    rf"|(?<![\n.!?])[\p{{Sentence_Terminal}}--[.!?]]*+{_CLOSING_PUNCTUATION}"
    r"|(?<=[\p{Han}\p{Hiragana}][!?])[!?]*+|(?<=\n)\s*\n)",
    regex.VERSION1,
)


def split_sentences(text: str) -> list[str]:
    """Split `text` into sentences whose concatenation is `normalize_unicode(text)`.

    Unless the whole text is lowercase, it is not split before a lowercase letter.
    """
    text = normalize_unicode(text)
    is_cased = not text.islower()
    boundaries = [0]
    for match in _SENTENCE_END.finditer(text):
        next_character = text[match.end() : match.end() + 4].lstrip()[:1]
        if not (is_cased and next_character.islower()):
            boundaries.append(match.end())
    return [text[start:end] for start, end in pairwise([*boundaries, len(text)])]
