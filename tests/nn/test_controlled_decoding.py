"""`generate_tokens` with every decoder, against teacher-forced passes over whole sentences."""

import math
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from reference_ctermgan import LABELS, build_small_ctermgan, compute_reference_log_probs
from reference_tavae import CPU, build_small_tavae
from tiny_language_model import write_tiny_language_model

from tavae_dist.config.decoder import DecoderConfig
from tavae_dist.data.corpus import Split
from tavae_dist.data.vocabulary import END, START, UNKNOWN
from tavae_dist.nn.controlled_decoding import generate_tokens
from tavae_dist.nn.decoding import EOS_CHECK_INTERVAL, SamplingConfig
from tavae_dist.nn.pretrained_decoder import PretrainedDecoder
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.token_batch import PaddedTokenBatch, TokenBatch

BATCH_SIZE = 8
TOPIC_COUNT = 3
PROMPT = (20, UNKNOWN, 9, 20)


@dataclass(frozen=True)
class RecordingConfig(SamplingConfig):
    """Records the log-probabilities (active_row_count, vocabulary_size) at each position."""

    log_probs: list = field(default_factory=list)

    def select_tokens(self, logits, uniform, is_first_position):
        self.log_probs.append(logits.log_softmax(1))
        return super().select_tokens(logits, uniform, is_first_position)


@dataclass
class DecoderCase:
    decoder: torch.nn.Module
    conditions: torch.Tensor
    # Maps token ids and one condition to the log-probabilities after each prefix, from the empty.
    compute_log_probs: Callable

    def generate(self, config, seed=0, use_padded_layout=False):
        """Return the generated token ids of each row, including END."""
        rng = BatchRng(BATCH_SIZE, [seed], CPU, use_padded_layout=use_padded_layout)
        batch = generate_tokens(self.decoder, self.conditions, rng, config)
        assert isinstance(batch, PaddedTokenBatch) == use_padded_layout
        rows = zip(batch.tokens.tolist(), batch.lengths.tolist(), strict=True)
        return [tokens[1 : 1 + length] for tokens, length in rows]


def compute_decoder_log_probs(decoder, embedding, token_ids, z):
    hidden = decoder(embedding(torch.tensor([[START, *token_ids]])), z[None])[0]
    features = decoder.compute_output_features(hidden, z.expand(len(hidden), -1))
    return decoder.output(features).log_softmax(1)


def compute_ctermgan_log_probs(generator, token_ids, mixture):
    padded_tokens = Split.from_sentences([np.array(token_ids, int)]).to_padded_array(np.arange(1))
    batch = TokenBatch.from_padded_array(padded_tokens, CPU)
    return compute_reference_log_probs(generator, batch, mixture[None])


@pytest.fixture(scope="module", params=["tavae", "memory", "lstm", "gpt2", "llama"])
def case(request, tmp_path_factory):
    latent_size = 4
    if request.param == "tavae":
        decoder = build_small_tavae(topic_bias=True)
        reference = partial(compute_decoder_log_probs, decoder.decoder, decoder.embedding)
    elif request.param in ("memory", "lstm"):
        latent_size = 0
        decoder = build_small_ctermgan(LABELS, core=request.param).generator
        reference = partial(compute_ctermgan_log_probs, decoder)
    else:
        directory = write_tiny_language_model(tmp_path_factory.mktemp("model"), request.param)
        config = DecoderConfig(name="", family="", pretrained=str(directory), lora_rank=2)
        torch.manual_seed(0)
        decoder = PretrainedDecoder(directory, config, latent_size, TOPIC_COUNT)
        decoder.set_max_sequence_length(10)
        decoder.topic_count = TOPIC_COUNT  # as the model that contains it has
        decoder.output.weight.data *= 5
        reference = partial(compute_decoder_log_probs, decoder, decoder.embedding)
    torch.manual_seed(1)
    for parameter in decoder.parameters():
        if parameter.requires_grad:  # some of the initial values disable the condition
            parameter.data += 0.2 * torch.randn_like(parameter)
    mixtures = (3 * torch.randn(BATCH_SIZE, TOPIC_COUNT)).softmax(1)
    conditions = torch.cat([torch.randn(BATCH_SIZE, latent_size), mixtures], 1)
    conditions = conditions.to(decoder.output.weight)
    decoder.eval().requires_grad_(False)
    # END gets a probability of about 0.2, so that the sentences end at different positions.
    end_log_prob = torch.stack([reference(PROMPT, z)[:, END] for z in conditions]).mean()
    decoder.output.bias[END] += math.log(0.25) - end_log_prob
    return DecoderCase(decoder, conditions, reference)


@pytest.mark.parametrize("repetition_penalty", [1, 3])
@pytest.mark.parametrize("prompt", [(), PROMPT], ids=["no prompt", "prompt"])
@pytest.mark.parametrize("strength", [0, 1.5])
def test_distributions_in_a_shrinking_batch_match_teacher_forcing(
    case, strength, prompt, repetition_penalty
):
    config = RecordingConfig(
        strength=strength, prompt=prompt, repetition_penalty=repetition_penalty
    )
    sentences = case.generate(config)
    assert len({len(log_probs) for log_probs in config.log_probs}) > 2

    for row, (sentence, condition) in enumerate(zip(sentences, case.conditions, strict=True)):
        complement = condition.clone()
        complement[-TOPIC_COUNT:] = (1 - condition[-TOPIC_COUNT:]) / 2
        token_ids = [*prompt, *sentence[:-1]]
        log_probs = case.compute_log_probs(token_ids, condition)[len(prompt) :]
        log_ratios = log_probs - case.compute_log_probs(token_ids, complement)[len(prompt) :]
        assert log_ratios.abs().max() > 1e-3
        for position, expected in enumerate(log_probs):
            prefix_log_ratio = sum(log_ratios[index, sentence[index]] for index in range(position))
            odds = ((prefix_log_ratio + log_ratios[position]) / 4).exp()
            expected += strength * (odds / (1 + odds)).log()
            for token_id in {START, *prompt, *sentence[:position]}:
                expected[token_id] -= math.log(repetition_penalty)
            active_row = sum(len(other) > position for other in sentences[:row])
            actual = config.log_probs[position][active_row]
            torch.testing.assert_close(actual, expected.log_softmax(0), rtol=1e-5, atol=1e-4)


@settings(max_examples=15)
@given(
    size=st.integers(1, 4),
    prompt=st.lists(st.integers(4, 6), max_size=5).map(tuple),
    temperature=st.sampled_from([0, 0.1, 1]),
    strength=st.sampled_from([0, 2]),
    seed=st.integers(0, 99),
)
def test_no_generated_ngram_repeats_an_earlier_one(case, size, prompt, temperature, strength, seed):
    config = SamplingConfig(
        temperature,
        suppress_special_tokens=True,
        strength=strength,
        prompt=prompt,
        min_tokens=10,
        max_tokens=16,
        no_repeat_ngram=size,
    )
    for sentence in case.generate(config, seed):
        token_ids = [*prompt, *sentence]
        ngrams = [token_ids[end - size : end] for end in range(size, len(token_ids) + 1)]
        for index in range(max(0, len(prompt) - size + 1), len(ngrams)):
            assert ngrams[index] not in ngrams[:index]


@pytest.mark.parametrize("size", [1, 2, 3])
def test_only_the_tokens_that_would_repeat_an_ngram_are_excluded(case, size):
    config = RecordingConfig(prompt=(5, 6, 7, 8, 6, 9, 5, 6), max_tokens=1, no_repeat_ngram=size)
    case.generate(config)
    excluded_ids = {1: [START, 5, 6, 7, 8, 9], 2: [7, 9], 3: [7]}[size]
    for log_probs in config.log_probs[0]:
        assert (log_probs < -1e6).nonzero()[:, 0].tolist() == excluded_ids


@pytest.mark.parametrize("prompt", [(), PROMPT], ids=["no prompt", "prompt"])
def test_length_limits_count_the_tokens_after_the_prompt(case, prompt):
    def generate_lengths(**limits):
        config = SamplingConfig(prompt=prompt, **limits)
        sentences = [x for seed in range(4) for x in case.generate(config, seed)]
        return {len(sentence) - sentence.count(END) for sentence in sentences}

    assert generate_lengths(min_tokens=3, max_tokens=5) == {3, 4, 5}
    assert generate_lengths(min_tokens=14, max_tokens=14) == {14}
    assert max(generate_lengths()) <= case.decoder.max_sequence_length == 10
    lengths = generate_lengths(min_tokens=14)
    assert 14 == min(lengths) < max(lengths) <= 24


def test_padded_layout_and_delayed_end_checks_give_the_same_sentences(case, monkeypatch):
    config = SamplingConfig(
        top_p=0.9,
        suppress_special_tokens=True,
        strength=1,
        prompt=PROMPT,
        min_tokens=2,
        repetition_penalty=1.5,
        no_repeat_ngram=2,
    )
    expected = case.generate(config)
    assert len(set(map(len, expected))) > 1
    assert case.generate(config, use_padded_layout=True) == expected
    monkeypatch.setitem(EOS_CHECK_INTERVAL, "cpu", 3)  # as on a GPU
    assert case.generate(config) == expected
