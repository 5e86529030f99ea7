"""Stop words, which are excluded from the topic vocabulary."""

import logging
from collections.abc import Iterable, Mapping

from tavae_dist.config.schema import DataConfig
from tavae_dist.data.prepare.locate import SHIPPED_DIRECTORY
from tavae_dist.data.readers.text import read_lines
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.errors import InputError

log = logging.getLogger(__name__)

ENGLISH_STOP_WORDS_FILE = SHIPPED_DIRECTORY / "stopwords" / "en.txt"
# A language is detected if its stop words cover at least _MIN_COVERAGE of the occurrences of the
# corpus's _DETECTION_WORD_COUNT most frequent words.
_DETECTION_WORD_COUNT = 50
_MIN_COVERAGE = 0.3


def load_stop_words(
    word_counts: Mapping[str, int], config: DataConfig
) -> tuple[set[str], str | None]:
    """Return the stop words of `data.stopwords` or `data.language`, and their language code.

    `word_counts`, in order of descending count, is used to resolve `data.language=auto`. The code
    is None if the words come from `data.stopwords`, or if no language is detected.
    """
    tokenize = Tokenizer(lowercase=True, pretokenized=True, version=config.preparation_version)

    def collect_words(entries: Iterable[str]) -> set[str]:
        return set(tokenize(" ".join(entries)))

    if config.stopwords:
        return collect_words(read_lines(config.stopwords)), None
    import stopwordsiso  # loads the lists of all languages, which a cache hit does not need

    def load_language(language: str) -> set[str]:
        if language == "en":
            return collect_words(read_lines(ENGLISH_STOP_WORDS_FILE))
        return collect_words(stopwordsiso.stopwords(language))

    languages = ["en", *sorted(stopwordsiso.langs() - {"en"})]  # English is first, to win ties
    if config.language != "auto":
        if config.language not in languages:
            raise InputError(
                f"Unknown data.language={config.language}. "
                f"Use auto or one of: {', '.join(languages)}."
            )
        return load_language(config.language), config.language
    stop_words_by_language = {language: load_language(language) for language in languages}
    language = _detect_language(word_counts, stop_words_by_language)
    if language is None:
        log.warning(
            "Cannot detect the language of the corpus, so English stop words are used. "
            "To use others, set data.language or data.stopwords."
        )
    return stop_words_by_language[language or "en"], language


def _detect_language(
    word_counts: Mapping[str, int], stop_words_by_language: Mapping[str, set[str]]
) -> str | None:
    alphabetic_words = [
        (word.lower(), count) for word, count in word_counts.items() if word[0].isalpha()
    ]
    frequent_words = alphabetic_words[:_DETECTION_WORD_COUNT]
    covered_counts = {
        language: sum(count for word, count in frequent_words if word in stop_words)
        for language, stop_words in stop_words_by_language.items()
    }
    best_language = max(covered_counts, key=lambda language: covered_counts[language])
    total_count = sum(count for _, count in frequent_words)
    return best_language if covered_counts[best_language] >= _MIN_COVERAGE * total_count else None
