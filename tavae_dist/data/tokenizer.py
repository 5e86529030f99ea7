"""A rule-based word tokenizer.

A stored run must keep the tokens that it was trained on, so any change to the output needs a new
`data.preparation_version`.
"""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import lru_cache
from typing import Protocol, Self

import regex

from tavae_dist.data.normalization import normalize_unicode, repair_text

LATEST_VERSION = 2

_FLAGS = regex.IGNORECASE | regex.VERSION1
# Clitics (n't, 's) are separate tokens, as in the Penn Treebank and GloVe, so that raw and
# pretokenized English have the same vocabulary.
_CLITIC = r"(?:n't|'(?:s|re|ve|ll|d|m))(?=\b|n't)"
_CLITIC_START = regex.compile(rf"(?<=\w)(?={_CLITIC})", regex.IGNORECASE)
_KANA = r"\p{Hiragana}\p{Katakana}\u30fc"
_UNSPACED_SCRIPTS = rf"\p{{Han}}\p{{Thai}}\p{{Lao}}\p{{Khmer}}\p{{Myanmar}}{_KANA}"
_LETTER = rf"[\w--[{_UNSPACED_SCRIPTS}]]"
_WORD = rf"<unk>|{_CLITIC}|\d+(?:[.,:]\d+)+|{_LETTER}+(?:['&-]{_LETTER}+)*"
# In scripts without spaces, a token of version 1 is one character, or a run of one kana script.
_VERSION_1_TOKEN = regex.compile(rf"{_WORD}|[\p{{Katakana}}\u30fc]+|\p{{Hiragana}}+|\X", _FLAGS)

_URL_PATH = r"""[[!-~]--["<>'()\[\]]]*[a-z\d/=_]"""  # does not end with punctuation
_HOST = r"(?:[a-z\d-]{1,63}\.){1,8}"
_ADDRESS = (
    rf"(?:https?://|www\.){_URL_PATH}|[a-z\d][\w.+-]{{0,63}}@{_HOST}[a-z]{{2,}}"
    rf"|{_HOST}(?:(?:com|org|net|gov|edu|[a-z]{{2}})/{_URL_PATH}|(?:com|org)\b)"
)
_ADDRESS_TOKEN = regex.compile(_ADDRESS, _FLAGS)
_TOKEN = regex.compile(
    rf"{_ADDRESS}|(?<!{_LETTER})(?:@|#(?=\d*[\p{{L}}&&{_LETTER}])){_LETTER}+|{_WORD}"
    rf"|([{_UNSPACED_SCRIPTS}][{_UNSPACED_SCRIPTS}\p{{M}}]*)|\X",
    _FLAGS,
)
# Both versions tokenize such a word equally, and the pattern of version 1 is faster.
_PLAIN_WORD = regex.compile(r"[[!-~]--[.@#:]]*[.:]?\p{P}?", regex.VERSION1)
_HAN = regex.compile(r"\p{Han}+")

_UNSPACED_CHARACTER = rf"[{_UNSPACED_SCRIPTS}\u3001\u3002\u300c\u300d]"
# The spaces that detokenization removes: before clitics and closing punctuation, after opening
# punctuation and currency signs, and between characters of scripts without spaces.
_INSERTED_SPACE = regex.compile(
    rf"(?<=\w) (?={_CLITIC})| (?=[.,;:!?%)\]\u0964\u060c\u061f](?: |$))|(?<=(?:^| )[$£€(\[]) "
    rf"|(?<={_UNSPACED_CHARACTER}) (?={_UNSPACED_CHARACTER})",
    regex.IGNORECASE,
)


class TokenizerSettings(Protocol):
    """The fields that the data config and a stored model's metadata have in common."""

    @property
    def lowercase(self) -> bool: ...
    @property
    def pretokenized(self) -> bool: ...
    @property
    def preparation_version(self) -> int: ...


@dataclass(frozen=True)
class Tokenizer:
    lowercase: bool
    pretokenized: bool  # whether to split on whitespace only
    version: int = LATEST_VERSION

    @classmethod
    def from_settings(cls, settings: TokenizerSettings) -> Self:
        return cls(settings.lowercase, settings.pretokenized, settings.preparation_version)

    def __call__(self, text: str) -> list[str]:
        return self.split_tokens(*self.repair_texts([text]))

    def repair_texts(self, texts: list[str]) -> list[str]:
        """Apply the first step of tokenization, which needs whole texts."""
        return texts if self.pretokenized or self.version == 1 else list(map(repair_text, texts))

    def split_tokens(self, text: str) -> list[str]:
        """Apply the second step, which treats each whitespace-separated substring independently."""
        if text.isascii() and text.isalnum():  # fast path: corpus preparation passes single words
            return [text.lower() if self.lowercase else text]
        text = normalize_unicode(text)
        if self.lowercase:
            text = text.lower()
        if self.version > 1 and not text.isascii():
            # NFKC decomposes the Thai and Lao vowel AM, which the dictionaries have composed.
            text = text.replace("\u0e4d\u0e32", "\u0e33").replace("\u0ecd\u0eb2", "\u0eb3")
        if self.pretokenized:
            return text.split()
        return [token for word in text.split() for token in _tokenize_word(word, self.version)]

    def detokenize(self, line: str) -> str:
        """Restore the spacing of the original corpus in `line`, whose tokens are space-joined."""
        return line if self.pretokenized else _INSERTED_SPACE.sub("", line)


def is_address(token: str) -> bool:
    """Return whether `token` is a URL or an email address."""
    return ("." in token or "/" in token) and bool(_ADDRESS_TOKEN.fullmatch(token))


@lru_cache(2**17)  # most words recur, and a cache lookup is much faster than the regex
def _tokenize_word(word: str, version: int) -> tuple[str, ...]:
    if word.isascii() and word.isalnum():
        return (word,)
    if word.isascii() and word[:-1].isalnum() and word[-1] in ".,;:!?":
        return word[:-1], word[-1]
    segments = _CLITIC_START.split(word) if "'" in word else [word]
    if version == 1 or _PLAIN_WORD.fullmatch(word):
        return tuple(token for segment in segments for token in _VERSION_1_TOKEN.findall(segment))
    tokens: list[str] = []
    for segment in segments:
        for match in _TOKEN.finditer(segment):
            tokens += _segment_words(match[1]) if match[1] and len(match[1]) > 1 else [match[0]]
    return tuple(tokens)


def _segment_words(text: str) -> Iterable[str]:
    """Split a run of characters of scripts without spaces into words, using a dictionary."""
    # Both libraries are imported here, because they load dictionaries that most corpora never use.
    if _HAN.fullmatch(text):
        import rjieba  # ICU's Chinese dictionary lacks many common words of three characters

        return rjieba.cut(text)
    from icu4py.breakers import WordBreaker

    return WordBreaker(text, "und")
