"""Tokenization of non-Latin scripts, sentence segmentation, and language detection."""

import itertools
import json
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st
from support import read_clinc_rows, write_csv

from tavae_dist.data.normalization import normalize_unicode
from tavae_dist.data.prepare.sentence_splitter import split_sentences
from tavae_dist.data.tokenizer import Tokenizer

tokenize = Tokenizer(lowercase=True, pretokenized=False)


@pytest.mark.parametrize(
    ("text", "tokens"),
    [
        ("Привет, мир!", "привет , мир !"),
        ("مرحبا، يا عالم؟", "مرحبا ، يا عالم ؟"),
        ("यह घर है।", "यह घर है ।"),
        ("私はコーヒーをのみます。", "私 は コーヒー を のみ ます 。"),
        ("แม่กินน้ำทุกวัน", "แม่ กิน น้ำ ทุก วัน"),
        ("学生参观博物馆。", "学生 参观 博物馆 。"),
        ("good 👩‍🍳", "good 👩‍🍳"),
    ],
)
def test_non_latin_scripts_are_tokenized_and_detokenized(text, tokens):
    assert tokenize(text) == tokens.split()
    assert tokenize.detokenize(tokens) == text.lower()


@pytest.mark.parametrize(
    "sentences",
    [
        [
            "Dr. Li paid $3.50 in the U.S. today.",
            " Why?!",
            ' "Stop."',
            " He left (at last).",
            " Ok",
        ],
        ['"Why?" she asked, etc. and left.', " A title\n\n", "More"],
        ["it is good .", " mr. li is not !", " fine"],
        ["你好。", "好吗?", "यह घर है।", " ठीक"],
    ],
)
def test_split_sentences_finds_boundaries(sentences):
    assert split_sentences("".join(sentences)) == sentences


@given(st.text(st.sampled_from([*"aB .!?\n\"')。你1", "é"])))
def test_split_sentences_preserves_all_characters(text):
    assert "".join(split_sentences(text)) == normalize_unicode(text)


def test_long_documents_are_segmented_and_kept_in_one_split(tavae, tmp_path):
    texts = [
        text.capitalize() + "."
        for text, _ in read_clinc_rows(every=10)
        if text.replace(" ", "").isalpha()
    ]
    texts = [text for text in texts if len(text.split()[-1]) > 5][:600]
    reviews = [(" ".join(texts[start::30]), str(start % 2)) for start in range(30)]
    path_override = (
        f"data.path={write_csv(tmp_path / 'reviews.csv', [('review', 'label'), *reviews])}"
    )
    manifest = tavae("prepare", path_override)
    assert sum(manifest["sentences"].values()) == len(texts)
    assert manifest["documents"] == {"train": 24, "valid": 3, "test": 3}
    assert not any(manifest["truncated"].values())
    assert sum(tavae("prepare", path_override, "data.split_long=false")["truncated"].values()) == 30


@pytest.mark.parametrize(
    ("language", "template", "nouns"),
    [
        ("de", "Der {} ist nicht mit dem {} und einem {}.", "Hund Garten Tisch Wald"),
        ("fr", "Le {} est dans le {} avec un {}.", "chien jardin bateau train"),
        ("ru", "Это не {} и не {}, а {}.", "кот сад мост лес"),
        ("en", "The {} is in the {} with a {}.", "dog garden boat train"),
        (None, "Qx {} zzv {} wq {}.", "blorf grunk snee vrap"),
    ],
)
def test_stop_words_match_detected_language(language, template, nouns, tavae, tmp_path):
    lines = [
        template.format(*noun_triple) for noun_triple in itertools.product(nouns.split(), repeat=3)
    ]
    (tmp_path / "text.txt").write_text("\n".join(lines), encoding="utf-8")
    manifest = tavae("prepare", "data.path=text.txt")
    vocabulary = json.loads((Path(manifest["folder"]) / "vocabulary.json").read_text())
    topic_words = {vocabulary["words"][word_id] for word_id in vocabulary["topic_ids"]}
    assert manifest["language"] == language
    assert topic_words == {*nouns.lower().split(), *([] if language else ["qx", "zzv", "wq"])}
    assert "one of: en, af" in tavae.run_expecting_error(
        "prepare", "data.path=text.txt", "data.language=xx"
    )
