"""Each file in `inputs/` imitates a kind of public corpus, and is read correctly or refused.

Most have the 120 sentences of `clean.csv`, with 40 for each of three labels.
"""

import logging
import re
from pathlib import Path

import pytest

from tavae_dist.cli.main import main
from tavae_dist.data.corpus import Corpus

INPUT_DIRECTORY = Path(__file__).parent / "inputs"
CLEAN_LABELS = ["garden", "harbour", "kitchen"]


@pytest.fixture
def prepare(tavae):
    return lambda name, *overrides: tavae(
        "prepare", f"data.path={INPUT_DIRECTORY / name}", *overrides
    )


def open_corpus(result):
    return Corpus.open(Path(result["folder"]))


def decode_sentences(result, split_names=("train", "valid", "test")):
    corpus = open_corpus(result)
    splits = [corpus.splits[name] for name in split_names]
    return [
        corpus.vocabulary.decode(split.get_sentence(index))
        for split in splits
        for index in range(len(split))
    ]


def get_topic_words(result):
    vocabulary = open_corpus(result).vocabulary
    return {vocabulary.words[word_id] for word_id in vocabulary.topic_word_ids}


@pytest.mark.parametrize(
    "name",
    [
        *("array.json", "jsonl_named_txt.txt", "text_labels.jsonl", "zipped.zip"),
        *("fasttext_spaces.txt", "fasttext_tab.txt"),
    ],
)
def test_input_gives_same_corpus_as_clean_csv(name, prepare):
    assert prepare(name)["fingerprint"] == prepare("clean.csv")["fingerprint"]


@pytest.mark.parametrize(
    ("name", "document_counts", "labels"),
    [
        ("by_split.json", [80, 20, 20], CLEAN_LABELS),
        ("dev_and_test", [54, 6, 60], CLEAN_LABELS),
        ("file_per_document", [37, 4, 4], CLEAN_LABELS),
        ("flat_documents", [37, 4, 4], []),
        ("header_word_in_cell.csv", [96, 12, 12], ["complaint", "praise", "question", "review"]),
        ("license_class", [96, 12, 12], ["billing", "license", "shipping"]),
        ("many_labels.tsv", [96, 12, 12], sorted(map(str, range(55)))),
        ("parallel_labels", [60, 15, 15], ["0", "1", "2"]),
        ("partition_column.tsv", [80, 20, 20], CLEAN_LABELS),
        ("single_quoted.csv", [96, 12, 12], CLEAN_LABELS),
        ("spilled_cells.csv", [96, 12, 12], CLEAN_LABELS),
        ("split_column.csv", [80, 20, 20], CLEAN_LABELS),
        ("split_word_in_name", [16, 2, 2], ["garden", "kitchen"]),
        ("stars.tsv", [96, 12, 12], []),
        ("stray_quotes.csv", [96, 12, 12], CLEAN_LABELS),
        ("text_rating.csv", [96, 12, 12], ["1", "2", "3", "4", "5"]),
        (
            "coarse_fine.label",
            [96, 12, 12],
            [f"{coarse}:{fine}" for coarse in CLEAN_LABELS for fine in ("when", "who")],
        ),
    ],
)
def test_input_has_expected_documents_and_labels(name, document_counts, labels, prepare):
    result = prepare(name)
    assert list(result["documents"].values()) == document_counts
    assert result["labels"] == labels


@pytest.mark.parametrize(
    ("name", "cause", "setting"),
    [
        ("fasttext_two_labels.txt", "several labels", "data.multi_label=first"),
        ("multi_label.csv", "several labels", "data.multi_label=first"),
        ("weka.arff", "ARFF", "Convert it to CSV"),
        ("treebank.conllu", "CoNLL", "Convert it to CSV"),
        ("trees.txt", "parse trees", "Convert it to CSV"),
    ],
)
def test_input_is_refused(name, cause, setting, tmp_path, capsys):
    assert main(["prepare", f"data.path={INPUT_DIRECTORY / name}", f"output={tmp_path}"]) == 2
    message = capsys.readouterr().err
    assert cause in message
    assert setting in message


@pytest.mark.parametrize("name", ["fasttext_two_labels.txt", "multi_label.csv"])
def test_multi_label_setting_resolves_refusal(name, prepare):
    first = prepare(name, "data.multi_label=first")
    assert first["fingerprint"] == prepare("clean.csv")["fingerprint"]
    assert len(prepare(name, "data.multi_label=combine")["labels"]) > 3
    assert prepare(name, "data.label=null")["labels"] == []


def test_one_invalid_byte_corrupts_no_word(prepare):
    result = prepare("one_bad_byte.txt", "data.min_count=1", "data.split_seed=1")
    sentences = decode_sentences(result)
    assert sum(sentence.startswith("it 's true") for sentence in sentences) == 120
    assert "the café opens at dawn ." in sentences
    assert "line 121" in result["reading"]["warnings"][0]


def test_spilled_cells_are_joined_to_text(prepare):
    sentences = decode_sentences(prepare("spilled_cells.csv"))
    assert sum(sentence.endswith(", and whistles a tune .") for sentence in sentences) == 12


def test_label_candidates_are_listed_on_every_call(prepare, caplog):
    for _ in range(2):  # the second call finds the corpus in the cache
        caplog.clear()
        prepare("stars.tsv")
        assert all(f"{name}: " in caplog.text for name in ("rating", "variation", "feedback"))
    assert prepare("stars.tsv", "data.label=rating")["labels"] == ["1", "2", "3", "4", "5"]


def test_held_out_sentences_differ_from_train_as_model_sees_them(prepare):
    result = prepare("ticket_numbers.csv")
    train = set(decode_sentences(result, ["train"]))
    assert all(sentence.endswith("ticket <unk>") for sentence in train)
    assert train.isdisjoint(decode_sentences(result, ["valid", "test"]))
    leaking = prepare("ticket_numbers.csv", "data.preparation_version=1")
    assert leaking["in_train"]["test"] == leaking["sentences"]["test"]


def test_tweets_have_whole_tokens_and_no_markup_topic_words(prepare):
    result = prepare("tweets.csv", "data.min_count=1")
    ending = r" & smiles 😀 #\w+life http://example\.com/p\d+"
    assert all(
        re.fullmatch(rf"@shop_\d+ .*{ending}", s) for s in decode_sentences(result, ["train"])
    )
    added_words = get_topic_words(result) - get_topic_words(prepare("clean.csv"))
    assert added_words == {"smiles", *(f"#{label}life" for label in CLEAN_LABELS)}


def test_clitic_stems_are_not_topic_words(prepare):
    added_words = get_topic_words(prepare("clitic_stems.csv")) - get_topic_words(
        prepare("clean.csv")
    )
    assert added_words == {"stay"}


def test_topic_words_of_unspaced_scripts_are_words(prepare):
    lines = (INPUT_DIRECTORY / "chinese_segmented.csv").read_text(encoding="utf-8").splitlines()
    words = {word for line in lines[1:] for word in line.split()[:-1]}
    assert get_topic_words(prepare("chinese.csv")) == words
    assert get_topic_words(prepare("chinese_segmented.csv")) == words
    assert get_topic_words(prepare("thai.csv")) >= {"มะม่วง", "น้ำตก", "ทะเล", "ภูเขา", "ตลาด"}


def test_prepare_and_train_print_what_was_understood(tavae, tmp_path, caplog):
    directory = tmp_path / "corpus"
    directory.mkdir()
    (directory / "README.md").write_text("About")
    content = (INPUT_DIRECTORY / "header_word_in_cell.csv").read_text()
    (directory / "rows.csv").write_text(content, encoding="utf-16")
    caplog.set_level(logging.INFO)
    tavae("train", "data.path=corpus", "model=lda", "model.topics=2")
    for output in (caplog.text, tavae.run_text("prepare", "data.path=corpus")):
        assert "Read 120 texts: table delimited by ',', utf-16, with a header" in output
        assert "data.text=message data.label=kind (unused: id)" in output
        assert "Skipped (README): README.md" in output
        assert "praise (26), complaint (25), review (23), question (22)" in output
        assert "[question] The fisher moors the dinghy before it gets dark." in output
