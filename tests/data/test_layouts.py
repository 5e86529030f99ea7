"""The readers recover known documents from many layouts, and leave ordinary prose alone."""

import csv
import io
import json
import textwrap
import zipfile

import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from support import read_clinc_rows

from tavae_dist.config.schema import ReaderConfig
from tavae_dist.data.readers.documents import read_documents
from tavae_dist.data.readers.summary import create_summary
from tavae_dist.data.readers.text import read_lines
from tavae_dist.errors import InputError

ROWS = [row for row in read_clinc_rows(every=100) if row[0].replace(" ", "").isalpha()]
TEXTS = [text for text, _ in ROWS]


@pytest.fixture
def read(tmp_path):
    """Write `files` (contents by name), and return their (text, label, split) triples."""

    def write_and_read(files, **settings):
        for name, content in files.items():
            (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
            data = content.encode() if isinstance(content, str) else content
            (tmp_path / name).write_bytes(data)
        path = tmp_path / next(iter(files)) if len(files) == 1 else tmp_path
        write_and_read.summary = create_summary()
        documents = read_documents(path, ReaderConfig(**settings), write_and_read.summary)
        return [(" ".join(" ".join(texts).split()), *rest) for texts, *rest in documents]

    return write_and_read


def format_lines(template, rows=ROWS):
    return "".join(
        template.format(text=text, label=label, index=index) + "\n"
        for index, (text, label) in enumerate(rows)
    )


def add_split(rows, split="train"):
    return [(text, label, split) for text, label in rows]


@pytest.mark.parametrize(
    "template",
    [
        "{text};{label}",
        "{text}@{label}",
        "{label},{text}",
        "{index}_!_{label}_!_{text}",
        "{label} ||| {text}",
        "{text}\t__label__{label}",
        "__label__{label} , {text}",
        "{label}: {text}",
        "__label__{label},{text}",
        '["{text}", "{label}"]',
        '{{"id": {index}, "utt": "{text}", "tags": ["{label}"], "meta": {{}}}}',
    ],
)
def test_labeled_text_file_is_detected(template, read):
    assert read({"rows.txt": format_lines(template)}) == add_split(ROWS)


@pytest.mark.parametrize(
    "template",
    [
        "{text}",
        "well, {text}",
        "{text}, please",
        "{index}. {text}",
        "- {text}",
        "({text})",
        "[music] {text}",
        "<unk> {text} <unk>",
        "{text} @ noon, see me@example.com or not.",
        '"{text}," she said.',
        "RT @user{index}: {text}",
        "{text} @{label}",
        "10:{index} {text}",
    ],
)
def test_prose_is_one_text_per_line(template, read):
    content = format_lines(template)
    assert read({"rows.txt": content}) == [(line, None, "train") for line in content.splitlines()]


def test_recurring_first_words_need_a_setting(read):
    rows = [(text, ("ham", "spam")[index % 2]) for index, text in enumerate(TEXTS)]
    files = {"rows.txt": format_lines("{label} {text}", rows)}
    with pytest.raises(InputError, match=r"ham, spam.*data\.lines=labelled"):
        read(files)
    assert read(files, lines="labelled") == add_split(rows)


@pytest.mark.parametrize(
    ("template", "name"),
    [
        ("<row id='{index}'>{text}</row>", "XML"),
        ("word NN B-NP O", "CoNLL"),
        ("the/at dog/nn ran/vbd ./.", "word/tag"),
        ("1 4:0.5 9:1 12:0.25", "feature vectors"),
        ("{{'text': '{text}'}}", "Python dicts"),
        ("00:00:01,000 --> 00:00:02,000\n{text}", "subtitle"),
    ],
)
def test_markup_is_refused_unless_lines_is_set(template, name, read):
    files = {"rows.txt": format_lines(template)}
    with pytest.raises(InputError, match=name):
        read(files)
    assert len(read(files, lines="whole")) == files["rows.txt"].count("\n")


@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(
    extras=st.lists(st.lists(st.sampled_from([*",;|\"'\n\t\\", " ", "x"]), max_size=6), max_size=9),
    delimiter=st.sampled_from(",;\t|"),
    quoting=st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    step=st.sampled_from([1, -1]),
)
def test_valid_csv_is_read_exactly(read, extras, delimiter, quoting, step):
    rows = ROWS[::4]
    for index, extra in enumerate(extras):
        rows[index] = (f"{rows[index][0]}{''.join(extra)} end", rows[index][1])
    file = io.StringIO()
    writer = csv.writer(file, delimiter=delimiter, quoting=quoting)
    writer.writerows(row[::step] for row in [("text", "label"), *rows])
    expected = [(" ".join(text.split()), label) for text, label in rows]
    assert read({"rows.csv": file.getvalue()}) == add_split(expected)


@pytest.mark.parametrize(
    "template", ["{text},{label}", "{label},{text}", "{index},{text},{label}", "{label}\t{text}"]
)
def test_stray_quotes_and_unquoted_commas_stay_in_text(template, read):
    rows = list(ROWS)
    for index, text in {20: '"open it', 40: 'a 12"', 60: '"good" one', 70: "yes, sir"}.items():
        rows[index] = (text, rows[index][1])
    assert read({"rows.csv": format_lines(template, rows)}) == add_split(rows)


def test_backslash_escapes_are_detected(read):
    rows = [(f'say "{text}", ok', label) for text, label in ROWS]
    content = "".join(f"{json.dumps(text)},{label}\n" for text, label in rows)
    assert read({"rows.csv": content}) == add_split(rows)


def test_label_and_split_columns_are_found_in_sorted_file(read):
    rows = [(f"{text} {index}", "a") for index in range(60) for text in TEXTS] + [("last one", "b")]
    content = format_lines("{text}\t{label}\ttrain", rows) + "held out\tb\tDev\n"
    assert read({"rows.tsv": content}) == [*add_split(rows), ("held out", "b", "valid")]
    assert {split for _, _, split in read({"rows.tsv": content}, split=None)} == {"train"}


def test_dates_ids_and_scores_are_not_labels(read):
    lines = [
        f"2024-01-0{index % 9 + 1},{index % 7},0.{index % 5}5,{text}\n"
        for index, text in enumerate(TEXTS)
    ]
    documents = read({"rows.csv": "date,user_id,score,text\n" + "".join(lines)})
    assert documents == [(text, None, "train") for text in TEXTS]


def test_comma_in_class_name_is_not_a_label_list(read):
    rows = [(text, ("food, drink", "arts, music")[index % 2]) for index, text in enumerate(TEXTS)]
    assert read({"rows.csv": format_lines('{text},"{label}"', rows)}) == add_split(rows)


def test_test_file_uses_columns_of_train_file(read):
    files = {
        "test.csv": "id,tweet,kind\n1,hi,travel\n",
        "train.csv": "id,tweet,kind\n" + format_lines("{index},{text},{label}"),
        "valid.csv": "id,tweet\n1,no label here\n",
    }
    assert read(files) == [
        *add_split(ROWS),
        ("hi", "travel", "test"),
        ("no label here", None, "valid"),
    ]


def test_parallel_label_file_is_aligned_or_refused(read):
    files = {
        "seq.in": format_lines("{text}"),
        "seq.out": "O O B-city\n" * len(ROWS),
        "label": format_lines("{label}"),
        "vocab.txt": "a\nb\n",
    }
    assert read(files) == add_split(ROWS)
    assert read.summary["skipped_files"].keys() == {"seq.out", "vocab.txt"}
    with pytest.raises(InputError, match=f"only one of them has a line {len(ROWS)}"):
        read(files | {"label": format_lines("{label}", ROWS[1:])})


def test_wrapped_paragraphs_are_joined(read):
    paragraphs = [" ".join(TEXTS[start : start + 9]) + "." for start in range(0, 90, 9)]
    content = "\n\n".join(textwrap.fill(paragraph, 70) for paragraph in paragraphs)
    assert read({"book.txt": content}) == [(text, None, "train") for text in paragraphs]


def test_mail_headers_are_removed_and_counted(read):
    header = "From: a@example.com\nNewsgroups: {}\nSubject: hello\n\n"
    files = {
        f"{label}/{index}": header.format(label) + text for index, (text, label) in enumerate(ROWS)
    }
    assert sorted(read(files)) == sorted(
        add_split((f"hello {text}", label) for text, label in ROWS)
    )
    assert f"{5 * len(ROWS)} words" in read.summary["warnings"][0]


def test_many_class_files_are_not_documents(read):
    names = [f"{letter}_{letter}" for letter in "abcdefghijklmn"]
    files = {f"{name}.txt": "\n".join(TEXTS[index::14]) for index, name in enumerate(names)}
    expected = [(text, names[index % 14]) for index, text in enumerate(TEXTS)]
    assert sorted(read(files)) == sorted(add_split(expected))


def test_two_versions_of_a_file_need_exclude(read):
    files = {"raw/a.txt": format_lines("{text}."), "tokenized/a.txt": format_lines("{text} .")}
    with pytest.raises(InputError, match="two versions"):
        read(files)
    assert len(read(files, exclude="raw")) == len(ROWS)
    assert read.summary["skipped_files"] == {"raw/a.txt": "data.exclude"}


def test_error_in_zip_names_the_member(read):
    file = io.BytesIO()
    with zipfile.ZipFile(file, "w") as archive:
        archive.writestr("inner/rows.jsonl", '{"text": "a"}\n{oops\n')
    with pytest.raises(InputError, match=r"a\.zip/inner/rows\.jsonl, line 2"):
        read({"a.zip": file.getvalue()})


@pytest.mark.parametrize(
    ("encoding", "line"),
    [
        ("cp1250", "Zażółć gęślą jaźń, ponieważ książka jest bardzo ciekawa."),
        ("cp1254", "Bugün hava çok güzel, çocuklar dışarıda oynuyor."),
        ("mac-roman", "Les élèves sont déjà à l'école, où ça coûte très cher."),
        ("koi8-r", "Это очень хороший фильм, мне понравилось."),
        ("cp1256", "هذا المطعم جميل جدا والطعام لذيذ والخدمة ممتازة"),
        ("cp874", "แม่กินข้าวผัดทุกวัน พ่อเที่ยวทะเลทุกวัน"),
        ("big5", "這家飯店的服務非常好，房間也很乾淨。"),
        ("euc_jp", "私はコーヒーを飲みます。東京は大きい。"),
    ],
)
def test_legacy_encoding_is_detected(encoding, line, tmp_path):
    (tmp_path / "a.txt").write_text(f"{line}\n" * 20, encoding)
    assert list(read_lines(tmp_path / "a.txt")) == [f"{line}\n"] * 20


def test_second_encoding_is_refused_with_its_first_line(read):
    content = "Это очень хороший фильм\n".encode() * 200 + "да\n".encode("cp1251") * 30
    with pytest.raises(InputError, match=r"line 201: not valid utf-8\. Set data\.encoding"):
        read({"a.txt": content})


@pytest.mark.parametrize("delimiter", ",;")
@pytest.mark.parametrize("suffix", ["\nthanks{} see you", "\n1{}price", "\n<!DOCTYPE html>{}"])
def test_valid_multi_line_cells_are_kept(delimiter, suffix, read):
    rows = [
        (text + suffix.format(delimiter) * (index % 3 == 0), str(index % 5))
        for index, text in enumerate(TEXTS)
    ]
    file = io.StringIO()
    csv.writer(file, delimiter=delimiter).writerows(row[::-1] for row in [("text", "label"), *rows])
    expected = [(" ".join(text.split()), label) for text, label in rows]
    assert read({"rows.csv": file.getvalue()}) == add_split(expected)


@pytest.mark.parametrize("names", [[f"class_{n}" for n in range(14)], ["a", "classes", "license"]])
def test_class_files_keep_their_labels(names, read):
    files = {f"{name}.txt": "\n".join(TEXTS[n :: len(names)]) for n, name in enumerate(names)}
    documents = read(files | {"greeting.txt": "hi\nhello\nhey\nyo\nhowdy"})
    assert len(documents) == len(TEXTS) + 5
    assert {label for _, label, _ in documents} == {*names, "greeting"}


def test_short_files_need_a_setting(read):
    files = {
        f"{letter}.txt": "\n".join(TEXTS[n * 4 :][:4]) for n, letter in enumerate("abcdefghijklm")
    }
    with pytest.raises(InputError, match=r"data\.lines=file.*data\.lines=whole"):
        read(files)
    assert [len(read(files, lines=lines)) for lines in ("file", "whole")] == [13, 52]


def test_file_names_take_precedence_over_an_arbitrary_column(read):
    files = {
        "Fake.csv": "text,subject\n" + format_lines("{text},{label}", ROWS[::2]),
        "True.csv": "text,subject\n" + format_lines("{text},{label}", ROWS[1::2]),
    }
    assert {label for _, label, _ in read(files)} == {"fake", "true"}
    assert {label for _, label, _ in read(files, label="subject")} == {label for _, label in ROWS}


@pytest.mark.parametrize("template", ["x:{label} {text}", "{text};x_{label}"])
def test_small_test_file_has_layout_of_train_file(template, read):
    files = {"train.txt": format_lines(template), "test.txt": format_lines(template, ROWS[::40])}
    held_out = [(text, label[2:]) for text, label, split in read(files) if split == "test"]
    assert held_out == ROWS[::40]


@pytest.mark.parametrize(
    ("header", "template"),
    [
        ('"text"\t"label"', '"{index}"\t"{text}"\t"{label}"'),
        ("Timestamp,What did you think of it?,Area", "2021/03/01 10:{index},{text},{label}"),
        (",0,1", "{index},{text},{label}"),
    ],
    ids=["R", "survey", "pandas"],
)
def test_unusual_header_is_detected(header, template, read):
    assert read({"rows.csv": f"{header}\n{format_lines(template)}"}) == add_split(ROWS)


def test_short_first_text_is_not_a_header(read):
    rows = [("Great", ROWS[0][1]), *ROWS]
    assert read({"rows.csv": format_lines("{text},{label}", rows)}) == add_split(rows)


def test_departments_are_not_splits(read):
    rows = [(text, ("development", "testing")[index % 2]) for index, text in enumerate(TEXTS)]
    assert read({"rows.csv": "text,team\n" + format_lines("{text},{label}", rows)}) == add_split(
        rows
    )


def test_note_beside_table_is_skipped_and_counted(read):
    content = "text,label,,\n" + format_lines("{text},{label},,").replace(
        ",,\n", ",,check this\n", 1
    )
    assert read({"rows.csv": content}) == add_split(ROWS)
    assert "ignored 2 words" in read.summary["warnings"][0]
