"""The original texts of a prepared corpus."""

from dataclasses import replace

import numpy as np
import pytest
from corruption import CORRUPTIONS
from hypothesis import given
from hypothesis import strategies as st
from mock_hub import write_mock_model
from support import TINY_GAN, read_clinc_rows, write_csv
from tiny_language_model import write_tiny_language_model

from tavae_dist.data.corpus import Split
from tavae_dist.data.prepare.stream import build_token_stream
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.errors import CorruptFileError
from tavae_dist.runner.compose import compose_run
from tavae_dist.runner.define import define_run

ROWS = [(f"{text.title()}?", label) for text, label in read_clinc_rows(every=100)]
WORDS = "Hi, World. DON'T! “Quoted” ﬁne İzmir 你好，世界。 ภาษาไทยทำ \u200b \x1b[0m $3.50 &amp; é"


def build_stream(texts, **data_settings):
    settings = {"preparation_version": 2, "pretokenized": False, "lowercase": True} | data_settings
    config = compose_run({f"data.{key}": value for key, value in settings.items()}).data
    return build_token_stream([(texts, None, "train")], config, keep_texts=True)


@pytest.mark.parametrize(
    ("texts", "settings", "expected"),
    [
        ([" Tom &amp;\tJerry’s<br>café\n", " ", "\ud800Hi"], {}, ["Tom & Jerry’s café", "Hi"]),
        (["One, Two three four.", "Five."], {"max_length": 3}, ["One, Two", "Five."]),
        (
            ["Hi!", "It’s OK.\nA B C D E F G. Bye", "End"],
            {"max_length": 4, "split_long": True},
            ["Hi!", "It’s OK.", "A B C", "D E F", "G. Bye", "End"],
        ),
        (
            ["One two three four five. Six!"],
            {"max_length": 3, "split_long": True, "preparation_version": 1},
            ["One two three", "Six!"],
        ),
        (
            ["我们喜欢北京，他们喜欢上海。你好！"],
            {"max_length": 4, "split_long": True},
            ["我们喜欢北京，", "他们喜欢上海。", "你好！"],
        ),
    ],
)
def test_texts_follow_repair_splitting_and_truncation(texts, settings, expected):
    assert build_stream(texts, **settings).texts.tolist() == expected


@given(
    texts=st.lists(st.lists(st.sampled_from(WORDS.split()), max_size=20).map(" ".join), min_size=1),
    max_length=st.integers(1, 9),
    split_long=st.booleans(),
    pretokenized=st.booleans(),
)
def test_each_text_has_the_characters_of_its_tokens(texts, max_length, split_long, pretokenized):
    stream = build_stream(
        [*texts, "End"], max_length=max_length, split_long=split_long, pretokenized=pretokenized
    )
    tokenizer = Tokenizer(lowercase=True, pretokenized=pretokenized)
    sentences = np.split(stream.tokens, stream.lengths.cumsum()[:-1])
    for text, word_ids in zip(stream.texts, sentences, strict=True):
        assert "".join(tokenizer(text)) == "".join(stream.words[index] for index in word_ids)


def test_split_operations_keep_texts():
    words = Split.from_sentences([np.array([4]), np.array([5, 6]), np.array([7])])
    split = replace(words, texts=np.array(["A.", "B c.", "D"], object))
    assert Split.concatenate(split, split.take(np.array([1]))).texts.tolist()[2:] == ["D", "B c."]
    assert Split.concatenate(split, words).texts is None
    documents = replace(split, document_offsets=np.array([0, 2, 3]))
    assert documents.merge_into_documents().texts.tolist() == ["A. B c.", "D"]
    assert documents.merge_into_documents(join_texts=False).texts is None


@pytest.fixture
def settings(tmp_path):
    return {
        "data.path": write_csv(tmp_path / "requests.csv", [("text", "label"), *ROWS]),
        "output": tmp_path / "runs",
        "model.pretrained": str(write_mock_model(tmp_path / "model")),
    }


def write_uppercase_rows(path):
    return write_csv(path, [("text", "label"), *((text.upper(), label) for text, label in ROWS)])


def test_only_a_pretrained_run_builds_and_loads_texts(settings):
    lstm_run = define_run(settings | {"model.pretrained": None})
    assert not (lstm_run.corpus_directory / "texts.npz").exists()
    run = define_run(settings)
    assert run.corpus_directory == lstm_run.corpus_directory
    assert define_run(settings | {"model.pretrained": None}).record == lstm_run.record
    assert lstm_run.open_corpus().splits["train"].texts is None

    settings["data.path"].unlink()
    corpus = run.open_corpus()
    tokenize = Tokenizer.from_settings(run.config.data)
    actual_texts = []
    for split in corpus.splits.values():
        for index, text in enumerate(split.texts):
            assert corpus.vocabulary.encode(tokenize(text)) == split.get_sentence(index).tolist()
            actual_texts.append(text)
    assert sorted(actual_texts) == sorted(text for text, _ in ROWS)


def test_letter_case_changes_only_the_id_of_a_pretrained_run(settings, tmp_path):
    uppercase = settings | {"data.path": write_uppercase_rows(tmp_path / "upper.csv")}
    first, second = define_run(settings), define_run(uppercase)
    assert first.record["fingerprint"] == second.record["fingerprint"]
    assert first.record["id"] != second.record["id"]
    assert not first.open_corpus().splits["test"].texts[0].isupper()
    assert second.open_corpus().splits["test"].texts[0].isupper()
    lstm = {"model.pretrained": None}
    assert define_run(settings | lstm).record["id"] == define_run(uppercase | lstm).record["id"]


def test_corpora_that_differ_in_case_do_not_share_pretraining(settings, tavae, tmp_path):
    decoder = write_tiny_language_model(tmp_path / "decoder")
    for path in (settings["data.path"], write_uppercase_rows(tmp_path / "upper.csv")):
        overrides = f"data.path={path}", f"model.pretrained={decoder}", "train.max_steps=1"
        tavae("train", *TINY_GAN, *overrides, "eval.samples=1", "model.self_bleu_margin=1")
    assert len(list(tmp_path.glob("runs/pretraining/*/step-*"))) == 2


@pytest.mark.parametrize("corrupt", CORRUPTIONS)
def test_corrupt_texts_are_rebuilt_only_from_the_original_source(settings, corrupt):
    run = define_run(settings)
    expected = run.open_corpus().splits["train"].texts.tolist()
    corrupt(run.corpus_directory / "texts.npz")
    assert run.open_corpus().splits["train"].texts.tolist() == expected

    corrupt(run.corpus_directory / "texts.npz")
    write_uppercase_rows(settings["data.path"])
    with pytest.raises(CorruptFileError, match=r"texts\.npz.* now give another corpus"):
        run.open_corpus()
    settings["data.path"].unlink()
    with pytest.raises(CorruptFileError, match=r"texts\.npz.* cannot be prepared again"):
        run.open_corpus()
