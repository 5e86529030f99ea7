"""The evaluation of a trained TA-VAE: latents, reconstruction, topics and style transfer."""

import itertools
from dataclasses import replace
from functools import partial

import numpy as np

from tavae_dist.data.corpus import NO_LABEL, Corpus, FloatArray, Split
from tavae_dist.evaluation.probe import evaluate_latent_classification
from tavae_dist.evaluation.result import EvaluationJob, EvaluationResult
from tavae_dist.evaluation.sample_evaluator import SampleEvaluator
from tavae_dist.evaluation.sample_jobs import build_sample_jobs
from tavae_dist.evaluation.steering import SteeringEvaluator
from tavae_dist.evaluation.topics import evaluate_topics
from tavae_dist.generation import latent_paths
from tavae_dist.generation.text_generator import encode_one_hot
from tavae_dist.metrics.coherence import DIVERSITY_WORD_COUNT
from tavae_dist.metrics.information import (
    ACTIVE_UNIT_VARIANCE_THRESHOLD,
    COLLAPSE_THRESHOLD_NATS,
    compute_mutual_information,
    count_active_units,
)
from tavae_dist.metrics.overlap import compute_overlap
from tavae_dist.models.tavae.generation import TavaeTextGenerator
from tavae_dist.models.tavae.likelihood import compute_pairwise_log_densities
from tavae_dist.nn.decoding import SamplingConfig
from tavae_dist.nn.token_batch import TokenBatch
from tavae_dist.storage.records import TraversalRecord

_MUTUAL_INFORMATION_SENTENCE_COUNT = 512
_MIN_TRAINING_SENTENCE_COUNT = 1000  # a smaller corpus causes a warning
_MAX_REPORTED_TOPIC_PAIRS = 5
_GREEDY_SAMPLING = SamplingConfig(temperature=0, suppress_special_tokens=True)


def build_evaluation_jobs(
    text_generator: TavaeTextGenerator, corpus: Corpus, sentence_count: int
) -> list[EvaluationJob]:
    """Return the evaluation jobs for the model's latents.

    `sentence_count` sizes the sampling, reconstruction and transfer jobs.
    """
    device = text_generator.device
    test_split = corpus.splits["test"]
    sample_evaluator = SampleEvaluator(
        text_generator, corpus, None, "test", sentence_count, from_prior=True
    )
    jobs: list[EvaluationJob] = []
    if text_generator.model.encoder:
        sources = test_split.subsample(sentence_count)
        compute_features = partial(_compute_probe_features, text_generator)
        jobs += [
            partial(_evaluate_latent_information, text_generator, test_split),
            partial(evaluate_latent_classification, corpus, compute_features, device),
            partial(_evaluate_reconstruction, text_generator, sources),
            partial(_generate_latent_traversals, text_generator, sources),
        ]
    if text_generator.model.topics:
        steering_evaluator = SteeringEvaluator(sample_evaluator, device)
        jobs += [
            partial(_evaluate_topic_quality, text_generator, corpus),
            steering_evaluator,
            partial(_evaluate_transfer, text_generator, steering_evaluator, sentence_count),
        ]
    # These are last, because only they need the evaluation LDA model, which a background worker
    # may still be fitting.
    return jobs + build_sample_jobs(sample_evaluator, device)


def estimate_mutual_information(
    text_generator: TavaeTextGenerator, split: Split
) -> dict[str, float]:
    """Return the mutual information, in nats, between the sentence and each latent.

    The keys are "s" for z_s and, if the model has topics, "t" for z_t.
    """
    subset = split.subsample(_MUTUAL_INFORMATION_SENTENCE_COUNT)
    padded_tokens = subset.to_padded_array(np.arange(len(subset)))
    batch = TokenBatch.from_padded_array(padded_tokens, text_generator.device)
    log_densities = compute_pairwise_log_densities(text_generator.model, batch, seed=[0])
    return {
        latent: compute_mutual_information(log_q.cpu().numpy())
        for latent, log_q in log_densities.items()
    }


def collect_quality_warnings(
    evaluation: EvaluationResult, training_sentence_count: int
) -> list[str]:
    """Return warnings of a small corpus, posterior collapse, weak steering and duplicate topics."""
    metrics = evaluation.metrics
    warnings = []
    if training_sentence_count < _MIN_TRAINING_SENTENCE_COUNT:
        warnings.append(
            f"{training_sentence_count} training sentences are too few to learn fluent text. "
            f"Use at least {_MIN_TRAINING_SENTENCE_COUNT}."
        )

    # With `free_nats`, the KL can be high although the posterior is equal for all sentences, so
    # the mutual information is checked too.
    if (
        "kl_s" in metrics
        and (nats := min(metrics["kl_s"], metrics["mi_s"])) < COLLAPSE_THRESHOLD_NATS
    ):
        warnings.append(
            f"z_s has collapsed: it encodes {max(0, nats):.2f} nats about its sentence. "
            "Increase model.free_nats, or decrease model.lambda_s."
        )

    topics = evaluation.details.get("topics", [])
    # The threshold is a third of the way from chance, 1 / topic_count, to 1.
    if topics and (recovery := metrics["topic_recovery"]) < (1 + 2 / len(topics)) / 3:
        is_collapsed = metrics["kl_t"] < COLLAPSE_THRESHOLD_NATS
        cause = "z_t has collapsed" if is_collapsed else "Topic steering is weak"
        warnings.append(
            f"{cause}: {recovery:.0%} of the samples are classified as the requested topic "
            "(topic_recovery)."
        )

    duplicate_pairs = [
        f"{first['id']} and {second['id']}"
        for first, second in itertools.combinations(topics, 2)
        if len(set(first["words"]) & set(second["words"])) > len(first["words"]) / 2
    ]
    if duplicate_pairs:
        pair_list = ", ".join(duplicate_pairs[:_MAX_REPORTED_TOPIC_PAIRS])
        if len(duplicate_pairs) > _MAX_REPORTED_TOPIC_PAIRS:
            pair_list += f" ({len(duplicate_pairs)} pairs in total)"
        warnings.append(
            f"These topics have more than half of their top words in common: {pair_list}."
        )
    return warnings


def _evaluate_topic_quality(text_generator: TavaeTextGenerator, corpus: Corpus) -> EvaluationResult:
    mixtures = text_generator.infer_mixtures(corpus.splits["test"])
    top_word_ids = text_generator.get_top_word_ids(DIVERSITY_WORD_COUNT)
    return evaluate_topics(top_word_ids, mixtures, corpus, "posterior means of z_t")


def _evaluate_latent_information(
    text_generator: TavaeTextGenerator, test_split: Split
) -> EvaluationResult:
    evaluation = EvaluationResult()
    z_s, _ = text_generator.infer_latents(test_split)
    evaluation.add_metric(
        "active_units",
        count_active_units(z_s),
        f"of z_s's {z_s.shape[1]} dimensions, those whose posterior mean has a "
        f"variance above {ACTIVE_UNIT_VARIANCE_THRESHOLD} over {len(test_split)} test sentences",
    )
    sentence_count = min(len(test_split), _MUTUAL_INFORMATION_SENTENCE_COUNT)
    for latent, nats in estimate_mutual_information(text_generator, test_split).items():
        evaluation.add_metric(
            f"mi_{latent}",
            nats,
            f"nats between z_{latent} and what its posterior is given; one draw for each of "
            f"{sentence_count} test sentences, so at most {np.log(sentence_count):.2f}",
        )
    return evaluation


def _compute_probe_features(
    text_generator: TavaeTextGenerator, split: Split
) -> dict[str, FloatArray]:
    """Return the inputs (sentence_count, feature_size) of the label probes, by metric name."""
    z_s, z_t = text_generator.infer_latents(split)
    features = {}
    if text_generator.model.topics:
        features = {"latent_accuracy_t": z_t, "latent_accuracy_s": z_s}
    return {**features, "latent_accuracy": np.hstack([z_s, z_t])}


def _evaluate_reconstruction(
    text_generator: TavaeTextGenerator, sources: Split
) -> EvaluationResult:
    """Compare `sources` with their reconstructions, and with a baseline that mismatches z_s."""
    z_s, z_t = text_generator.infer_latents(sources)
    outputs = _decode_greedily(text_generator, z_s, z_t)
    evaluation = _compute_source_overlap(
        "reconstruction", text_generator, outputs, sources, "from the posterior means"
    )
    outputs = _decode_greedily(text_generator, np.roll(z_s, 1, 0), z_t)
    baseline = _compute_source_overlap(
        "shuffled", text_generator, outputs, sources, "with another sentence's z_s"
    )
    evaluation.metrics |= baseline.metrics
    evaluation.protocols |= baseline.protocols
    return evaluation


def _generate_latent_traversals(
    text_generator: TavaeTextGenerator, sources: Split
) -> EvaluationResult:
    """Decode example paths through the latent space that start at the first of `sources`."""
    z_s, z_t = text_generator.infer_latents(sources)
    source_texts = text_generator.decode_to_text(sources)

    def decode_path(
        title: str, positions: FloatArray, path: latent_paths.Latents
    ) -> TraversalRecord:
        texts = text_generator.decode_to_text(_decode_greedily(text_generator, *path))
        rows = [[f"{position:g}", text] for position, text in zip(positions, texts, strict=True)]
        return {"title": title, "rows": [["From", source_texts[0]], *rows]}

    fractions = np.linspace(0, 1, 6)
    end_index = min(1, len(sources) - 1)
    endpoints = (z_s[[0, end_index]], z_t[[0, end_index]])
    path = latent_paths.interpolate_latents(endpoints, len(fractions))
    interpolation = decode_path("Interpolation", fractions, path)
    interpolation["rows"].append(["To", source_texts[end_index]])

    start_latents = (z_s[:1], z_t[:1])
    dimension = int(z_s.var(0).argmax())
    coordinate_values = np.linspace(-3, 3, 7)
    path = latent_paths.traverse_dimension(start_latents, dimension, coordinate_values)
    title = f"Traversal of z_s's most varied dimension, {dimension}"
    traversals = [interpolation, decode_path(title, coordinate_values, path)]

    if text_generator.topic_count:
        next_topic_id = (z_t[0].argmax() + 1) % text_generator.topic_count
        topic = text_generator.get_topics(word_count=5)[next_topic_id]
        path = latent_paths.interpolate_to_topic(start_latents, topic.id, len(fractions))
        traversals.append(decode_path(f"Traversal towards topic {topic}", fractions, path))
    return EvaluationResult(details={"journeys": traversals})  # their key in result.json


def _evaluate_transfer(
    text_generator: TavaeTextGenerator, steering_evaluator: SteeringEvaluator, sentence_count: int
) -> EvaluationResult:
    """Decode each test sentence's z_s with a one-hot z_t of another class, and score the output.

    The classes are the labels if the test split has any and topics can be matched with them, and
    otherwise the topics.
    """
    corpus = steering_evaluator.corpus
    topic_count = steering_evaluator.topic_count
    test_split = corpus.splits["test"]
    has_labels = steering_evaluator.has_labels and (test_split.labels != NO_LABEL).any()
    uses_labels = has_labels and steering_evaluator.can_match_labels
    sources = (test_split.filter_labeled() if uses_labels else test_split).subsample(sentence_count)
    z_s, z_t = text_generator.infer_latents(sources)
    topic_classes = steering_evaluator.topic_to_label if uses_labels else np.arange(topic_count)
    source_classes = sources.labels if uses_labels else z_t.argmax(1)

    rng = np.random.default_rng(0)
    has_class = topic_classes != NO_LABEL
    target_topics = np.array(
        [
            rng.choice(np.flatnonzero(has_class & (topic_classes != source_class)))
            for source_class in source_classes
        ]
    )
    sampling_config = text_generator.apply_sampling_defaults(_GREEDY_SAMPLING, has_mixture=True)
    target_z_t = encode_one_hot(target_topics, topic_count)
    outputs = text_generator.decode_latents(z_s, target_z_t, 0, sampling_config)

    target_description = "the topic of another label" if uses_labels else "another topic"
    latent_description = f"with z_t set to {target_description}"
    if text_generator.strength:
        latent_description += f", at strength {text_generator.strength:g}"
    evaluation = _compute_source_overlap(
        "transfer", text_generator, outputs, sources, latent_description
    )
    if has_labels:
        classifier = steering_evaluator.lstm_classifier
        if evaluation.withhold_if_near_chance(
            "transfer_accuracy", classifier, steering_evaluator.bag_classifier
        ):
            return evaluation
        classifier_description = classifier.description
        accuracy = classifier.compute_accuracy(
            replace(outputs, labels=topic_classes[target_topics])
        )
    else:
        classifier_description = "topic_recovery's classifier"
        accuracy = float(np.mean(steering_evaluator.topic_classifier(outputs) == target_topics))
    evaluation.add_metric(
        "transfer_accuracy",
        accuracy,
        f"by {classifier_description}; {len(sources)} test sentences, "
        f"decoded greedily {latent_description}",
    )
    return evaluation


def _decode_greedily(text_generator: TavaeTextGenerator, z_s: FloatArray, z_t: FloatArray) -> Split:
    return text_generator.decode_latents(z_s, z_t, seed=0, sampling_config=_GREEDY_SAMPLING)


def _compute_source_overlap(
    metric_prefix: str,
    text_generator: TavaeTextGenerator,
    outputs: Split,
    sources: Split,
    latent_description: str,
) -> EvaluationResult:
    """Compute the overlap metrics between each of `outputs` and its source sentence."""
    overlap = compute_overlap(
        text_generator.codec.join_words(outputs), text_generator.codec.join_words(sources)
    )
    protocol = f"against {len(sources)} test sentences, decoded greedily {latent_description}"
    if size := text_generator.default_no_repeat_ngram:
        protocol += f", without repeated {size}-grams"
    evaluation = EvaluationResult()
    for name, (value, signature) in overlap.items():
        evaluation.add_metric(f"{metric_prefix}_{name}", value, f"{signature}; {protocol}")
    return evaluation
