"""CTERM-GAN's training plan, perplexity and selection of the sampling temperature."""

import itertools

import numpy as np
import pytest
import torch
from support import TINY_GAN

from tavae_dist.config.overrides import parse_overrides
from tavae_dist.data.corpus import Split
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.evaluation.sample_evaluator import SampleEvaluator
from tavae_dist.models.ctermgan.evaluation import compute_perplexities
from tavae_dist.models.ctermgan.temperature import select_temperature
from tavae_dist.runner.define import define_run
from tavae_dist.runner.train import build_task

DIST_CONTEXT = DistributedContext(torch.device("cpu"))


@pytest.fixture
def build_tiny_task(tmp_path):
    def build_with_overrides(*overrides):
        arguments = [*TINY_GAN, "data=cr", f"output={tmp_path}", *overrides]
        return build_task(define_run(parse_overrides(arguments)), DIST_CONTEXT)

    return build_with_overrides


@pytest.mark.parametrize(
    ("model", "expected_phases"),
    [
        ("ctermgan", ["generator", "semantic", "adversarial"]),
        ("ctermgan_mle", ["generator", "semantic"]),
        ("relgan", ["generator", "adversarial"]),
        ("conditioned_lstm", ["generator"]),
    ],
)
def test_phases_depend_on_model_and_not_on_recipe(model, expected_phases, tmp_path):
    for recipe in ("paper", "quick", "tuned"):
        run = define_run({"model": model, "recipe": recipe, "data": "cr", "output": tmp_path})
        plan = build_task(run, DIST_CONTEXT).build_plan()
        assert [phase.name for phase in plan.phases] == expected_phases


def test_paper_recipe_has_published_updates_and_temperature_schedule(tmp_path):
    run = define_run({"model": "ctermgan", "recipe": "paper", "data": "cr", "output": tmp_path})
    generator, semantic, adversarial = build_task(run, DIST_CONTEXT).build_plan().phases
    assert semantic.step_count == 2 * generator.step_count
    assert adversarial.step_count == 5000
    group_names = [update.group_name for update in adversarial.updates]
    assert group_names == 2 * ["generator"] + 3 * ["discriminators"]
    inverse_temperatures = [
        adversarial.get_schedule_values(step)["inverse_temperature"] for step in (0, 2500, 5000)
    ]
    assert inverse_temperatures == pytest.approx([1, 1000**0.5, 1000])


def test_automatic_topic_count_maximizes_c_v(build_tiny_task):
    task = build_tiny_task("model.condition=topics", "model.topics=auto")
    conditions = task.condition_provider.conditions
    assert len(set(conditions.coherence.values())) == 5
    assert conditions.coherence[str(conditions.topic_count)] == max(conditions.coherence.values())


def test_ppl_marginalizes_the_label(build_tiny_task):
    task = build_tiny_task()
    split = task.corpus.splits["test"]
    padded_tokens = split.to_padded_array(np.arange(len(split)))
    conditional_log_likelihoods = [
        task.text_generator.compute_log_likelihoods(padded_tokens, np.eye(2)[[label] * len(split)])
        for label in (0, 1)
    ]
    label_probs = task.condition_provider.conditions.example_probabilities
    log_likelihoods = np.log(label_probs @ np.exp(conditional_log_likelihoods))
    expected = np.exp(-np.sum(log_likelihoods) / (len(split.tokens) + len(split)))
    perplexities = compute_perplexities(
        task.text_generator, task.condition_provider, split, DIST_CONTEXT, prior_mixture_count=1
    )
    assert perplexities["ppl"].value == pytest.approx(expected, rel=1e-5)


class StubTextGenerator:
    """A generator that cycles through the sentences of `get_sentences(label, temperature)`."""

    def __init__(self, get_sentences):
        self.get_sentences = get_sentences

    def generate_from_mixtures(self, mixtures, seed, sampling_config):
        iterators = [
            itertools.cycle(self.get_sentences(label, sampling_config.temperature))
            for label in (0, 1)
        ]
        return Split.from_sentences([next(iterators[label]) for label in mixtures.argmax(1)])


def build_stub_evaluator(task, get_sentences, sample_count):
    conditions = task.condition_provider.conditions
    return SampleEvaluator(
        StubTextGenerator(get_sentences), task.corpus, conditions, "valid", sample_count
    )


def get_labeled_sentences(split, label):
    return [split.get_sentence(index) for index in np.flatnonzero(split.labels == label)]


def test_selection_score_requires_quality_diversity_and_control(build_tiny_task):
    task = build_tiny_task("data.valid_share=0.2", "data.test_share=0.3")
    train, valid, test = (
        [get_labeled_sentences(task.corpus.splits[name], label) for label in (0, 1)]
        for name in ("train", "valid", "test")
    )
    rng = np.random.default_rng(0)

    def compute_selection_score(get_sentences):
        sample_evaluator = build_stub_evaluator(task, get_sentences, sample_count=200)
        return select_temperature(sample_evaluator, task.model.config).selection_score

    real_text_score = compute_selection_score(lambda label, _: test[label])
    shuffled_words_score = compute_selection_score(
        lambda label, _: [rng.permutation(x) for x in test[label]]
    )
    ignored_label_score = compute_selection_score(
        lambda label, _: (test[0] + test[1])[label::2][::-1]
    )
    assert real_text_score > 1.3 * shuffled_words_score > 0
    assert real_text_score > 5 * ignored_label_score > 0

    # Mode collapse: one sentence with a perfect BLEU, copies of the training split, repetition for
    # one label, and repetition that only a temperature above 1 conceals.
    assert compute_selection_score(lambda label, _: valid[label][:1]) is None
    assert compute_selection_score(lambda label, _: train[label]) is None
    assert compute_selection_score(lambda label, _: test[label][: 999 if label else 5]) is None
    assert (
        compute_selection_score(
            lambda label, temperature: test[label][: 999 if temperature > 1 else 5]
        )
        is None
    )


def test_distinct_fraction_uses_100_samples_for_any_sample_count(build_tiny_task):
    task = build_tiny_task()
    sentences = [task.corpus.splits["test"].get_sentence(index) for index in range(13)]
    sample_evaluator = build_stub_evaluator(task, lambda label, _: sentences, sample_count=14)
    assert sample_evaluator(1.0).metrics["distinct"] == 0.13


def test_selected_temperature_is_the_lowest_with_diverse_samples(build_tiny_task):
    task = build_tiny_task("data.test_share=0.3")

    def get_sentences(label, temperature):
        sentences = get_labeled_sentences(task.corpus.splits["test"], label)
        if temperature < 0.7:  # too few distinct sentences
            return [np.concatenate([sentence[:6], sentence[:6]]) for sentence in sentences[:20]]
        if temperature < 0.72:
            return sentences
        return [sentence[::-1] for sentence in sentences]  # a lower BLEU

    sample_evaluator = build_stub_evaluator(task, get_sentences, sample_count=200)
    assert select_temperature(sample_evaluator, task.model.config).result.temperature == 0.7
