"""Quality, diversity and control metrics of a model's samples at one sampling temperature."""

from dataclasses import dataclass, replace
from functools import cached_property

import numpy as np
import torch

from tavae_dist.data.batches import select_evenly_spaced
from tavae_dist.data.corpus import Corpus, FloatArray, IntArray, Split
from tavae_dist.evaluation.classifiers import LstmClassifier, NaiveBayesClassifier
from tavae_dist.generation.text_generator import TextGenerator
from tavae_dist.metrics.bleu import compute_bleu_scores, compute_self_bleu
from tavae_dist.metrics.control import compute_topic_kl
from tavae_dist.metrics.diversity import (
    DISTINCT_GROUP_SIZE,
    build_sentence_keys,
    compute_worst_label_diversity,
)
from tavae_dist.nn.decoding import SamplingConfig
from tavae_dist.topics.conditions import (
    EVALUATION_TOPIC_COUNT,
    Conditions,
    get_or_fit_topic_conditions,
)

# The seeds differ, so that the noise that selected a checkpoint does not also score it.
_VALIDATION_SEED = 1
_TEST_SEED = 2


@dataclass(frozen=True)
class TemperatureResult:
    """The samples and metrics at one sampling temperature."""

    temperature: float
    samples: Split  # for a label-conditioned model, `samples.labels` are the requested labels
    metrics: dict[str, float]


class SampleEvaluator:
    """An evaluator of `sample_count` samples, drawn with a fixed seed, against a held-out split.

    If `conditions` are labels, each label is requested equally often. Otherwise `conditions` is the
    LDA model that measures topics; with None, the corpus's evaluation LDA is loaded or fitted on
    first use. The samples for BLEU are then generated from the model's prior if `from_prior`, and
    otherwise from the topic mixtures of training sentences, as in the CTERM-GAN paper. The samples
    for the topic KL are generated from the topic mixtures of held-out sentences.
    """

    def __init__(
        self,
        text_generator: TextGenerator,
        corpus: Corpus,
        conditions: Conditions | None,
        split_name: str,
        sample_count: int,
        from_prior: bool = False,
    ) -> None:
        self.text_generator = text_generator
        self.corpus = corpus
        self._conditions = conditions
        self.split_name = split_name
        self.sample_count = sample_count
        self.from_prior = from_prior
        self.uses_labels = conditions is not None and conditions.kind == "labels"
        self.seed = _TEST_SEED if split_name == "test" else _VALIDATION_SEED
        self.references = corpus.splits[split_name].make_unknowns_distinct()
        # Training sentences that are scored like samples, as a baseline.
        train_subset = corpus.splits["train"].subsample(sample_count)
        self.real_sentences = train_subset.make_unknowns_distinct(len(self.references.tokens))
        self._lstm_classifier: LstmClassifier | None = None

    @cached_property
    def conditions(self) -> Conditions:
        return self._conditions or get_or_fit_topic_conditions(self.corpus, EVALUATION_TOPIC_COUNT)

    @property
    def diversity_label_count(self) -> int:
        """The number of labels on which `distinct` and `copied` are measured.

        Each needs `DISTINCT_GROUP_SIZE` samples: fewer would not reveal duplicates or copies.
        """
        return min(self.conditions.topic_count, max(1, self.sample_count // DISTINCT_GROUP_SIZE))

    @cached_property
    def real_self_bleu(self) -> float:
        """The self-BLEU-4 of `real_sentences`."""
        return compute_self_bleu(self.real_sentences)[4]

    @cached_property
    def training_sentence_keys(self) -> set[bytes]:
        return set(build_sentence_keys(self.corpus.splits["train"]))

    @cached_property
    def naive_bayes_classifier(self) -> NaiveBayesClassifier:
        return NaiveBayesClassifier(self.corpus)

    def get_lstm_classifier(self, device: torch.device) -> LstmClassifier:
        """Return the classifier that all jobs share. The first call loads or trains it."""
        if self._lstm_classifier is None:
            self._lstm_classifier = LstmClassifier(self.corpus, device)
        return self._lstm_classifier

    def __call__(self, temperature: float) -> TemperatureResult:
        """Return all metrics at `temperature`."""
        return self.add_topic_kl(self.evaluate_samples(temperature))

    def evaluate_samples(self, temperature: float) -> TemperatureResult:
        """Return all metrics except the topic KL, which needs a second set of samples."""
        sampling_config = SamplingConfig(temperature, suppress_special_tokens=True)
        samples = self._generate_samples(sampling_config)
        metrics = {}
        if self.uses_labels and self.naive_bayes_classifier.chance_comparison.is_above_chance:
            metrics["label_accuracy_bow"] = self.naive_bayes_classifier.compute_accuracy(samples)
        # Self-BLEU increases with the sample count, so use the same count as `real_self_bleu`.
        self_bleu_indices = select_evenly_spaced(self.sample_count, len(self.real_sentences))
        # A pretrained decoder writes words that the corpus's vocabulary lacks.
        words = samples.make_unknowns_distinct(len(self.references.tokens))
        metrics |= compute_bleu_scores(words, self.references, words.take(self_bleu_indices))
        metrics |= self._compute_distinct_and_copied(samples, sampling_config)
        return TemperatureResult(temperature, samples, metrics)

    def add_topic_kl(self, result: TemperatureResult) -> TemperatureResult:
        """Return `result` with the topic KL metrics added, unless the conditions are labels."""
        if self.uses_labels:
            return result
        sampling_config = SamplingConfig(result.temperature, suppress_special_tokens=True)
        return replace(result, metrics=self._compute_topic_kl(sampling_config) | result.metrics)

    def compute_control_score(self, result: TemperatureResult) -> float | None:
        """Return how well the samples match their conditions: 0 at chance level, 1 at best.

        Return None if `label_accuracy_bow` is withheld, because its classifier is near chance.
        """
        if self.uses_labels:
            if "label_accuracy_bow" not in result.metrics:
                return None
            error = 1 - result.metrics["label_accuracy_bow"]
            chance_error = 1 - 1 / self.conditions.topic_count
        else:
            error = result.metrics["topic_kl"]
            chance_error = result.metrics["topic_kl_shuffled"]
        return max(0.0, 1 - error / chance_error) if chance_error > 0 else 0.0

    @cached_property
    def _training_mixtures(self) -> FloatArray:
        sources = self.corpus.splits["train"].resample(self.sample_count)
        return self.text_generator.infer_mixtures(sources)

    @cached_property
    def _held_out_mixtures(self) -> tuple[FloatArray, FloatArray]:
        """The topic mixtures of held-out sentences, as inferred by the model and by LDA."""
        sources = self.corpus.splits[self.split_name].resample(self.sample_count)
        lda_mixtures = self.conditions.infer_topics(sources, self.corpus.vocabulary)
        return self.text_generator.infer_mixtures(sources), lda_mixtures

    def _generate_samples(self, sampling_config: SamplingConfig) -> Split:
        if self.uses_labels:
            labels = np.arange(self.conditions.topic_count)
            return self._generate_for_labels(labels, self.sample_count, sampling_config)
        if self.from_prior:
            return self.text_generator.generate_from_prior(
                self.sample_count, self.seed, sampling_config
            )
        return self.text_generator.generate_from_mixtures(
            self._training_mixtures, self.seed, sampling_config
        )

    def _generate_for_labels(
        self, labels: IntArray, sample_count: int, sampling_config: SamplingConfig
    ) -> Split:
        """Generate `sample_count` samples, divided evenly among `labels`."""
        requested_labels = np.sort(np.resize(labels, sample_count))
        samples = self.text_generator.generate_from_mixtures(
            self.conditions.example_mixtures[requested_labels], self.seed, sampling_config
        )
        return replace(samples, labels=requested_labels)

    def _compute_topic_kl(self, sampling_config: SamplingConfig) -> dict[str, float]:
        model_mixtures, source_mixtures = self._held_out_mixtures
        samples = self.text_generator.generate_from_mixtures(
            model_mixtures, self.seed, sampling_config
        )
        sample_mixtures = self.conditions.infer_topics(samples, self.corpus.vocabulary)
        # The sources are in random order, so a shift by one pairs each sample with a random source.
        shifted_mixtures = np.roll(source_mixtures, 1, 0)
        distributions = self.conditions.word_distributions
        return {
            "topic_kl": compute_topic_kl(source_mixtures, sample_mixtures, distributions),
            "topic_kl_shuffled": compute_topic_kl(shifted_mixtures, sample_mixtures, distributions),
        }

    def _compute_distinct_and_copied(
        self, samples: Split, sampling_config: SamplingConfig
    ) -> dict[str, float]:
        if (
            self.uses_labels
            and self.sample_count < DISTINCT_GROUP_SIZE * self.conditions.topic_count
        ):
            # There are too few samples per label, so generate full groups for a subset of labels.
            labels = select_evenly_spaced(self.conditions.topic_count, self.diversity_label_count)
            sample_count = DISTINCT_GROUP_SIZE * len(labels)
            samples = self._generate_for_labels(labels, sample_count, sampling_config)
        return compute_worst_label_diversity(samples, self.training_sentence_keys)
