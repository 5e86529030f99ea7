"""The objective that sweeps maximize: a product of factors, each raised to a configured exponent.

Each factor is low for one kind of degenerate model, such as one that repeats a sentence or ignores
its topic. All factors are measured on the validation split. None is a term of a training loss, or
depends on the weights of those terms.
"""

import math
from typing import NamedTuple

import numpy as np

from tavae_dist.config.schema import ObjectiveConfig
from tavae_dist.data.corpus import Corpus, FloatArray, Split
from tavae_dist.data.vocabulary import END
from tavae_dist.errors import InputError
from tavae_dist.evaluation.naive_bayes import (
    check_objective_classifier,
    fit_naive_bayes,
    objective_uses_labels,
)
from tavae_dist.evaluation.result import EvaluationResult
from tavae_dist.generation.text_generator import TextGenerator, encode_one_hot
from tavae_dist.metrics.bleu import BLEU_PROTOCOL, compute_bleu, compute_self_bleu
from tavae_dist.metrics.control import compute_kappa
from tavae_dist.metrics.diversity import build_sentence_keys
from tavae_dist.metrics.information import COLLAPSE_THRESHOLD_NATS
from tavae_dist.nn.decoding import SamplingConfig
from tavae_dist.topics.conditions import EVALUATION_TOPIC_COUNT, get_or_fit_topic_conditions

LIKELIHOOD_SAMPLE_COUNT = 4  # importance samples per sentence for the objective's perplexity
# Each factor is clamped to a minimum. Below it the factor is mostly noise, as early in training,
# and the other factors then determine the ranking.
_MIN_FACTORS = {
    "likelihood": 0.001,
    "bleu": 0.001,
    "diversity": 0.001,
    "control": 0.02,
    "latent": 0.5,
}
# The diversity factor is reduced if the fraction of distinct, non-training samples is below this.
_MIN_NOVEL_FRACTION = 0.7
_SAMPLING_SEED = 3  # differs from the validation and test seeds of `SampleEvaluator`


class _Factor(NamedTuple):
    value: float
    protocol: str


class ObjectiveEvaluator:
    """The evaluator of the sweep objective and its factors for one model.

    The control factor compares either the labels or the LDA topics of real and generated sentences.
    With objective.judge=auto it compares labels if the model was `trained_with_labels`.
    """

    def __init__(
        self,
        text_generator: TextGenerator,
        corpus: Corpus,
        config: ObjectiveConfig,
        trained_with_labels: bool,
    ) -> None:
        self.text_generator = text_generator
        self.corpus = corpus
        self.config = config
        self.uses_labels = objective_uses_labels(config, trained_with_labels)
        self.validation_subset = corpus.splits["valid"].subsample(config.sentences)

    def __call__(self, ppl: float, z_s_mutual_information: float = math.inf) -> EvaluationResult:
        """Return the objective and its factors.

        `ppl` is the model's perplexity on `self.sentences`. `z_s_mutual_information` is in nats,
        and its default is for a model without z_s.
        """
        factors = self._compute_factors(ppl, z_s_mutual_information)
        objective = 1.0
        formula_terms = []
        for name, factor in factors.items():
            if exponent := getattr(self.config, name):
                objective *= max(_MIN_FACTORS[name], factor.value) ** exponent
                formula_terms.append(f"max({name}, {_MIN_FACTORS[name]})^{exponent:g}")

        result = EvaluationResult()
        result.add_metric("objective", objective, f"{' * '.join(formula_terms)}; on validation")
        result.add_metric(
            "objective_ppl",
            ppl,
            f"as ppl, with {LIKELIHOOD_SAMPLE_COUNT} samples; {self._describe_sentences()}",
        )
        for name, factor in factors.items():
            result.add_metric(f"objective_{name}", factor.value, factor.protocol)
        return result

    def _compute_factors(self, ppl: float, z_s_mutual_information: float) -> dict[str, _Factor]:
        samples, control = self._generate_samples_and_compute_control()
        sampling = self.text_generator.describe_sampling(self.text_generator.temperature)
        sample_description = f"{len(samples)} samples {sampling}"
        if self.uses_labels:
            classifier_description = "a naive Bayes's labels"
        else:
            classifier_description = f"{EVALUATION_TOPIC_COUNT} topics of LDA"
        references = self.corpus.splits["valid"].make_unknowns_distinct()
        return {
            "likelihood": _Factor(
                self._compute_unigram_perplexity() / ppl,
                f"a unigram model's ppl over ours; {self._describe_sentences()}",
            ),
            "bleu": _Factor(
                compute_bleu(samples, references)[4],
                f"order 4, {BLEU_PROTOCOL}; validation; {sample_description}",
            ),
            "diversity": _Factor(
                self._compute_diversity(samples),
                "1 - self-BLEU-4 over real text's, times the share of new sentences over "
                f"{_MIN_NOVEL_FRACTION}, each at most 1; {sample_description}",
            ),
            "control": _Factor(
                control,
                "Cohen's kappa of a validation sentence and a sample for its main topic, "
                f"by {classifier_description}; {sample_description}",
            ),
            "latent": _Factor(
                min(1.0, z_s_mutual_information / COLLAPSE_THRESHOLD_NATS),
                f"z_s's mutual information over {COLLAPSE_THRESHOLD_NATS} nats, at most 1; "
                "1 without a z_s",
            ),
        }

    def _describe_sentences(self) -> str:
        return f"{len(self.validation_subset)} validation sentences"

    def _generate_samples_and_compute_control(self) -> tuple[Split, float]:
        """Generate a sample for the main topic of each of objective.sentences source sentences.

        Return the samples, and Cohen's kappa between the classes of the sources and the samples.
        """
        text_generator = self.text_generator
        sample_count = self.config.sentences
        sampling_config = SamplingConfig(text_generator.temperature, suppress_special_tokens=True)
        if not text_generator.is_steerable:
            samples = text_generator.generate_from_prior(
                sample_count, _SAMPLING_SEED, sampling_config
            )
            return samples, 0.0

        valid_split = self.corpus.splits["valid"]
        if self.uses_labels:
            valid_split = valid_split.filter_labeled()
            if not len(valid_split):
                raise InputError(
                    f"objective.judge={self.config.judge} requires labels, but no validation "
                    "sentence has one. Set objective.judge=topics."
                )
            check_objective_classifier(self.corpus)
        sources = valid_split.resample(sample_count)
        if self.uses_labels and text_generator.topic_names == self.corpus.labels:
            topic_ids = sources.labels
        else:
            topic_ids = text_generator.infer_mixtures(sources).argmax(1)
        mixtures = encode_one_hot(topic_ids, text_generator.topic_count)
        samples = text_generator.generate_from_mixtures(mixtures, _SAMPLING_SEED, sampling_config)

        source_probs, sample_probs = self._compute_class_probabilities(sources, samples)
        # A sample depends on its source only through the topic. Comparing it with the mean over all
        # sources of that topic therefore has the same expectation and a lower variance.
        mean_probs_by_topic = mixtures.T @ source_probs / mixtures.sum(0).clip(1)[:, None]
        return samples, compute_kappa(mean_probs_by_topic[topic_ids], sample_probs)

    def _compute_class_probabilities(
        self, sources: Split, samples: Split
    ) -> tuple[FloatArray, FloatArray]:
        """Return one-hot labels or LDA mixtures, (sentence_count, class_count), for both splits.

        The classes are defined by real text only, so the model cannot raise its score by learning
        topics that are easy to generate.
        """
        corpus = self.corpus
        if self.uses_labels:
            label_count = len(corpus.labels)
            classifier = fit_naive_bayes(corpus)
            return (
                encode_one_hot(sources.labels, label_count),
                encode_one_hot(classifier(samples), label_count),
            )
        lda = get_or_fit_topic_conditions(corpus, EVALUATION_TOPIC_COUNT)
        return (
            lda.infer_topics(sources, corpus.vocabulary),
            lda.infer_topics(samples, corpus.vocabulary),
        )

    def _compute_unigram_perplexity(self) -> float:
        """Return the perplexity on `self.sentences` of a unigram model with add-one smoothing."""
        train_split, valid_split = self.corpus.splits["train"], self.validation_subset
        counts = np.bincount(train_split.tokens, minlength=len(self.corpus.vocabulary)) + 1.0
        counts[END] += len(train_split)
        log_probs = np.log(counts / counts.sum())
        log_likelihood = log_probs[valid_split.tokens].sum() + len(valid_split) * log_probs[END]
        return math.exp(-log_likelihood / (len(valid_split.tokens) + len(valid_split)))

    def _compute_diversity(self, samples: Split) -> float:
        """Return the diversity factor, which penalizes repetition and copies of training text."""
        train_split = self.corpus.splits["train"]
        real_sentences = train_split.subsample(len(samples)).make_unknowns_distinct()
        sample_subset = samples.subsample(len(real_sentences)).make_unknowns_distinct()
        sample_diversity = 1 - compute_self_bleu(sample_subset)[4]
        real_diversity = 1 - compute_self_bleu(real_sentences)[4]
        relative_diversity = (
            sample_diversity / real_diversity if sample_diversity < real_diversity else 1.0
        )
        novel_keys = set(build_sentence_keys(samples)).difference(build_sentence_keys(train_split))
        novel_fraction = len(novel_keys) / len(samples)
        return relative_diversity * min(1.0, novel_fraction / _MIN_NOVEL_FRACTION)
