"""The values that the papers report, and whether each is comparable with the measured value."""

from functools import cache
from itertools import product
from pathlib import Path
from typing import TypedDict

import yaml

from tavae_dist.report.collect import CorpusInfo
from tavae_dist.report.document import PublishedValue
from tavae_dist.storage.records import RunRecord
from tavae_dist.storage.study_record import StudyRecord

# The maximum relative differences from the paper's corpus at which values are still comparable.
_CORPUS_SIZE_TOLERANCE = 0.15  # allows for a validation split taken from the training split
_VOCABULARY_SIZE_TOLERANCE = 0.05
_MISSING_VALUE = "~"


class _PublishedTable(TypedDict, total=False):
    """A table in published.yaml, whose header comment defines the keys."""

    data: list[str]
    metrics: list[str]
    caveats: dict[str, str]
    rows: dict[str, list[str]]


class _PaperRecord(TypedDict, total=False):
    corpora: dict[str, dict[str, str]]  # the statistics, by corpus
    topics: dict[str, list[str]]  # each topic's top words, by corpus
    tables: dict[str, _PublishedTable]


@cache
def _load_papers() -> dict[str, _PaperRecord]:
    # BaseLoader loads every scalar as a string, so each value keeps the digits of the paper.
    return yaml.load(Path(__file__).with_suffix(".yaml").read_bytes(), yaml.BaseLoader)


def compute_corpus_statistics(record: RunRecord) -> dict[str, float]:
    """Return the statistics of a run's corpus, with the keys that published.yaml uses."""
    statistics = record["statistics"]
    return {
        **statistics["documents"],
        "total": sum(statistics["documents"].values()),
        "length": statistics["words"]["train"] / statistics["sentences"]["train"],
        "vocabulary": statistics["vocabulary"],
        "topic_vocabulary": statistics["topic_vocabulary"],
    }


class Paper:
    """The published values of the paper that a study's `quotes` key names. Empty without one."""

    def __init__(self, study: StudyRecord) -> None:
        paper_name = study.config.quotes
        self._record: _PaperRecord = _load_papers()[paper_name] if paper_name else {}
        self._has_overrides = any(item != ("recipe", "paper") for item in study.settings.items())

    def get_corpus_statistics(self, corpus: CorpusInfo) -> dict[str, float]:
        statistics = self._record.get("corpora", {}).get(corpus.source or "", {})
        return {key: float(value) for key, value in statistics.items()}

    def get_topics(self, corpus: CorpusInfo) -> list[str]:
        return self._record.get("topics", {}).get(corpus.source or "", [])

    def get_row_names(self, table_name: str) -> list[str]:
        return list(self._get_table(table_name).get("rows", ()))

    def find_value(
        self, table_name: str, row_name: str, corpus: CorpusInfo, metric: str, is_trained: bool
    ) -> PublishedValue | None:
        """Return the published value of one cell with its caveat, or None if there is no value.

        `is_trained` is whether `row_name` is a configuration of the study.
        """
        table = self._get_table(table_name)
        if corpus.source is None or row_name not in table.get("rows", ()):
            return None
        columns = product(table["data"], table["metrics"])
        values = dict(zip(columns, table["rows"][row_name], strict=True))
        text = values.get((corpus.source, metric), _MISSING_VALUE)
        if text == _MISSING_VALUE:
            return None
        if not is_trained:
            return PublishedValue(
                text, "This study does not train this model, and its protocol was not checked."
            )
        if mismatch := self._describe_corpus_mismatch(corpus, metric):
            return PublishedValue(text, mismatch)
        caveats = table.get("caveats", {})
        for key in (f"{row_name} {corpus.source}", f"{row_name} {metric}", corpus.source, metric):
            if key in caveats:
                return PublishedValue(text, caveats[key])
        if self._has_overrides:
            return PublishedValue(text, "This study overrides the paper's settings.")
        return PublishedValue(text)

    def _get_table(self, table_name: str) -> _PublishedTable:
        return self._record.get("tables", {}).get(table_name, {})

    def _describe_corpus_mismatch(self, corpus: CorpusInfo, metric: str) -> str | None:
        """Return a caveat if `corpus` differs from the paper's in a way that affects `metric`."""
        record = corpus.run_record
        if (
            record is None
            or corpus.name != corpus.source
            or any(key.startswith("data.") and key != "data.glove" for key in record["changes"])
        ):
            return "The corpus is not the published one, or was preprocessed differently."
        measured = compute_corpus_statistics(record)
        published = self.get_corpus_statistics(corpus)

        def exceeds_tolerance(key: str, tolerance: float) -> bool:
            return key in published and abs(measured[key] / published[key] - 1) > tolerance

        if any(exceeds_tolerance(key, _CORPUS_SIZE_TOLERANCE) for key in ("train", "total")):
            return "The corpus size differs from the paper's."
        if metric.startswith("ppl") and exceeds_tolerance("vocabulary", _VOCABULARY_SIZE_TOLERANCE):
            return "The vocabulary size differs from the paper's."
        return None
