"""Every supported file format and dialect gives the same corpus as a plain UTF-8 CSV file."""

import csv
import gzip
import json
import unicodedata

import openpyxl
import pyarrow
import pytest
from pyarrow import parquet
from support import read_clinc_rows, write_csv

from tavae_dist.data.readers.text import MAX_LINE_LENGTH, read_lines

ROWS = [
    *read_clinc_rows(every=150),
    ('the café was "naïve", wasn’t it; yes', "café"),
    ("£5, ok", "x"),
]
HEADER = ("text", "label")


@pytest.fixture
def get_fingerprint(tavae):
    def prepare_and_get_fingerprint(path, *overrides):
        return tavae("prepare", f"data.path={path}", "data.min_count=1", *overrides)["fingerprint"]

    return prepare_and_get_fingerprint


@pytest.fixture
def expected_fingerprint(get_fingerprint, tmp_path):
    return get_fingerprint(write_csv(tmp_path / "clean.csv", [HEADER, *ROWS]))


@pytest.mark.parametrize(
    ("rows", "csv_options"),
    [
        ([HEADER, *ROWS], {"encoding": "utf-8-sig"}),
        ([HEADER, *ROWS], {"encoding": "utf-16", "delimiter": "\t"}),
        ([HEADER, *ROWS], {"encoding": "cp1252", "delimiter": ";"}),
        ([HEADER, *ROWS], {"quoting": csv.QUOTE_ALL, "lineterminator": "\r"}),
        ([("Requests",), (), (" Text ", "LABEL"), *ROWS[:9], ("", ""), HEADER, *ROWS[9:], ()], {}),
        (
            [
                ("", "label", "text"),
                *((index, label, text) for index, (text, label) in enumerate(ROWS)),
            ],
            {},
        ),
        (
            [HEADER, *((text.replace(" ", "\n", 1), f" {label.upper()}") for text, label in ROWS)],
            {},
        ),
        ([HEADER, *([unicodedata.normalize("NFD", cell) for cell in row] for row in ROWS)], {}),
    ],
    ids=["bom", "utf-16", "excel", "quoted", "title", "index", "line breaks", "decomposed"],
)
def test_csv_variants_give_same_corpus(
    rows, csv_options, expected_fingerprint, get_fingerprint, tmp_path
):
    path = write_csv(tmp_path / "saved.csv", rows, **csv_options)
    assert get_fingerprint(path) == expected_fingerprint


def test_columns_are_selected_by_name_or_number(expected_fingerprint, get_fingerprint, tmp_path):
    named_path = write_csv(tmp_path / "named.csv", [("Ask", "kind"), *ROWS])
    assert get_fingerprint(named_path, "data.text=ask", "data.label=kind") == expected_fingerprint
    headerless_path = write_csv(tmp_path / "bare.csv", ROWS)
    assert get_fingerprint(headerless_path, "data.text=1", "data.label=2") == expected_fingerprint
    header_path = write_csv(tmp_path / "headed.csv", [HEADER, *ROWS])
    assert get_fingerprint(header_path, "data.text=1", "data.label=2") == expected_fingerprint


@pytest.mark.parametrize(
    "leading_rows", [[], [("kind", "ask", "n")], [("Mine", "", ""), ("kind", "ask", "n")]]
)
def test_columns_are_detected_from_content(leading_rows, get_fingerprint, tmp_path):
    rows = ROWS[:-2]
    path = write_csv(
        tmp_path / "a.csv",
        [*leading_rows, *((label, text, index) for index, (text, label) in enumerate(rows))],
    )
    assert get_fingerprint(path) == get_fingerprint(write_csv(tmp_path / "b.csv", [HEADER, *rows]))


def test_text_column_with_unconventional_name_is_detected(
    expected_fingerprint, get_fingerprint, tavae, tmp_path
):
    rows = [
        {"id": f"a-{index}-b-c", "ask": text, "label": label}
        for index, (text, label) in enumerate(ROWS)
    ]
    write_csv(tmp_path / "a.csv", [rows[0], *map(dict.values, rows)])
    (tmp_path / "a.jsonl").write_text("\n".join(map(json.dumps, rows)))
    parquet.write_table(pyarrow.Table.from_pylist(rows), tmp_path / "a.parquet")
    assert {get_fingerprint(f"a.{suffix}") for suffix in ("csv", "jsonl", "parquet")} == {
        expected_fingerprint
    }
    write_csv(tmp_path / "b.csv", [("ask",), *((text,) for text, _ in ROWS)])
    assert get_fingerprint("b.csv") == get_fingerprint("a.csv", "data.label=null")
    write_csv(tmp_path / "c.csv", [("ask", "reply"), *((text, text[::-1]) for text, _ in ROWS)])
    assert "Set data.text to a name or a number" in tavae.run_expecting_error(
        "prepare", "data.path=c.csv"
    )


def test_data_cell_equal_to_column_name_drops_no_rows(tavae, tmp_path):
    rows = [*ROWS[:3], ("tell me a story", "review"), *ROWS[3:]]
    path = write_csv(tmp_path / "bare.csv", rows)
    manifest = tavae("prepare", f"data.path={path}", "data.text=1", "data.label=2")
    assert sum(manifest["sentences"].values()) == len(rows)


def test_header_is_detected_with_numbered_columns(expected_fingerprint, get_fingerprint, tmp_path):
    column_overrides = ("data.text=1", "data.label=2")
    path = write_csv(tmp_path / "a.csv", [("tweet", "stars"), *ROWS])
    assert get_fingerprint(path, *column_overrides) == expected_fingerprint
    rows = [("write it up", "review"), *ROWS, ("and again", "review")]
    header_fingerprint = get_fingerprint(write_csv(tmp_path / "b.csv", [HEADER, *rows]))
    path = write_csv(tmp_path / "c.csv", rows)
    assert get_fingerprint(path, *column_overrides) == header_fingerprint
    headerless_path = write_csv(tmp_path / "d.csv", ROWS[::-1])
    expected = get_fingerprint(write_csv(tmp_path / "e.csv", [HEADER, *ROWS[::-1]]))
    assert get_fingerprint(headerless_path, *column_overrides, "data.header=false") == expected


@pytest.mark.parametrize("name", ["rows.tsv", "rows.txt"])
def test_unmatched_quotes_in_unquoted_tsv_do_not_join_rows(name, get_fingerprint, tmp_path):
    rows = [HEADER, ('"best phone ever', "a"), *ROWS, ('it is 5"', "a"), ('"great" phone', "a")]
    (tmp_path / name).write_text(
        "".join(f"{text}\t{label}\n" for text, label in rows), encoding="utf-8"
    )
    assert get_fingerprint(name) == get_fingerprint(write_csv(tmp_path / "quoted.csv", rows))


def test_tabs_separate_the_sentences_of_documents(get_fingerprint, tavae, tmp_path):
    separators = ["\n" if index % 7 in (1, 6) else "\t" for index in range(len(ROWS))]
    content = "".join(
        text + separator for (text, _), separator in zip(ROWS, separators, strict=True)
    )
    (tmp_path / "documents.txt").write_text(content, encoding="utf-8")
    (tmp_path / "whole.txt").write_text(content.replace("\t", " "), encoding="utf-8")
    manifest = tavae("prepare", "data.path=documents.txt")
    assert sum(manifest["sentences"].values()) == len(ROWS)
    assert sum(manifest["documents"].values()) == len(content.splitlines())
    assert get_fingerprint("documents.txt", "data.lines=whole") == get_fingerprint("whole.txt")


@pytest.mark.parametrize("separator", ["\t", " "])
def test_labeled_lines_are_split_at_first_separator(
    separator, expected_fingerprint, get_fingerprint, tavae, tmp_path
):
    content = "".join(f"{label}{separator}{text}\n" for text, label in ROWS)
    (tmp_path / "rows.txt").write_text(content, encoding="utf-8")
    assert get_fingerprint("rows.txt", "data.lines=labelled") == expected_fingerprint
    (tmp_path / "rows.txt").write_text(f"alone\n{content}", encoding="utf-8")
    assert "line 1: expected" in tavae.run_expecting_error(
        "prepare", "data.path=rows.txt", "data.lines=labelled"
    )


def test_json_lines_file_gives_same_corpus(expected_fingerprint, get_fingerprint, tmp_path):
    path = tmp_path / "rows.jsonl"
    path.write_text(
        "".join(json.dumps({"label": label, "Text": text}) + "\n\n" for text, label in ROWS)
    )
    assert get_fingerprint(path) == expected_fingerprint


def test_gzip_file_is_decompressed_and_truncation_is_rejected(
    expected_fingerprint, get_fingerprint, tavae, tmp_path
):
    csv_path = write_csv(tmp_path / "rows.csv", [HEADER, *ROWS], "cp1252", delimiter=";")
    path = tmp_path / "rows.CSV.gz"
    path.write_bytes(gzip.compress(csv_path.read_bytes()))
    assert get_fingerprint(path) == expected_fingerprint
    assert tavae("prepare", f"data.path={path}")["name"] == "rows"
    path.write_bytes(path.read_bytes()[:-20])
    assert "not a valid gzip file" in tavae.run_expecting_error("prepare", f"data.path={path}")


def test_excel_workbook_gives_same_corpus(
    expected_fingerprint, get_fingerprint, tavae, tmp_path, caplog
):
    workbook = openpyxl.Workbook()  # its default first sheet stays empty
    sheet = workbook.create_sheet("Requests")
    rows = [(text.replace(" ", "_x000D_\n", 1), label) for text, label in ROWS]  # Excel's CRLF
    for row in [("My data",), (), (" Text", "LABEL"), *rows[:9], (), (None, "x"), *rows[9:]]:
        sheet.append(row)
    path = tmp_path / "rows.xlsx"
    workbook.save(path)
    assert get_fingerprint(path) == expected_fingerprint
    assert "1 of its rows had no text" in caplog.text
    workbook.create_sheet("Notes").append(["More"])
    workbook.save(path)
    assert "data.sheet to one of 'Requests', 'Notes'" in tavae.run_expecting_error(
        "prepare", f"data.path={path}"
    )
    assert get_fingerprint(path, "data.sheet=requests") == expected_fingerprint


def test_parquet_shards_give_same_corpus(expected_fingerprint, get_fingerprint, tavae, tmp_path):
    texts, labels = zip(*ROWS, strict=True)
    table = pyarrow.table({"id": range(len(ROWS)), "Label": labels, "text": texts})
    directory = tmp_path / "shards"
    directory.mkdir()
    for shard_index, rows in enumerate((table[:50], table[50:])):
        parquet.write_table(
            rows, directory / f"train-0{shard_index}-of-02.parquet", row_group_size=7
        )
    assert get_fingerprint(directory) == expected_fingerprint
    assert "must be a string" in tavae.run_expecting_error(
        "prepare", f"data.path={directory}", "data.text=id"
    )


def test_encoding_is_detected_after_megabytes_of_ascii(tmp_path):
    content = "plain words\n" * 400_000 + "the café was naïve, wasn’t it\n"
    path = tmp_path / "late.txt"
    for encoding in ("utf-8", "cp1252"):
        path.write_text(content, encoding)
        assert "".join(read_lines(path)) == content


def test_input_over_size_limit_is_rejected(tavae, tmp_path, monkeypatch):
    (tmp_path / "long.txt.gz").write_bytes(gzip.compress(b"ok\n" + b"a" * (MAX_LINE_LENGTH + 1)))
    assert "line 2: over 10,000,000" in tavae.run_expecting_error(
        "prepare", "data.path=long.txt.gz"
    )
    write_csv(tmp_path / "rows.csv", [HEADER, *ROWS])
    for constant_name, limit, message in (
        ("MAX_DISTINCT_WORDS", 5, "over 5 distinct words"),
        ("MAX_LABELS", 0, "over 0 labels"),
    ):
        monkeypatch.setattr(f"tavae_dist.data.prepare.stream.{constant_name}", limit)
        assert message in tavae.run_expecting_error("prepare", "data.path=rows.csv")


def test_plain_text_and_single_column_csv_give_same_corpus(get_fingerprint, tmp_path):
    csv_path = write_csv(tmp_path / "rows.csv", [HEADER, *ROWS])
    text_path = tmp_path / "rows.txt"
    column_path = tmp_path / "column.csv"
    text_path.write_text("".join(f" {text}\r\n\r\n" for text, _ in ROWS), encoding="utf-16")
    column_path.write_text("text\n" + "".join(f"{text}\n" for text, _ in ROWS), encoding="utf-8")
    assert (
        get_fingerprint(text_path)
        == get_fingerprint(column_path)
        == get_fingerprint(csv_path, "data.label=null")
    )


def test_labels_may_be_numbers_or_missing(tavae, tmp_path):
    labels = [{"stars": 1}, {"stars": 1.0}, {"stars": 2}, {"stars": None}, {}]
    path = tmp_path / "rows.jsonl"
    rows = [json.dumps({"text": text, **labels[index % 5]}) for index, (text, _) in enumerate(ROWS)]
    path.write_text("\n".join(rows))
    manifest = tavae("prepare", f"data.path={path}", "data.label=stars")
    assert manifest["labels"] == ["1", "2"]
    assert sum(manifest["sentences"].values()) == len(ROWS)
    assert "no column 'star'" in tavae.run_expecting_error(
        "prepare", f"data.path={path}", "data.label=star"
    )


@pytest.mark.parametrize(
    ("name", "content", "message"),
    [
        ("a.csv", b"text,label\nfine,x\none, two,y\n", "line 3: 3 cells"),
        ("a.csv", b'text,label\nfine,x\n"open,z\nmore,y\n', "line 3"),
        ("a.csv", b"a,b\nfine,x\n", "1: 'a', 2: 'b'"),
        ("a.csv", b"review,comment\nfine,x\n", "cannot detect the text column"),
        ("a.csv", b"text,class,topic\nfine,x,y\n", "several columns could be the label"),
        ("a.csv", b"text,split\na b,train\nc d,test\ne f,other\n", "line 4: the split 'other'"),
        ("a.csv", b"text,label\np,a b c,x\nq,d e f,x\n", "line 2: 3 cells"),
        ("a.json", b'{"a": ["x y"], "b": ["z"]}', "the keys are ['a', 'b']"),
        ("a.json", b'[\n{"text": "a"},\n{"text": }]', "line 3: invalid JSON"),
        ("a.tar.gz", b"", "is an archive. Extract it"),
        ("a.zip", b"text,label", "Cannot extract"),
        ("a.csv", b"text,label\n", "has no text"),
        ("a.txt", b"", "has no text"),
        ("a.txt", b"one line\nanother\n", "needs at least 20"),
        (
            "a.txt",
            "".join(f"the {index % 7} of {index // 7}\n" for index in range(49)).encode(),
            "0 topic words",
        ),
        ("a.jsonl", b'{"text": "a"}\n{oops\n', "line 2: invalid JSON"),
        ("a.jsonl", b'{"text": "a"}\n["a"]\n', "line 2: expected an object"),
        ("a.jsonl", b'{"text": ["a"]}\n', "must be a string"),
        ("a.docx", b"PK\x03\x04" + bytes(range(256)) * 4, "not a text file"),
        ("a.xlsx", b"text,label\n", "not an Excel workbook"),
        ("a.parquet", b"text,label\n", "not a valid Parquet file"),
    ],
)
def test_invalid_file_reports_cause(name, content, message, tavae, tmp_path):
    (tmp_path / name).write_bytes(content)
    assert message in tavae.run_expecting_error("prepare", f"data.path={name}")
