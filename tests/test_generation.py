"""Segmentation of input texts, and streaming and long-text inference for every model family."""

import tarfile
from itertools import islice
from pathlib import Path

import numpy as np
import pytest
import torch

import tavae_dist
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.generation.text_encoder import TextEncoder
from tavae_dist.generation.text_generator import derive_batch_seeds, repeat_mixture
from tavae_dist.nn.decoding import SamplingConfig
from tavae_dist.nn.rng import BatchRng

ARCHIVE_PATH = Path(__file__).parent / "release/version_1/files.tar.xz"
BANKING, TRAVEL = "what is the balance of my bank account. ", "i need to book a flight. "


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """The exported models of the release fixtures, by family. They need no training."""
    directory = tmp_path_factory.mktemp("exports")
    with tarfile.open(ARCHIVE_PATH) as archive:
        archive.extractall(directory, filter="data")
    return {path.name: tavae_dist.load(path, device="cpu") for path in directory.glob("exports/*")}


def draw_noise(batch_seed):
    return tuple(BatchRng(4, batch_seed, torch.device("cpu")).sample_uniform().tolist())


def test_segments_keep_every_token(models):
    vocabulary = models["tavae"]._text_generator.vocabulary
    tokenizer = Tokenizer(lowercase=True, pretokenized=False)
    encoder = TextEncoder(tokenizer, vocabulary, max_length=8, longest_sentence=5)
    texts = ["Pay it. My bill is due.", "Pay my bill.\n\n\n" + "Card " * 11, "hello"]
    split = encoder.encode_segmented(texts)
    assert split.lengths.tolist() == [8, 4, 4, 4, 3, 1]
    assert split.document_offsets.tolist() == [0, 1, 5, 6]
    assert split.tokens.tolist() == vocabulary.encode(tokenizer(" ".join(texts)))


@pytest.mark.parametrize("family", ["tavae", "ctermgan", "lda"])
def test_inference_uses_words_after_max_length(family, models):
    texts = [BANKING * 10, TRAVEL * 200, BANKING * 10 + TRAVEL * 200]
    banking, travel, combined = models[family].infer(texts).topics
    assert np.abs(combined - travel).sum() < np.abs(combined - banking).sum() / 2


def test_lda_infers_topics_from_word_counts_of_whole_text(models):
    texts = [BANKING * 10 + TRAVEL * 10, (BANKING + TRAVEL).replace(".", "") * 10]
    np.testing.assert_allclose(*models["lda"].infer(texts).topics)


@pytest.mark.parametrize("family", ["tavae", "ctermgan"])
def test_like_accepts_text_whose_known_words_follow_max_length(family, models):
    assert len(models[family].generate(3, like="xyzzy " * 100 + TRAVEL)) == 3


@pytest.mark.parametrize("family", ["tavae", "ctermgan"])
@pytest.mark.parametrize("topic", [None, 1])
def test_stream_does_not_generate_ahead_or_disable_gradients(family, topic, models):
    stream = models[family].generate_stream(10_000_000, topic=topic)
    sentences = list(islice(stream, 512))
    assert torch.is_grad_enabled()
    assert sentences == models[family].generate(512, topic=topic, seed=stream.seed)


@pytest.mark.parametrize("family", ["tavae", "ctermgan"])
def test_stream_matches_generate_from_mixtures(family, models):
    generator = models[family]._text_generator
    mixture, config = np.eye(generator.topic_count)[1], SamplingConfig()
    first, second = map(
        generator.decode_to_text, generator.stream_sentences(530, mixture, 0, config)
    )
    expected = generator.generate_from_mixtures(repeat_mixture(mixture, 530), 0, config)
    assert first + second == generator.decode_to_text(expected)


def test_batches_of_consecutive_seeds_have_distinct_noise():
    starts = range(0, 5120, 512)
    noise = {draw_noise(x) for seed in range(20) for x in derive_batch_seeds(seed, starts)}
    assert len(noise) == 200


def test_batches_with_colliding_cpu_seeds_have_distinct_noise():
    seed, starts = 52, [1422848, 9124352]  # their derived seeds have the same low 32 bits
    assert draw_noise((seed, starts[0])) == draw_noise((seed, starts[1]))
    first, second = derive_batch_seeds(seed, starts)
    assert first == (seed, starts[0])
    assert draw_noise(first) != draw_noise(second)
