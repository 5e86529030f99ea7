"""TA-VAE's guide: target topic weights for the training sentences, which supervise its topics.

`model.guide` selects their source: the corpus's labels, the user's seed words, or clusters of
sentence embeddings.
"""

import json
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tavae_dist.config.schema import DataConfig
from tavae_dist.data.bags import count_words
from tavae_dist.data.corpus import NO_LABEL, Corpus, FloatArray, IntArray
from tavae_dist.data.readers.names import normalize_name
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.errors import InputError, check_format_version
from tavae_dist.files import hash_json, open_atomic
from tavae_dist.integrity import read_npz
from tavae_dist.storage.language_models import LanguageModelStore
from tavae_dist.topics.clustering import (
    compute_cooccurrence_embeddings,
    compute_memberships,
    fit_cluster_centers,
    normalize_rows,
)
from tavae_dist.topics.sentence_encoder import compute_encoder_embeddings

FORMAT_VERSION = 1
_DEFAULT_TOPIC_COUNT = 10
_MAX_TOPIC_COUNT = 1000
_ENCODER_WEIGHT = 0.7  # in model.guide=combined, relative to the co-occurrence embeddings


@dataclass(frozen=True)
class GuideSettings:
    """The `model.*` settings that determine a guide. Their names are hashed into its file name."""

    guide: str
    topics: int | Literal["auto"]
    seed_words: str | None
    guide_encoder: str
    guide_sharpness: float

    @property
    def uses_encoder(self) -> bool:
        return self.guide in ("encoder", "combined")


@dataclass(frozen=True)
class Guide:
    """The target topic weights of the training sentences."""

    names: list[str]  # the names of the first len(names) topics; the others are unnamed clusters
    # (sentence_count, topic_count). The row of a sentence without a target is zero, and there are
    # no rows if model.guide=none.
    weights: NDArray[np.float16]

    @property
    def warnings(self) -> list[str]:
        empty_topics = np.flatnonzero(~self.weights.any(0))
        if not (len(self.weights) and len(empty_topics)):
            return []
        return [
            f"The guide has no sentence for {len(empty_topics)} topics, of which the first is "
            f"topic {empty_topics[0]}. Consider lowering model.topics."
        ]

    def save(self, path: Path) -> None:
        metadata = json.dumps({"format": FORMAT_VERSION, "names": self.names})
        with open_atomic(path) as file:
            # `facts` is the stored key of the JSON metadata.
            np.savez_compressed(file, facts=metadata, weights=self.weights)

    @classmethod
    def load(cls, path: Path) -> "Guide":
        metadata_json, weights = read_npz(path, "facts", "weights")
        metadata = json.loads(metadata_json.item())
        check_format_version(metadata["format"], FORMAT_VERSION, path)
        return cls(metadata["names"], weights)


class NamedTopics(NamedTuple):
    """The topics that labels or seed words define, before any clustering."""

    names: list[str]
    assignments: IntArray  # (sentence_count,) indices into `names`, or NO_LABEL
    topic_count: int  # includes the unnamed topics


def assign_named_topics(
    settings: GuideSettings, corpus: Corpus, data_config: DataConfig
) -> NamedTopics:
    """Assign training sentences to named topics. Raise InputError if `settings` do not allow it."""
    train_split = corpus.splits["train"]
    names: list[str] = []
    assignments: IntArray = np.full(len(train_split), NO_LABEL)
    if settings.topics and settings.guide == "labels":
        if not corpus.has_categorical_labels:
            raise InputError(
                "model.guide=labels needs two or more labels that recur, but train has "
                f"{len(corpus.labels)} labels on {len(train_split.filter_labeled())} sentences. "
                "Set data.label to a column of classes."
            )
        names = corpus.labels
        assignments = train_split.labels
    elif settings.topics and settings.guide == "words":
        tokenize = Tokenizer.from_settings(data_config)
        names, assignments = _assign_by_seed_words(settings.seed_words or "", corpus, tokenize)
    return NamedTopics(names, assignments, _resolve_topic_count(settings, len(names)))


def get_guide_file_name(
    settings: GuideSettings, seed: int, text_fingerprint: str | None = None
) -> str:
    key = [FORMAT_VERSION, seed, asdict(settings)]
    if text_fingerprint and settings.uses_encoder:  # the other guides use only word ids
        key.append(text_fingerprint)
    return f"guide-{hash_json(key)[:12]}.npz"


def get_or_fit_guide(
    settings: GuideSettings,
    corpus: Corpus,
    data_config: DataConfig,
    seed: int,
    store: LanguageModelStore | None = None,
) -> Path:
    """Return the path of the guide, which is cached beside the corpus for runs to share."""

    def fit_and_save(path: Path) -> None:
        fit_guide(settings, corpus, data_config, seed, store).save(path)

    file_name = get_guide_file_name(settings, seed, corpus.text_fingerprint)
    return corpus.get_or_create_artifact(file_name, fit_and_save)


def fit_guide(
    settings: GuideSettings,
    corpus: Corpus,
    data_config: DataConfig,
    seed: int,
    store: LanguageModelStore | None = None,
) -> Guide:
    """Give the sentences of named topics one-hot weights, and cluster the other sentences.

    `store` is needed only if `settings.uses_encoder`.
    """
    names, assignments, topic_count = assign_named_topics(settings, corpus, data_config)
    if not topic_count or settings.guide == "none":
        return Guide([], np.zeros((0, topic_count), np.float16))
    weights = (assignments[:, None] == np.arange(topic_count)).astype(np.float16)
    is_unassigned = assignments == NO_LABEL
    # With model.guide=labels, unlabeled sentences get a target only if there are unnamed topics.
    if is_unassigned.any() and (settings.guide != "labels" or topic_count > len(names)):
        embeddings = _embed_sentences(settings, corpus, topic_count, store)
        named_centers = normalize_rows(weights[:, : len(names)].T.astype(np.float64) @ embeddings)
        points = embeddings[is_unassigned]
        centers = fit_cluster_centers(points, named_centers, topic_count, seed)
        weights[is_unassigned] = compute_memberships(points, centers, settings.guide_sharpness)
    return Guide(names, weights)


def _embed_sentences(
    settings: GuideSettings, corpus: Corpus, topic_count: int, store: LanguageModelStore | None
) -> FloatArray:
    """Return the points (sentence_count, embedding_size) to cluster, with an L2 norm of 1 or 0."""
    if settings.uses_encoder:
        assert store
        encoder_embeddings = compute_encoder_embeddings(corpus, settings.guide_encoder, store)
        if settings.guide == "encoder":
            return encoder_embeddings
    embeddings = compute_cooccurrence_embeddings(
        corpus.splits["train"], corpus.vocabulary, max(20, 2 * topic_count)
    )
    if settings.guide == "combined":
        return normalize_rows(np.hstack([embeddings, _ENCODER_WEIGHT * encoder_embeddings]))
    return embeddings


def _resolve_topic_count(settings: GuideSettings, named_count: int) -> int:
    if settings.topics != "auto":
        topic_count = settings.topics
    elif settings.guide == "labels":
        topic_count = named_count
    else:
        topic_count = max(_DEFAULT_TOPIC_COUNT, named_count)
    if topic_count < named_count:
        raise InputError(
            f"model.guide={settings.guide} defines {named_count} topics, but "
            f"model.topics={topic_count}. Use model.topics=auto."
        )
    if topic_count > _MAX_TOPIC_COUNT:
        raise InputError(
            f"model.topics={settings.topics} with model.guide={settings.guide} gives "
            f"{topic_count} topics, but the limit is {_MAX_TOPIC_COUNT}."
        )
    return topic_count


def _assign_by_seed_words(
    seed_words: str, corpus: Corpus, tokenize: Tokenizer
) -> tuple[list[str], IntArray]:
    """Parse `seed_words`, and return the topic names and each training sentence's topic index.

    A sentence is assigned to the topic whose seed words occur in it most often. It gets NO_LABEL
    if it has no seed word, or in a tie.
    """
    vocabulary = corpus.vocabulary
    counts_by_topic: dict[str, FloatArray] = {}
    for entry in filter(str.strip, seed_words.split(";")):
        name, _, word_list = entry.partition(":")
        name = normalize_name(name)
        words = tokenize(word_list.replace(",", " "))
        if not (name and words) or name in counts_by_topic:
            raise InputError(
                f"model.seed_words: {entry.strip()!r} needs a unique name and at least one word, "
                'as in "travel: flight hotel; food: recipe cook".'
            )
        if unknown_words := [word for word in words if word not in vocabulary.ids]:
            raise InputError(
                f"model.seed_words: the vocabulary lacks {', '.join(unknown_words)}. "
                "Use words that occur in the training split."
            )
        bags = count_words(corpus.splits["train"], len(vocabulary), vocabulary.encode(words))
        counts_by_topic[name] = bags.sum(1)
    counts = np.stack(list(counts_by_topic.values()), 1)  # (sentence_count, named_topic_count)
    is_maximum = (counts == counts.max(1, keepdims=True)) & (counts > 0)
    assignments = np.where(is_maximum.sum(1) == 1, is_maximum.argmax(1), NO_LABEL)
    for topic_index, name in enumerate(counts_by_topic):
        if topic_index not in assignments:
            raise InputError(
                f"model.seed_words: no sentence has more seed words of the topic {name!r} than of "
                "every other topic. Add words that are specific to it."
            )
    return list(counts_by_topic), assignments
