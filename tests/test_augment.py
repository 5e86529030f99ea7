"""`tavae augment` and `Model.augment`: the selection of examples, their files, and exports."""

import csv
import json
import re
import shutil
from collections import Counter
from dataclasses import replace
from itertools import count, product
from pathlib import Path

import numpy as np
import pytest
from corruption import truncate_file
from mock_hub import write_mock_model
from scipy.spatial.distance import cdist
from support import TAVAE_COMMAND, TINY_GAN, TINY_TUNED, read_examples, run_json, write_csv

import tavae_dist
from tavae_dist import Example, Examples, InputError
from tavae_dist.cli.main import main
from tavae_dist.data.corpus import Split
from tavae_dist.data.sentence_hashes import hash_split, hash_texts
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.data.vocabulary import SPECIAL_TOKENS, Vocabulary
from tavae_dist.generation.augmentation import select_examples
from tavae_dist.runner.compose import compose_run
from tavae_dist.topics.label_filter import NearestCenterFilter

NO_HASHES = hash_texts([])
WORDS = ["apple", "pear", "plum", "fig", "lime", "kiwi", "date", "melon"]
LABELS = ["-1", "=good"]
# A model of this corpus often generates its sentences: 64 of the 72 with up to two words.
SENTENCES = [f"{first.title()}, {second}!" for first, second in product(WORDS, WORDS)]
SPLITS = ["train"] * 48 + ["valid"] * 8 + ["test"] * 8


def list_words(text):
    return tuple(re.findall(r"\w+", text.lower()))


@pytest.fixture(scope="module")
def project(tmp_path_factory):
    """A directory with fruit.csv and a run on it, and the run's id."""
    directory = tmp_path_factory.mktemp("augment")
    rows = zip(SENTENCES, LABELS * 32, SPLITS, strict=True)
    path = write_csv(directory / "fruit.csv", [("text", "label", "split"), *rows])
    settings = [f"data.path={path}", *TINY_TUNED, "model.guide=labels", "model.topics=auto"]
    return directory, run_json([*TAVAE_COMMAND, "train", *settings], cwd=directory)["id"]


@pytest.fixture
def run_id(project, tavae, tmp_path):
    shutil.copytree(project[0] / "runs", tmp_path / "runs")
    return project[1]


def test_hashes_ignore_case_punctuation_and_tokenization():
    texts = ["I can't pay $1,000 (e-mail me)!", "Straße café", "我喜欢猫。", "I can pay"]
    variants = [
        "i CANT pay 1000 email me",
        "STRASSE cafe\u0301 ...",
        "我 喜欢 猫",
        "I can pay <unk>",
    ]
    assert hash_texts(texts).tolist() == hash_texts(variants).tolist()
    assert len(set(hash_texts([*texts, "pay I can", "strasse cafe", "I can pay 🙂"]))) == 7

    sentences = list(map(Tokenizer(lowercase=False, pretokenized=False), texts))
    vocabulary = Vocabulary([*SPECIAL_TOKENS, *{x for words in sentences for x in words}], [])
    split = Split.from_sentences([np.array(vocabulary.encode(words)) for words in sentences])
    split = split.take(np.array([0] * 10_000 + [1, 2, 3]))
    assert hash_split(split, vocabulary).tolist() == sorted(hash_texts(texts))
    split_with_texts = replace(split.take(np.arange(1)), texts=np.array(["A rare word"], object))
    assert hash_split(split_with_texts, vocabulary).tolist() == hash_texts(["a rare word"]).tolist()


def test_selection_drops_copies_duplicates_and_texts_without_words():
    attempt_counts = Counter()

    def generate_candidates(label_ids, seed):
        attempt_counts.update(label_ids.tolist())
        rng = np.random.default_rng(seed)
        return [rng.choice(["Old!", "?", "", "both", "BOTH.", f"own {x}"]) for x in label_ids]

    first, second = select_examples(generate_candidates, 2, 5, hash_texts(["old"]), seed=0)
    assert sorted(map(list_words, first + second)) == [("both",), ("own", "0"), ("own", "1")]
    assert "own 0" in first and "own 1" in second
    assert attempt_counts == {0: 200, 1: 200}


def test_rounds_are_shared_and_sized_by_each_acceptance_rate():
    numbers, rounds = count(), []

    def generate_candidates(label_ids, seed):
        rounds.append(np.bincount(label_ids, minlength=3).tolist())
        return [f"{label_id} x{next(numbers)}" for label_id in label_ids]

    def accept(texts, label_ids):
        assert [int(text[0]) for text in texts] == label_ids.tolist()
        return (
            np.random.default_rng(len(rounds)).random(len(texts))
            < np.array([1, 0.5, 0.1])[label_ids]
        )

    selection = select_examples(generate_candidates, 3, 1000, NO_HASHES, 0, accept)
    assert [Counter(x[0] for x in texts) for texts in selection] == [{x: 1000} for x in "012"]
    assert len(rounds) <= 4
    assert np.sum(rounds, 0) == pytest.approx([1100, 2100, 10_500], rel=0.1)


def test_command_writes_new_examples_that_read_back(tavae, run_id, tmp_path):
    options = ("-n", 10, "--seed", 1, "--max-tokens", 3)
    expected = tavae_dist.load(run_id).augment(10, seed=1, max_tokens=3)
    assert [example.label for example in expected] == [LABELS[0]] * 10 + [LABELS[1]] * 10
    sentences = {list_words(example.text) for example in expected}
    assert len(sentences - set(map(list_words, SENTENCES[:48]))) == 20
    for name in ("more.csv", "more.JSONL"):
        result = tavae("augment", run_id, *options, "--to", name)
        assert (result["count"], result["seed"], result["missing_counts"]) == (20, 1, {})
        assert read_examples(tmp_path / name) == expected


def test_exhausted_labels_are_reported_and_their_examples_are_kept(run_id, capsys, caplog):
    arguments = ["augment", run_id, "-n", "40", "--max-tokens", "2", "--to", "more.csv"]
    assert main([*arguments, "--seed=0", "--json"]) == 1
    result = json.loads(capsys.readouterr().out)
    examples = read_examples(Path("more.csv"))
    # Only the single words and the held-out sentences are new.
    expected = [*((word,) for word in WORDS), *map(list_words, SENTENCES[48:])]
    assert sorted(list_words(text) for text, _ in examples) == sorted(expected)
    counts = Counter(label for _, label in examples)
    assert result["missing_counts"] == {label: 40 - counts[label] for label in LABELS}
    assert "After 900 attempts" in caplog.text and f"=good ({counts['=good']})" in caplog.text


def test_existing_file_needs_force_and_bad_paths_fail_before_loading(tavae, run_id, tmp_path):
    path = tmp_path / "mine.csv"
    path.write_text("text,label\nmine,a\n")
    assert "--force" in tavae.run_expecting_error("augment", "no-run", "--to", path)
    assert ".csv or .jsonl" in tavae.run_expecting_error("augment", "no-run", "--to", "more.txt")
    assert "not a directory" in tavae.run_expecting_error("augment", run_id, "--to", path / "a.csv")
    with pytest.raises(InputError, match="exists"):
        Examples([Example("a", "b")], 0, {}).save(path)
    with pytest.raises(InputError, match="no examples"):
        Examples([], 0, {"a": 1}).save(path, force=True)
    assert path.read_text() == "text,label\nmine,a\n"
    assert "Wrote 20 examples" in tavae.run_text("augment", run_id, "--to", path, "--force")
    assert len(read_examples(path)) == 20


def test_csv_has_no_formulas_and_both_formats_read_back_exactly(tmp_path):
    texts = ["=1+1", "@you hi", "- a", "+1 to that", "'=x", "''@y", "'tis", 'a "b", c', "café 猫"]
    pairs = product(texts, ["-1", "+0.5", "@home", "food, drink"])
    examples = Examples(map(Example._make, pairs), 0, {})
    for name in ("more.csv", "more.jsonl"):
        examples.save(tmp_path / name)
        assert read_examples(tmp_path / name) == examples
    with (tmp_path / "more.csv").open(encoding="utf-8-sig", newline="") as file:
        header, *rows = csv.reader(file)
    assert header == ["text", "label"]
    assert {cell for row in rows for cell in row if cell[0] in "=+-@"} == {"-1", "+0.5"}
    lines = (tmp_path / "more.jsonl").read_text(encoding="utf-8").splitlines()
    assert [Example(**json.loads(line)) for line in lines] == examples
    version_1 = compose_run({"data.path": "more.csv", "data.preparation_version": 1}).data
    assert read_examples(tmp_path / "more.csv", version_1)[0] == ("'=1+1", "-1")


def test_export_augments_like_its_run_and_needs_its_hashes_only_for_that(tavae, run_id):
    expected = tavae_dist.load(run_id).augment(seed=0, max_tokens=3)
    tavae("export", run_id, "first")
    shutil.rmtree("runs")
    tavae("export", "first", "second")
    assert tavae_dist.load("second").augment(seed=0, max_tokens=3) == expected

    truncate_file(Path("first/training_hashes.npz"))
    Path("second/training_hashes.npz").unlink()
    for name in ("first", "second"):
        error = tavae.run_expecting_error("augment", name, "--to", "more.csv")
        assert "training_hashes.npz" in error and "Export the run again" in error
        assert len(tavae("generate", name)["samples"]) == 10
    assert not Path("more.csv").exists()


def test_run_without_its_corpus_is_still_exported(tavae, tmp_path, caplog):
    rows = zip(SENTENCES, LABELS * 32, SPLITS, strict=True)
    path = write_csv(tmp_path / "fruit.csv", [("text", "label", "split"), *rows])
    run_id = tavae("train", f"data.path={path}", *TINY_GAN)["id"]
    expected = tavae_dist.load(run_id).augment(seed=0)
    shutil.rmtree("runs/corpora")
    tavae("export", run_id, "rebuilt")
    assert tavae_dist.load("rebuilt").augment(seed=0) == expected

    shutil.rmtree("runs/corpora")
    path.unlink()
    tavae("export", run_id, "model")
    assert "everything except augment" in caplog.text
    assert len(tavae("generate", "model", "--label=-1")["samples"]) == 10
    assert "fruit.csv" in tavae.run_expecting_error("augment", run_id, "--to", "more.csv")


def test_model_without_labels_and_invalid_count_are_rejected(tavae, trained_run, run_id):
    error = tavae.run_expecting_error("augment", trained_run["run_dir"], "--to", "more.csv")
    assert "model.guide=labels" in error
    for n in (0, 500_001):
        with pytest.raises(InputError, match="n must be an integer from 1 to 500000"):
            tavae_dist.load(run_id).augment(n)


@pytest.fixture
def encoder_directory(monkeypatch, tmp_path):
    """A mock encoder, whose embedding of a text says whether its last word has an even index."""

    def encode(texts):
        last_words = [(list_words(text) or ["apple"])[-1] for text in texts]
        return np.eye(2)[[WORDS.index(word) % 2 for word in last_words]]

    monkeypatch.setattr("tavae_dist.api.example_filter.load_encoder", lambda *_: encode)
    return write_mock_model(tmp_path / "encoder")


def test_encoder_keeps_only_examples_that_resemble_their_label(tavae, run_id, encoder_directory):
    def count_mismatches(*arguments):
        tavae("augment", *arguments, "-n", 8, "--to", "more.jsonl", "--force", "--seed", 0)
        rows = map(json.loads, Path("more.jsonl").read_text().splitlines())
        return sum(
            row["label"] != LABELS[WORDS.index(list_words(row["text"])[-1]) % 2] for row in rows
        )

    assert count_mismatches(run_id) > 0
    assert count_mismatches(run_id, "--encoder", encoder_directory) == 0

    tavae("export", run_id, "exported")
    arguments = ["exported", "--encoder", encoder_directory]
    assert "--examples" in tavae.run_expecting_error("augment", *arguments, "--to", "other.csv")
    write_csv(Path("real.csv"), [("text", "label"), *zip(SENTENCES, LABELS * 32, strict=True)])
    assert count_mismatches(*arguments, "--examples", "real.csv") == 0


def test_filter_compares_cosines_to_the_centered_label_means():
    rng = np.random.default_rng(0)
    embeddings, label_ids = rng.normal(1, 1, (60, 5)), np.arange(60) % 3
    texts = list(map(str, range(60)))
    accept = NearestCenterFilter(lambda x: embeddings[list(map(int, x))], texts, label_ids, 3)
    centers = np.array([embeddings[label_ids == label_id].mean(0) for label_id in range(3)])
    distances = cdist(embeddings - centers.mean(0), centers - centers.mean(0), "cosine")
    is_accepted = accept(texts, label_ids)
    assert is_accepted.tolist() == (distances.argmin(1) == label_ids).tolist()
    assert 0 < is_accepted.sum() < 60
