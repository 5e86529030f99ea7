"""Steering metrics: whether independent classifiers assign samples to their requested topic."""

from dataclasses import replace
from functools import cached_property

import numpy as np
import torch

from tavae_dist.data.batches import select_evenly_spaced
from tavae_dist.data.corpus import NO_LABEL, IntArray, Split
from tavae_dist.evaluation.bag_classifier import supports_label_classifiers
from tavae_dist.evaluation.classifiers import BagOfWordsClassifier, LstmClassifier
from tavae_dist.evaluation.result import EvaluationResult, GeneratedSamples
from tavae_dist.evaluation.sample_evaluator import SampleEvaluator
from tavae_dist.generation.text_generator import encode_one_hot
from tavae_dist.metrics.control import NaiveBayes, match_topics
from tavae_dist.metrics.diversity import DISTINCT_GROUP_SIZE, compute_worst_label_diversity
from tavae_dist.nn.decoding import SamplingConfig
from tavae_dist.storage.records import TopicRecord

_MAX_EVALUATED_TOPIC_COUNT = 200
_TOPIC_CLASSIFIER_SENTENCE_COUNT = 20_000
_STORED_SAMPLES_PER_TOPIC = 3
_MATCHING_SEED = 1  # differs from the seed of the test samples


class SteeringEvaluator:
    """An evaluation job that generates samples for each topic and classifies them."""

    def __init__(self, sample_evaluator: SampleEvaluator, device: torch.device) -> None:
        self.sample_evaluator = sample_evaluator
        self.device = device
        self.text_generator = sample_evaluator.text_generator
        self.corpus = sample_evaluator.corpus
        self.topic_count = self.text_generator.topic_count
        self.evaluated_topic_ids = select_evenly_spaced(
            self.topic_count, min(self.topic_count, _MAX_EVALUATED_TOPIC_COUNT)
        )
        self.samples_per_topic = sample_evaluator.sample_count // 10
        self.has_labels = supports_label_classifiers(self.corpus)

    @cached_property
    def bag_classifier(self) -> BagOfWordsClassifier:
        return BagOfWordsClassifier(self.corpus)

    @property
    def lstm_classifier(self) -> LstmClassifier:
        return self.sample_evaluator.get_lstm_classifier(self.device)

    @property
    def can_match_labels(self) -> bool:
        """Whether `topic_to_label` is meaningful."""
        return self.has_labels and self.bag_classifier.chance_comparison.is_above_chance

    @cached_property
    def topic_to_label(self) -> IntArray:
        """The corpus label that each topic is matched with, or NO_LABEL: (topic_count,).

        The matching uses separate samples. On the scored samples it would overfit their noise.
        """
        samples = self._generate_samples(_MATCHING_SEED)
        predicted_labels = self.bag_classifier(samples)
        matches = match_topics(samples.labels, predicted_labels, len(self.corpus.labels))
        return np.array([matches.get(topic_id, NO_LABEL) for topic_id in range(self.topic_count)])

    @cached_property
    def topic_classifier(self) -> NaiveBayes:
        """A classifier trained on real sentences, each labeled with its inferred main topic."""
        train_split = self.corpus.splits["train"].subsample(_TOPIC_CLASSIFIER_SENTENCE_COUNT)
        train_split = replace(
            train_split, labels=self.text_generator.infer_mixtures(train_split).argmax(1)
        )
        return NaiveBayes(train_split, len(self.corpus.vocabulary), self.topic_count)

    def __call__(self) -> EvaluationResult:
        """Return the steering metrics, with a `TopicRecord` per topic in `details["topics"]`."""
        result = EvaluationResult()
        samples = self._generate_samples(self.sample_evaluator.seed)
        sample_description = (
            f"{self.samples_per_topic} samples for each of {len(self.evaluated_topic_ids)} topics, "
            f"{self.text_generator.describe_sampling(self.text_generator.temperature)}"
        )
        result.topic_samples = GeneratedSamples(samples, sample_description)
        diversity = compute_worst_label_diversity(
            samples, self.sample_evaluator.training_sentence_keys
        )
        group_size = min(DISTINCT_GROUP_SIZE, self.samples_per_topic)
        result.add_metric(
            "topic_distinct",
            diversity["distinct"],
            f"the share of distinct sentences among {group_size}, for the worst topic; "
            f"{sample_description}",
        )
        result.add_metric(
            "topic_copied",
            diversity["copied"],
            f"the share of training sentences, for the worst topic; {sample_description}",
        )
        if not self.sample_evaluator.uses_labels:
            result.add_metric(
                "topic_recovery",
                np.mean(self.topic_classifier(samples) == samples.labels),
                "how often the topic asked for is found by a naive Bayes, trained on real "
                f"sentences with the topics that the model infers for them; {sample_description}",
            )
        if self.has_labels:
            self._add_label_metrics(result, samples, sample_description)
        result.details["topics"] = self._build_topic_records(samples)
        return result

    def _generate_samples(self, seed: int) -> Split:
        """Generate `samples_per_topic` samples per topic. Their `labels` are the topic ids."""
        topic_ids = np.repeat(self.evaluated_topic_ids, self.samples_per_topic)
        sampling_config = SamplingConfig(
            self.text_generator.temperature, suppress_special_tokens=True
        )
        samples = self.text_generator.generate_from_mixtures(
            encode_one_hot(topic_ids, self.topic_count), seed, sampling_config
        )
        return replace(samples, labels=topic_ids)

    def _add_label_metrics(
        self, result: EvaluationResult, samples: Split, sample_description: str
    ) -> None:
        """Add each classifier's accuracy on the matched topics' samples, and on the test split."""
        labeled_samples = replace(samples, labels=self.topic_to_label[samples.labels])
        labeled_samples = labeled_samples.filter_labeled()
        matched_count = np.sum(self.topic_to_label >= 0)
        matching_description = (
            f"how often a sample has its topic's label, over the {matched_count} "
            f"topics matched one to one with the {len(self.corpus.labels)} labels on other samples"
        )
        test_split = self.corpus.splits["test"].filter_labeled()
        classifiers = {"steering": self.bag_classifier, "label_accuracy": self.lstm_classifier}
        for name, classifier in classifiers.items():
            # For a label-conditioned model, the sample jobs report label_accuracy without matching.
            is_matched = not (name == "label_accuracy" and self.sample_evaluator.uses_labels)
            # The matching depends on `bag_classifier`, whichever classifier scores the samples.
            if is_matched and not result.withhold_if_near_chance(
                name, classifier, self.bag_classifier
            ):
                result.add_metric(
                    name,
                    classifier.compute_accuracy(labeled_samples),
                    f"{matching_description}; by {classifier.description}; {sample_description}",
                )
            if len(test_split):
                result.add_metric(
                    f"real_{name}",
                    classifier.compute_accuracy(test_split),
                    f"by {classifier.description}; the test sentences",
                )

    def _build_topic_records(self, samples: Split) -> list[TopicRecord]:
        topics = self.text_generator.get_topics()
        label_names = dict(enumerate(self.corpus.labels)) if self.can_match_labels else {}
        records = []
        for topic_id in self.evaluated_topic_ids:
            topic = topics[topic_id]
            label = label_names.get(self.topic_to_label[topic_id]) if label_names else None
            indices = np.flatnonzero(samples.labels == topic_id)[:_STORED_SAMPLES_PER_TOPIC]
            texts = self.text_generator.decode_to_text(samples.take(indices))
            records.append(
                TopicRecord(
                    id=topic.id, words=topic.words, name=topic.name, label=label, samples=texts
                )
            )
        return records
