"""Evaluation jobs for the quality and diversity of samples, one job per sampling temperature."""

import re
from functools import partial

import torch

from tavae_dist.data.batches import select_evenly_spaced
from tavae_dist.evaluation.classifiers import LabelClassifier
from tavae_dist.evaluation.result import EvaluationJob, EvaluationResult, GeneratedSamples
from tavae_dist.evaluation.sample_evaluator import SampleEvaluator, TemperatureResult
from tavae_dist.metrics.bleu import BLEU_PROTOCOL, compute_bleu
from tavae_dist.metrics.diversity import (
    DISTINCT_GROUP_SIZE,
    NOVELTY_PROTOCOL,
    compute_jaccard_distance,
)

_CURVE_TEMPERATURES = (0.5, 0.6, 0.7, 0.8, 0.9, 1.0, 1.1)  # of the quality-diversity curve
_PRETRAINED_CURVE_TEMPERATURES = (0.7, 1.0)  # fewer, because its samples cost 50 times as much
# The CTERM-GAN authors' sample count. The `diversity` metric decreases as the count increases.
_DIVERSITY_SAMPLE_COUNT = 192


def build_sample_jobs(evaluator: SampleEvaluator, device: torch.device) -> list[EvaluationJob]:
    """Return one job for each temperature, which adds a point to `details["curve"]`.

    The job for the model's default temperature also reports the run's sample metrics.
    """
    text_generator = evaluator.text_generator
    curve = _PRETRAINED_CURVE_TEMPERATURES if text_generator.is_pretrained else _CURVE_TEMPERATURES
    temperatures = sorted({*curve, text_generator.temperature})
    return [
        partial(_evaluate_temperature, evaluator, temperature, device)
        for temperature in temperatures
    ]


def _evaluate_temperature(
    evaluator: SampleEvaluator, temperature: float, device: torch.device
) -> EvaluationResult:
    result = evaluator(temperature)
    evaluation = EvaluationResult()
    classifiers: dict[str, LabelClassifier] = {}
    if evaluator.uses_labels:
        classifiers = {
            "label_accuracy_bow": evaluator.naive_bayes_classifier,
            "label_accuracy": evaluator.get_lstm_classifier(device),
        }
    for name, classifier in classifiers.items():
        if not evaluation.withhold_if_near_chance(name, classifier):
            result.metrics[name] = classifier.compute_accuracy(result.samples)
    if temperature == evaluator.text_generator.temperature:
        _add_sample_metrics(evaluation, evaluator, result, classifiers)
    evaluation.details["curve"] = [{"temperature": temperature, **result.metrics}]
    return evaluation


def _add_sample_metrics(
    evaluation: EvaluationResult,
    evaluator: SampleEvaluator,
    result: TemperatureResult,
    classifiers: dict[str, LabelClassifier],
) -> None:
    """Add `result.metrics` with protocols, plus real-text baselines, novelty and diversity."""
    sample_count, real_sentences = evaluator.sample_count, evaluator.real_sentences
    if evaluator.uses_labels:
        condition_description = "for each label equally often"
        group_description = (
            f"{DISTINCT_GROUP_SIZE} for one label, "
            f"for the worst of {evaluator.diversity_label_count} labels"
        )
    else:
        condition_description = (
            "from the prior" if evaluator.from_prior else "for prompts from train"
        )
        group_description = f"{min(DISTINCT_GROUP_SIZE, sample_count)} at a time"
    text_generator = evaluator.text_generator

    def describe_samples(has_mixture: bool) -> str:
        sampling = text_generator.describe_sampling(result.temperature, has_mixture)
        unknowns = "tokenized into words" if text_generator.is_pretrained else "with no <unk>"
        return f"{sample_count} samples {sampling}, {unknowns}"

    sampling_description = describe_samples(has_mixture=True)
    sample_description = f"{describe_samples(not evaluator.from_prior)}, {condition_description}"
    evaluation.default_samples = GeneratedSamples(result.samples, sample_description)
    bleu_protocol = f"{BLEU_PROTOCOL}, on the corpus's tokens"
    reference_description = f"all {len(evaluator.references)} test sentences as references"
    kl_protocol = (
        f"KL(prompt || generated) over words, by LDA with {evaluator.conditions.topic_count} topics"
    )
    protocols = {
        "bleu": f"{bleu_protocol}; {reference_description}; {sample_description}",
        "self_bleu": f"{bleu_protocol}; among {len(real_sentences)} of {sample_description}",
        "bleu_f1": (
            "harmonic mean of BLEU and 1 - self-BLEU; "
            f"{reference_description}; {sample_description}"
        ),
        "distinct": (
            f"the share of distinct sentences among {group_description}; {sample_description}"
        ),
        "copied": (
            f"the share of training sentences among {group_description}; {sample_description}"
        ),
        "topic_kl": f"{kl_protocol}; prompts from test; {sampling_description}",
        "topic_kl_shuffled": (
            f"{kl_protocol}; each sample against another's prompt; {sampling_description}"
        ),
    }
    for name, classifier in classifiers.items():
        protocols[name] = f"by {classifier.description}; {sample_description}"

    for name, value in result.metrics.items():
        name_without_order = re.sub(r"_\d$", "", name)  # bleu_4 -> bleu
        evaluation.add_metric(name, value, protocols[name_without_order])
    evaluation.add_metric("temperature", result.temperature, "the default for sampling")

    real_description = (
        f"{len(real_sentences)} training sentences in place of samples, whose <unk> match nothing"
    )
    evaluation.add_metric(
        "real_self_bleu_4", evaluator.real_self_bleu, f"{bleu_protocol}; {real_description}"
    )
    real_bleu_protocol = f"{bleu_protocol}; {reference_description}; {real_description}"
    for order, value in compute_bleu(real_sentences, evaluator.references).items():
        evaluation.add_metric(f"real_bleu_{order}", value, real_bleu_protocol)

    novelty = compute_jaccard_distance(result.samples, evaluator.corpus.splits["train"])
    evaluation.add_metric("novelty", novelty, f"{NOVELTY_PROTOCOL}; {sample_description}")
    subset_size = min(sample_count, _DIVERSITY_SAMPLE_COUNT)
    subset = result.samples.take(select_evenly_spaced(sample_count, subset_size))
    evaluation.add_metric(
        "diversity",
        compute_jaccard_distance(subset),
        f"1 - the Jaccard similarity of word sets with the nearest of {len(subset)} "
        f"of {sample_description}",
    )
