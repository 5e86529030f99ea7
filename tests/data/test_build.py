"""Tokenization, the construction of splits and vocabularies, and batch sampling."""

from collections import Counter
from hashlib import blake2b

import numpy as np
import pytest
from hypothesis import example, given
from hypothesis import strategies as st
from support import read_clinc_rows

from tavae_dist.data.batches import TrainingBatchSampler, build_evaluation_batches
from tavae_dist.data.prepare.build import build_corpus
from tavae_dist.data.prepare.stream import build_token_stream
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.data.vocabulary import SPECIAL_TOKENS, UNKNOWN
from tavae_dist.runner.compose import compose_run

SENTENCES = [text.split() for text, _ in read_clinc_rows(every=50)]
tokenize = Tokenizer(lowercase=True, pretokenized=False)


def compose_data_config(**data_settings):
    """Return the settings of a user's corpus, whose tokens are already separated by spaces."""
    settings = {"pretokenized": True, "preparation_version": 2, **data_settings}
    return compose_run({f"data.{key}": value for key, value in settings.items()}).data


def build_test_corpus(records, **data_settings):
    """Build a corpus from `records`, which are tuples of a word list, a label and a split name."""
    config = compose_data_config(**data_settings)
    documents = [([" ".join(words)], label, split_name) for words, label, split_name in records]
    return build_corpus(documents, config)


def decode_split(corpus, split_name):
    split = corpus.splits[split_name]
    return [corpus.vocabulary.decode(split.get_sentence(index)) for index in range(len(split))]


def sample_epoch(sampler, epoch):
    """Return the sentence indices of `epoch`, of shape (steps_per_epoch, batch_size)."""
    steps = range(epoch * sampler.steps_per_epoch, (epoch + 1) * sampler.steps_per_epoch)
    return np.array([sampler(step) for step in steps])


def test_tokenizer_follows_penn_treebank_conventions():
    expected = "she ca n't pay $ 3.50 , it 's <unk> ( well-known ) . हिन्दी 你好"
    assert tokenize("She can’t pay $3.50, it's <unk> (well-known). हिन्दी 你好") == expected.split()
    assert tokenize(expected) == expected.split()


def test_typographic_punctuation_is_normalized_to_ascii():
    assert tokenize("“A” \u2013 ‘b’, e\u2011mail") == tokenize("\"A\" - 'b', e-mail")


def test_detokenize_restores_original_spacing():
    text = "she can't pay $3.50, it's (well-known) 5%. 你好"
    assert tokenize.detokenize(" ".join(tokenize(text))) == text


@given(st.lists(st.sampled_from([*".,'($)%:a5你", "n't", "'s", "it's", "o'clock"]), max_size=8))
@example(["a", "n't", "n't"])
def test_tokens_survive_detokenize_round_trip(substrings):
    tokens = tokenize(" ".join(substrings))
    assert tokenize(tokenize.detokenize(" ".join(tokens))) == tokens


@given(st.text())
def test_tokens_contain_no_whitespace_or_control_characters(text):
    for token in tokenize(text):
        assert token.split() == [token]
        assert min(token) > " "


EDGE_CASE_STRINGS = [*"aΣ'.1 \t\n\x1c\xa0\u200b\u0301¨你\ud83d", "n't", "\x1b[1m", "<unk>"]
EDGE_CASE_STRINGS += ["&amp;", "<br />", "Ã©", "@", "#", "www.", "น้ำ"]
CONFIG = compose_data_config(max_length=4, split_seed=7, pretokenized=False)
TEXTS = st.lists(st.sampled_from(EDGE_CASE_STRINGS)).map("".join)


@given(st.lists(st.lists(TEXTS, max_size=3), max_size=5))
def test_token_stream_matches_tokenizing_each_text_separately(documents):
    stream = build_token_stream([(texts, None, "train") for texts in documents], CONFIG)
    tokenized_documents = [
        [words for text in texts if (words := tokenize(text))] for texts in documents
    ]
    sentences = [words[:4] for document in tokenized_documents for words in document]
    expected_words = [word for words in sentences for word in words]
    assert [stream.words[word_id] for word_id in stream.tokens] == expected_words
    assert stream.lengths.tolist() == list(map(len, sentences))
    assert stream.is_document_start.tolist() == [
        index == 0 for document in tokenized_documents for index in range(len(document))
    ]
    digests = [
        blake2b(" ".join(words).encode(), digest_size=8, salt=b"\0\0\0\7").digest()
        for words in sentences
    ]
    assert stream.hashes.tobytes() == b"".join(digests)


def test_vocabulary_depends_only_on_train_split():
    held_out = [(["zebra", "zebra", "my"], None, split) for split in ("valid", "test")]
    corpus = build_test_corpus([*((words, None, "train") for words in SENTENCES), *held_out])
    counts = Counter(word for words in SENTENCES for word in words)
    expected = {word for word, count in counts.items() if count >= 2}
    assert set(corpus.vocabulary.words[4:]) == expected
    assert decode_split(corpus, "test") == ["<unk> <unk> my"]


def test_topic_words_pass_frequency_and_stop_word_filters(tmp_path):
    stop_words_path = tmp_path / "stop.txt"
    stop_words_path.write_text("What")
    records = [(words, None, split) for words in SENTENCES for split in ("train", "valid", "test")]
    vocabulary = build_test_corpus(
        records, stopwords=stop_words_path, topic_min_documents=4, topic_drop_top=0.01
    ).vocabulary
    document_counts = Counter(word for words in SENTENCES for word in set(words))
    most_frequent_words = vocabulary.words[4 : 4 + round(0.01 * len(vocabulary))]
    expected = {word for word, count in document_counts.items() if count >= 4 and word[0].isalpha()}
    expected -= {"what", *most_frequent_words}
    assert {vocabulary.words[word_id] for word_id in vocabulary.topic_word_ids} == expected


@given(st.integers(0, 2**32 - 1), st.lists(st.integers(0, 99), max_size=60))
def test_generated_splits_are_disjoint_and_complete(seed, duplicate_indices):
    indices = [*range(100), *duplicate_indices]
    records = [(SENTENCES[index], f"{index:03}", "train") for index in indices]
    corpus = build_test_corpus(records, split_seed=seed)
    train, valid, test = (split.labels.tolist() for split in corpus.splits.values())
    assert sorted(train + valid + test) == sorted(indices)
    assert [len(set(labels)) for labels in (train, valid, test)] == [80, 10, 10]


@given(st.integers(0, 99), st.lists(st.integers(1, 6), min_size=30, max_size=40))
def test_all_sentences_of_a_document_are_in_one_split(seed, sentence_counts):
    sentences = iter(SENTENCES)
    documents = [[next(sentences) for _ in range(count)] for count in sentence_counts]
    records = [
        (list(map(" ".join, document)), f"{index:02}", "train")
        for index, document in enumerate(documents)
    ]
    corpus = build_corpus(records, compose_data_config(split_seed=seed))
    merged_splits = [split.merge_into_documents() for split in corpus.splits.values()]
    labels_and_lengths = [
        pair for split in merged_splits for pair in zip(split.labels, split.lengths, strict=True)
    ]
    expected = [(index, sum(map(len, document))) for index, document in enumerate(documents)]
    assert sorted(labels_and_lengths) == expected


def test_literal_special_tokens_other_than_unk_are_ordinary_words():
    words = [*SPECIAL_TOKENS, "word", "zebra"]
    records = [([*words, str(index)], None, "train") for index in range(30)]
    train = build_test_corpus(records, max_length=len(words) + 1, min_count=1).splits["train"]
    assert (train.get_sentence(0)[:4] == UNKNOWN).tolist() == [False, False, False, True]
    assert train.tokens.min() == UNKNOWN


def test_corpus_is_independent_of_chunk_sizes(monkeypatch):
    documents = [
        (list(map(" ".join, SENTENCES[start : start + 1 + start % 3])), str(start % 4), "train")
        for start in range(0, 297, 2)
    ]
    expected = build_corpus(documents, compose_data_config())
    monkeypatch.setattr("tavae_dist.data.prepare.stream._SENTENCES_PER_CHUNK", 30)
    monkeypatch.setattr("tavae_dist.data.prepare.topic_words._DOCUMENTS_PER_CHUNK", 3)
    monkeypatch.setattr("tavae_dist.data.prepare.stream._CHARACTERS_PER_CHUNK", 200)
    actual = build_corpus(documents, compose_data_config())
    assert actual.vocabulary == expected.vocabulary
    assert all(
        decode_split(actual, name) == decode_split(expected, name) for name in expected.splits
    )


def test_long_sentences_are_truncated_and_counted():
    corpus = build_test_corpus([(words, None, "train") for words in SENTENCES], max_length=9)
    assert max(split.lengths.max() for split in corpus.splits.values()) == 9
    truncated_count = sum(split.truncated_count for split in corpus.splits.values())
    assert truncated_count == sum(len(words) > 9 for words in SENTENCES)


@pytest.fixture(scope="module")
def train():
    return build_test_corpus([(words, None, "train") for words in SENTENCES]).splits["train"]


@given(batch_size=st.integers(2, 400), seed=st.integers(0, 99), epoch=st.integers(0, 5))
def test_batches_are_full_disjoint_and_determined_by_step(train, batch_size, seed, epoch):
    sampler = TrainingBatchSampler(train, batch_size, seed)
    indices = sample_epoch(sampler, epoch)
    assert len(set(indices.flat)) == indices.size > len(train) - indices.shape[1]
    last_step = (epoch + 1) * sampler.steps_per_epoch - 1
    assert (TrainingBatchSampler(train, batch_size, seed)(last_step) == indices[-1]).all()


@given(batch_size=st.integers(2, 400), epoch=st.integers(0, 5), group_by_length=st.booleans())
def test_epoch_without_drop_last_has_every_sentence(train, batch_size, epoch, group_by_length):
    sampler = TrainingBatchSampler(train, batch_size, 0, group_by_length, drop_last=False)
    indices = sample_epoch(sampler, epoch)
    assert len(set(indices.flat)) == len(train) > indices.size - sampler.batch_size
    assert all(len(set(batch)) == sampler.batch_size for batch in indices)
    assert (np.diff(train.lengths[indices]) >= 0).all()


@given(tokens_per_batch=st.integers(1, 5000))
def test_evaluation_batches_contain_each_sentence_once(train, tokens_per_batch):
    batches = build_evaluation_batches(train, tokens_per_batch)
    assert all(map(len, batches))
    assert sorted(np.concatenate(batches)) == list(range(len(train)))


@given(st.lists(st.integers(1, 40), min_size=1, max_size=8), st.integers(1, 9))
def test_every_word_is_kept_or_counted(lengths, max_length):
    documents = [([" ".join(map(str, range(length)))], None, "train") for length in lengths]
    truncated = build_token_stream(documents, compose_data_config(max_length=max_length))
    assert len(truncated.tokens) + truncated.truncated_word_counts.sum() == sum(lengths)
    config = compose_data_config(max_length=max_length, split_long=True)
    divided = build_token_stream(documents, config)
    words = [divided.words[word_id] for word_id in divided.tokens]
    assert words == [str(index) for length in lengths for index in range(length)]
    assert len(divided.lengths) == sum(-(-length // max_length) for length in lengths)
    assert divided.lengths.max() <= max_length
    assert divided.is_document_start.sum() == len(lengths)


@given(seed=st.integers(0, 999), max_words=st.sampled_from([12, 1000]))
def test_overlap_is_judged_on_visible_tokens(seed, max_words):
    rng = np.random.default_rng(seed)
    sentences = [[f"w{word}" for word in rng.zipf(1.4, 3)] for _ in range(300)]
    records = [(words, None, "train") for words in sentences[:250]]
    records += [(words, None, "test") for words in sentences[250:]]
    corpus = build_test_corpus(records, split_seed=seed, max_words=max_words)
    train, valid, test = (decode_split(corpus, name) for name in corpus.splits)
    assert len(train) + len(valid) == 250
    assert set(train).isdisjoint(valid)
    assert corpus.splits["test"].train_overlap_count == sum(line in train for line in test)


def test_long_line_loses_no_words_or_reports_them(tavae, tmp_path, caplog):
    lines = [" ".join(words) for words in SENTENCES]
    (tmp_path / "a.txt").write_text("\n".join([*lines, " ".join(["word"] * 100_000)]))
    divided = tavae("prepare", "data.path=a.txt")
    truncated = tavae("prepare", "data.path=a.txt", "data.split_long=false")
    assert sum(divided["truncated_words"].values()) == 0
    assert sum(divided["words"].values()) - sum(truncated["words"].values()) == 99_920
    assert "dropped 99,920 words (97." in caplog.text


@pytest.mark.parametrize(("repeat_count", "max_words"), [(2, 40_000), (6, 700)])
def test_recurring_ids_leave_full_held_out_splits(repeat_count, max_words):
    """Each id is in the vocabulary only if most of its occurrences are in train."""
    records = [
        ([*SENTENCES[index % 100], f"id{index // repeat_count}"], None, "train")
        for index in range(3000)
    ]
    corpus = build_test_corpus(records, max_words=max_words)
    train, valid, test = (decode_split(corpus, name) for name in corpus.splits)
    assert set(train).isdisjoint(valid + test)
    assert [len(valid), len(test)] == [300, 300]
