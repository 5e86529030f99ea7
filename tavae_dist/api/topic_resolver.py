"""Resolution of the `topic`, `label` and `like` arguments to topic ids and mixtures."""

import math
import reprlib
from collections.abc import Mapping
from dataclasses import dataclass
from numbers import Integral
from typing import Any

import numpy as np

from tavae_dist.data.corpus import FloatArray
from tavae_dist.data.readers.names import normalize_name
from tavae_dist.data.vocabulary import UNKNOWN
from tavae_dist.errors import InputError
from tavae_dist.generation.text_encoder import TextEncoder
from tavae_dist.generation.text_generator import TextGenerator

# A topic's id or name, or a mapping from ids or names to mixture weights.
TopicSelector = int | str | Mapping[Any, float]


@dataclass(frozen=True)
class TopicResolver:
    generator: TextGenerator
    text_encoder: TextEncoder

    def resolve_mixture(
        self, topic: TopicSelector | None, label: str | None, like: str | None
    ) -> FloatArray:
        """Return the (topic_count,) weights that the one argument that is not None selects."""
        self._require_topics()
        if sum(condition is not None for condition in (topic, label, like)) != 1:
            raise InputError("Set exactly one of topic, label and like.")
        if like is not None:
            return self._infer_mixture(like)
        selector = self._resolve_label(str(label)) if topic is None else topic
        weights = list(selector.items()) if isinstance(selector, Mapping) else [(selector, 1.0)]
        mixture = np.zeros(self.generator.topic_count)
        for id_or_name, weight in weights:
            mixture[self.resolve_topic_id(id_or_name)] += weight
        if any(weight < 0 for _, weight in weights) or not 0 < mixture.sum() < math.inf:
            raise InputError(
                f"Mixture weights must be finite, not negative, and not all 0, but got {selector}."
            )
        return mixture / mixture.sum()

    def _infer_mixture(self, text: str) -> FloatArray:
        """Return the (topic_count,) weights of `text`, which must have a word that affects them."""
        document = self.text_encoder.encode_segmented([text])
        if (document.tokens == UNKNOWN).all():
            raise InputError(f"like={reprlib.repr(text)} has no word in the model's vocabulary.")
        if not self.generator.count_informative_tokens(document).any():
            raise InputError(
                f"like={reprlib.repr(text)} has none of the model's topic words, so its topics "
                "cannot be inferred. Use a text with content words from the training corpus."
            )
        _, mixtures = self.generator.infer_document_latents(document)
        return mixtures[0]

    def get_labels(self) -> list[str]:
        """Return the names of the named topics, by id. Raise `InputError` if there are none."""
        if not (self.generator.is_steerable and self.generator.topic_names):
            raise InputError(
                "This model has no labels to generate examples for. Train on a labeled corpus: "
                "TA-VAE with model.guide=labels, or CTERM-GAN with model.condition=labels."
            )
        return self.generator.topic_names

    def resolve_topic_id(self, topic: int | str) -> int:
        """Return the id of a topic that is specified by id or by name.

        A string of digits is a name if a topic has that name, as when the labels are star ratings.
        Otherwise it is an id.
        """
        self._require_topics()
        topic_count = self.generator.topic_count
        if isinstance(topic, str):
            if normalize_name(topic) in self.generator.topic_names or not topic.isdecimal():
                return self._resolve_label(topic)
            topic = int(topic)
        if not (isinstance(topic, Integral) and 0 <= topic < topic_count):
            raise InputError(
                f"There is no topic {topic}: this model's topic ids are 0 to {topic_count - 1}."
            )
        return topic

    def _resolve_label(self, label: str) -> int:
        """Return the id of the topic that is named `label`."""
        topic_names = self.generator.topic_names
        name = normalize_name(label)
        if name in topic_names:
            return topic_names.index(name)
        if not topic_names:
            raise InputError(
                f"There is no label {name!r}: this model's topics have only numbers, not names. "
                "Select a topic by id, or train with labels (for TA-VAE, model.guide=labels)."
            )
        raise InputError(f"There is no label {name!r}. Choose from: {', '.join(topic_names)}.")

    def _require_topics(self) -> None:
        if not self.generator.is_steerable:
            raise InputError(
                "This model has no topics and no condition input, so topic, label and like "
                "cannot be used."
            )
