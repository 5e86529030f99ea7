"""The pretrained decoder and its codec, against transformers' own calculations."""

import json
import math
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from tiny_language_model import CONTEXT_LENGTH, END_OF_TEXT, write_tiny_language_model
from transformers import AutoModelForCausalLM, AutoTokenizer, Gemma2Config

from tavae_dist.config.decoder import DecoderConfig
from tavae_dist.data.corpus import Split
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.data.vocabulary import END, SPECIAL_TOKENS, START, UNKNOWN, Vocabulary
from tavae_dist.errors import InputError
from tavae_dist.generation.codec import SubwordCodec
from tavae_dist.generation.text_encoder import TextEncoder
from tavae_dist.metrics.diversity import build_sentence_keys
from tavae_dist.nn.language_model import merge_lora_adapters
from tavae_dist.nn.pretrained_decoder import SUBWORD_OFFSET, PretrainedDecoder
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.sampled_softmax import StratifiedCandidateSampler

VOCABULARY = Vocabulary([*SPECIAL_TOKENS, "my", "card", "flight", "book", "?"], [5, 6, 7])


@pytest.fixture(scope="module", params=["gpt2", "llama"])
def model_directory(request, tmp_path_factory):
    return write_tiny_language_model(tmp_path_factory.mktemp("model"), request.param)


@pytest.fixture(scope="module")
def codec(model_directory):
    return SubwordCodec(VOCABULARY, build_decoder(model_directory), Tokenizer(True, False))


def build_decoder(directory, latent_size=2, topic_count=3, seed=0, **settings):
    torch.manual_seed(seed)
    config = DecoderConfig(name="", family="", pretrained=str(directory), **settings)
    return PretrainedDecoder(directory, config, latent_size, topic_count)


def build_split(texts):
    words = Split.from_sentences([np.array([UNKNOWN])] * len(texts))
    return Split(words.tokens, words.offsets, words.labels, texts=np.array(texts, object))


def randomize_trainable_parameters(decoder):
    for parameter in decoder.parameters():
        if parameter.requires_grad:
            parameter.data += 0.1 * torch.randn_like(parameter)
    return decoder


@torch.no_grad()
def compute_logits(decoder, token_ids, z):
    hidden = decoder(decoder.embedding(token_ids), z)
    features = decoder.compute_output_features(
        hidden.flatten(0, 1), z.repeat_interleave(token_ids.size(1), 0)
    )
    return decoder.output(features).unflatten(0, token_ids.shape)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_untrained_decoder_without_latents_is_the_language_model(model_directory, lora_rank):
    decoder = build_decoder(model_directory, 0, 0, lora_rank=lora_rank).train()
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    subword_ids = tokenizer(" Book my flight!", add_special_tokens=False).input_ids
    reference = AutoModelForCausalLM.from_pretrained(model_directory)
    expected = reference(torch.tensor([[tokenizer.bos_token_id, *subword_ids]])).logits[0]

    token_ids = torch.tensor([[START, *(index + SUBWORD_OFFSET for index in subword_ids)]])
    logits = compute_logits(decoder, token_ids, torch.empty(1, 0))[0]

    ordinary_ids = torch.tensor(sorted(set(range(600)) - set(tokenizer.all_special_ids)))
    torch.testing.assert_close(logits[:, ordinary_ids + SUBWORD_OFFSET], expected[:, ordinary_ids])
    torch.testing.assert_close(logits[:, END], expected[:, tokenizer.eos_token_id])
    assert (logits.softmax(1) > 0).sum(1).tolist() == [len(ordinary_ids) + 1] * len(logits)


@pytest.mark.parametrize("lora_rank", [0, 2])
def test_state_dict_has_each_trained_tensor_once_and_restores_the_decoder(
    model_directory, lora_rank
):
    decoder = randomize_trainable_parameters(build_decoder(model_directory, lora_rank=lora_rank))
    decoder.set_max_sequence_length(17)
    state = torch.nn.Sequential(decoder).state_dict()
    trained_count = sum(x.numel() for x in decoder.parameters() if x.requires_grad)
    assert sum(x.numel() for x in state.values()) == trained_count + 1

    restored = build_decoder(model_directory, seed=1, lora_rank=lora_rank)
    torch.nn.Sequential(restored).load_state_dict(state)
    token_ids, z = torch.randint(10, 600, (2, 5)), torch.rand(2, 5)
    expected = compute_logits(decoder, token_ids, z)
    assert torch.equal(compute_logits(restored, token_ids, z), expected)
    assert restored.max_sequence_length == 17
    merge_lora_adapters(restored)
    torch.testing.assert_close(compute_logits(restored, token_ids, z), expected)

    del state["0.conditioning.topic_inputs"]
    with pytest.raises(RuntimeError, match="topic_inputs"):
        torch.nn.Sequential(restored).load_state_dict(state)


def test_initial_topics_favor_their_own_subwords_and_start_with_their_name(model_directory):
    decoder = build_decoder(model_directory, 0, 2)
    codec = SubwordCodec(VOCABULARY, decoder, Tokenizer(True, False))
    sequences = codec.encode_split(build_split(["my card", "my flight"]))
    codec.fit_decoder(sequences, np.eye(2), ["bank", "7"])

    (bank, card, flight) = (ids[0] for ids in codec.encode_texts(["bank", "card", "flight"]))
    shifts = decoder.conditioning.topic_outputs @ decoder.output.weight[[card, flight]].T
    assert shifts[0, 0] > 0 > shifts[0, 1]
    assert shifts[1, 1] > 0 > shifts[1, 0]
    inputs = decoder.conditioning.insert_prefix(torch.zeros(2, 1, 16), torch.eye(2))
    torch.testing.assert_close(inputs[:, 1], decoder.embedding.weight[[bank, flight]])
    assert decoder.max_sequence_length == sequences.lengths.max() + 1


@given(st.lists(st.text(min_size=1, max_size=20) | st.just(END_OF_TEXT), min_size=1, max_size=4))
def test_texts_survive_encoding_and_decoding_as_single_lines(codec, texts):
    decoded = codec.decode_split(codec.encode_split(build_split(texts)))
    assert decoded.texts.tolist() == [" ".join(text.split()) for text in texts]
    assert decoded.lengths.min() > 0


def test_decoded_sentences_have_the_corpus_word_ids(codec):
    decoded = codec.decode_split(codec.encode_split(build_split(["Book MY zebra?"])))
    assert VOCABULARY.decode(decoded.tokens) == "book my <unk> ?"


def test_subwords_map_to_the_words_that_they_spell(codec):
    word_ids = codec.map_tokens_to_words()
    (card,), (my,) = codec.encode_texts(["card", "my"])
    assert VOCABULARY.decode(word_ids[[card, my, END]]) == "card my <unk>"


def test_long_text_is_truncated_to_the_context(codec):
    sequences = codec.encode_split(build_split(["é" * 500]))
    token_ids = torch.from_numpy(sequences.to_padded_array(np.arange(1)))[:, :-1]
    assert token_ids.size(1) + codec.decoder.conditioning.prefix_length == CONTEXT_LENGTH
    assert compute_logits(codec.decoder, token_ids, torch.rand(1, 5)).isfinite().all()


def test_uniform_perplexity_is_per_word(codec):
    sentences = build_split(["qqq"])  # one word, and four subwords with the space
    assert len(codec.encode_split(sentences).tokens) == 4
    assert math.isclose(codec.compute_uniform_perplexity(sentences), 604 ** (5 / 2))


def test_frequent_subwords_are_always_candidates_of_the_sampled_softmax():
    sampler = StratifiedCandidateSampler(1000, 100)
    sampler.sort_by_frequency(np.array([900, 900, 500]))
    for seed in range(5):
        candidates = sampler.sample_candidates(BatchRng(1, [seed], torch.device("cpu")))
        assert candidates.token_ids[:6].tolist() == [0, 1, 2, 3, 900, 500]
        assert candidates.token_to_stratum[candidates.token_ids].tolist() == list(range(100))


def test_model_that_caps_its_logits_is_rejected(tmp_path):
    write_tiny_language_model(tmp_path)
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "head_dim": 4}
    config = Gemma2Config(vocab_size=600, final_logit_softcapping=0.05, **sizes)
    AutoModelForCausalLM.from_config(config).save_pretrained(tmp_path)
    with pytest.raises(InputError, match="outside of its output layer"):
        build_decoder(tmp_path)


def test_model_with_missing_weights_is_rejected(tmp_path):
    config_file = write_tiny_language_model(tmp_path) / "config.json"
    config_file.write_text(json.dumps({**json.loads(config_file.read_text()), "n_layer": 3}))
    with pytest.raises(InputError, match="not a complete causal language model"):
        build_decoder(tmp_path)


def test_non_latin_vocabulary_is_detected(codec):
    russian_vocabulary = Vocabulary([*SPECIAL_TOKENS, "мама", "и"], [])
    assert replace(codec, vocabulary=russian_vocabulary).splits_most_words
    assert not codec.splits_most_words


def test_metrics_compare_words_as_tokenized_and_distinguish_unknown_ones(codec):
    sentences = build_split(["To Oslo?", "to oslo ?", "To Tulsa?"])
    assert codec.join_words(sentences) == ["to oslo ?", "to oslo ?", "to tulsa ?"]
    first, second, third = build_sentence_keys(sentences)
    assert first == second != third


def test_segments_of_a_long_text_keep_their_own_text():
    encoder = TextEncoder(Tokenizer(True, False), VOCABULARY, 4, 3, keeps_texts=True)
    segments = encoder.encode_segmented(["My  card?", "Book my Flight, now please. Why?"])
    assert segments.texts.tolist() == ["My card?", "Book my Flight", ", now", "please.", "Why?"]
    assert segments.lengths.tolist() == [3, 3, 2, 2, 2]
