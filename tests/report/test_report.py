"""Study reports. The run directories are real, and the tests write results with known values."""

import csv
import shutil
import subprocess
from pathlib import Path

import pytest
import yaml
from hypothesis import given
from hypothesis import strategies as st
from lxml import html
from markdown_it import MarkdownIt
from support import ROOT

from tavae_dist.config.compose import compose_study
from tavae_dist.config.overrides import parse_overrides
from tavae_dist.files import write_json
from tavae_dist.launch.study import expand_study
from tavae_dist.report.collect import CorpusInfo
from tavae_dist.report.formats import escape_latex, escape_markdown
from tavae_dist.report.published import Paper
from tavae_dist.storage.study_record import StudyRecord

# Unless it is escaped, this text is markup in every format of the report.
MARKUP_TEXT = r'=1+1 <script>x</script> <b>&amp; **a** [l](u) `c` | $m$ \input{f} % # ~ ^^5c_ -- "'
MARKDOWN_PARSER = MarkdownIt("commonmark").enable(["table", "strikethrough"])
PAPERS = yaml.safe_load((ROOT / "tavae_dist" / "report" / "published.yaml").read_bytes())
# The rows of published.yaml that are not configurations of the paper's study.
PUBLISHED_BASELINES = {
    "tavae": {
        "APo-VAE", "DVAE", "iVAE", "LSTM+LDA", "rGBN-RNN", "TATGM", "TCNLM", "TDLM", "Topic-RNN",
        "TGVAE", "TGVAE, 10 topics", "TGVAE, 30 topics", "TGVAE, 50 topics",
        "VRTM", "VRTM, 10 topics", "VRTM, 30 topics", "VRTM, 50 topics",
    },
    "ctermgan": {
        "RNNLM", "SentiGAN (k=1)", "SentiGAN (k=2)", "SeqGAN",
        "TGVAE, 10 topics", "TGVAE, 50 topics",
    },
}  # fmt: skip
STUDY_ARGUMENTS = ("study=ctermgan_all", "data=cr")
LABEL_TABLE = "Table 3"


def create_study_runs(*arguments):
    """Save a study and its untrained runs, and return the runs by configuration and seed."""
    study = expand_study(parse_overrides([*STUDY_ARGUMENTS, *arguments]))
    for run in study.runs:
        run.save()
    study.record.save(Path("runs"))
    runs = {run.directory.path.name: run for run in study.runs}
    return {(entry.configuration, entry.seed): runs[entry.folder] for entry in study.record.entries}


def write_result(run, **metrics):
    topic = {"id": 0, "name": MARKUP_TEXT, "words": [MARKUP_TEXT], "samples": [MARKUP_TEXT, "b"]}
    result = {
        "metrics": metrics,
        "protocols": dict.fromkeys(metrics, "test protocol"),
        "eval": run.config.eval.explicit_settings,
        "topics": [topic],
        "warnings": [],
    }
    write_json(run.directory.result_file, result)


def generate_csv_rows(tavae):
    """Run `tavae report` and return the rows of report.csv, one per table cell."""
    with Path(tavae("report")["files"]["csv"]).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def get_cell(csv_rows, title_prefix, row_label, column):
    """Return the only CSV row with this table, row label and column."""
    (cell,) = (
        cell
        for cell in csv_rows
        if cell["table"].startswith(title_prefix)
        and (cell["row"], cell["column"]) == (row_label, column)
    )
    return cell


@pytest.fixture
def study_runs(tavae):
    """A study with two finished runs, a failed run, a deleted run and queued runs."""
    runs = create_study_runs("only=full,relgan,default")
    write_result(runs["full", 0], novelty=0.5, label_accuracy=0.9)
    write_result(runs["full", 1], novelty=0.6, label_accuracy=0.9)
    runs["full", 2].directory.write_state("failed", error=MARKUP_TEXT)
    shutil.rmtree(runs["relgan", 0].directory.path)
    return runs


def test_cell_has_mean_std_seed_count_runs_and_published_value(tavae, study_runs):
    rows = generate_csv_rows(tavae)
    cell = get_cell(rows, LABEL_TABLE, "CTERM-GAN", "novelty")
    assert [float(cell[key]) for key in ("mean", "sd", "n")] == pytest.approx([0.55, 0.005**0.5, 2])
    expected_run_names = [study_runs["full", seed].directory.path.name for seed in (0, 1)]
    assert cell["runs"].split() == expected_run_names
    assert (cell["corpus"], cell["protocol"]) == ("cr", "test protocol")
    assert (cell["quoted"], cell["comparable"]) == ("0.539", "False")
    assert cell["remark"] == "n=2, 1 failed"
    accuracy_cell = get_cell(rows, LABEL_TABLE, "CTERM-GAN", "label_accuracy")
    assert "separately trained classifiers" in accuracy_cell["caveat"]
    assert get_cell(rows, LABEL_TABLE, "RelGAN", "novelty")["remark"] == "1 missing, 2 queued"
    assert get_cell(rows, LABEL_TABLE, "Conditioned LSTM", "novelty")["remark"] == "not submitted"
    baseline_cell = get_cell(rows, LABEL_TABLE, "SeqGAN", "novelty")
    assert (baseline_cell["quoted"], baseline_cell["comparable"]) == ("0.437", "False")
    assert "does not train this model" in baseline_cell["caveat"]
    size_cell = get_cell(rows, "Corpora", "cr", "Total")
    assert (size_cell["text"], size_cell["quoted"]) == ("1,524", "1,525")
    assert (size_cell["corpus"], size_cell["comparable"]) == ("", "")


def test_corpus_without_readable_runs_is_reported_as_missing(tavae):
    runs = create_study_runs("only=full", "seeds=2")
    shutil.rmtree(runs["full", 0].directory.path)
    (runs["full", 1].directory.path / "run.json").write_text("{")
    rows = generate_csv_rows(tavae)
    cell = get_cell(rows, LABEL_TABLE, "CTERM-GAN", "novelty")
    assert (cell["remark"], cell["comparable"]) == ("1 missing, 1 unreadable", "False")
    assert not [row for row in rows if row["table"] == "Corpora"]


def test_recipe_override_omits_rows_of_other_recipes(tavae):
    runs = create_study_runs("recipe=quick", "seeds=1")
    write_result(runs["full", 0], novelty=0.5)
    row_labels = {cell["row"] for cell in generate_csv_rows(tavae)}
    configurations = compose_study("ctermgan_all", {}).configurations
    assert configurations["relgan"]["label"] in row_labels
    assert configurations["default"]["label"] not in row_labels


def test_submissions_merge_seeds_and_keep_different_corpora_separate(tavae, study_runs):
    arguments = ("only=full", "seeds=1")
    write_result(create_study_runs(*arguments, "seed=7")["full", 7], novelty=1.0)
    write_result(create_study_runs(*arguments, "data.min_count=5")["full", 0], novelty=0.1)
    actual = sorted(
        (float(cell["mean"]), cell["n"], "preprocessed differently" in cell["caveat"])
        for cell in generate_csv_rows(tavae)
        if (cell["row"], cell["column"]) == ("CTERM-GAN", "novelty")
    )
    assert actual == [(pytest.approx(0.1), "1", True), (pytest.approx(0.7), "3", False)]


def test_runs_before_and_after_recipe_edit_are_not_averaged(tavae, study_runs, tmp_path):
    tavae("init")
    recipe_file = tmp_path / "configs" / "recipe" / "ctermgan" / "paper.yaml"
    recipe_file.write_text(recipe_file.read_text().replace("epochs: 150", "epochs: 9"))
    write_result(create_study_runs("only=full", "seeds=1")["full", 0], novelty=0.1)
    rows = generate_csv_rows(tavae)
    assert get_cell(rows, LABEL_TABLE, "CTERM-GAN", "novelty")["remark"] == "n=1"
    assert get_cell(rows, "Samples", "ctermgan, paper", "novelty")["n"] == "2"

    shutil.rmtree("runs/studies")
    rows = generate_csv_rows(tavae)
    seed_counts = [cell["n"] for cell in rows if cell["column"] == "novelty" and cell["n"]]
    assert sorted(seed_counts) == ["1", "2"]


@pytest.mark.parametrize(
    ("settings", "corpus_name", "train_size", "vocabulary_size", "expected_caveat"),
    [
        ({"recipe": "paper"}, "ptb", 42068, 10003, None),
        ({"train.epochs": "2"}, "ptb", 42068, 10003, "overrides the paper's settings"),
        ({}, "ptb-modified", 42068, 10003, "not the published one"),
        ({}, "ptb", 20000, 10003, "corpus size differs"),
        ({}, "ptb", 42068, 12000, "vocabulary size differs"),
    ],
)
def test_published_value_is_comparable_only_with_same_corpus_and_settings(
    settings, corpus_name, train_size, vocabulary_size, expected_caveat
):
    statistics = {key: {"train": train_size} for key in ("documents", "sentences", "words")}
    statistics |= {"vocabulary": vocabulary_size, "topic_vocabulary": 9}
    corpus = CorpusInfo(corpus_name, corpus_name, "ptb", {"statistics": statistics, "changes": {}})
    paper = Paper(StudyRecord("tavae_all", settings, compose_study("tavae_all", {}), [], {}))
    value = paper.find_value("table_1", "lstm_lm", corpus, "ppl", is_trained=True)
    assert value.text == "116.2"
    assert value.is_comparable is (expected_caveat is None)
    if expected_caveat:
        assert expected_caveat in value.caveat


def test_submission_with_other_overrides_gets_separate_section(tavae, study_runs):
    create_study_runs("only=full", "train.epochs=2")
    markdown = Path(tavae("report")["files"]["markdown"]).read_text(encoding="utf-8")
    headings = [line for line in markdown.splitlines() if line.startswith("## ")]
    assert headings == ["## CTERM-GAN"] * 2
    assert markdown.count("with the overrides: train.epochs=2") == 1


@pytest.mark.parametrize("format_name", ["html", "markdown"])
def test_page_escapes_markup_and_links_cells_to_their_runs(format_name, tavae, study_runs):
    source = Path(tavae("report")["files"][format_name]).read_text(encoding="utf-8")
    page = html.fromstring(source if format_name == "html" else MARKDOWN_PARSER.render(source))
    # The text is a topic's name, word and sample, and the failed run's error.
    assert page.text_content().count(MARKUP_TEXT) == 4
    assert not page.xpath("//script | //b | //strong | //code")
    assert {link.removeprefix("#") for link in page.xpath("//@href")} <= set(page.xpath("//@id"))
    for cell_text, configuration in (("0.550", "full"), ("1 missing", "relgan")):
        anchor = page.xpath(f"//td[contains(., '{cell_text}')]/a/@href")[0].removeprefix("#")
        (row,) = page.xpath(f"//tr[descendant-or-self::*/@id='{anchor}']")
        assert study_runs[configuration, 1].directory.path.name in row.text_content()


def test_csv_escapes_spreadsheet_formulas(tavae, study_runs):
    fields = [field for row in generate_csv_rows(tavae) for field in row.values()]
    assert f"'{MARKUP_TEXT}" in fields
    assert not [field for field in fields if field.startswith(("=", "+", "-", "@"))]


@given(st.text(r"\`*_[]()<>|&~$#!-+=:/.;a 1", min_size=1).map(str.strip).filter(bool))
def test_escaped_text_round_trips_through_markdown_table(text):
    page = html.fromstring(MARKDOWN_PARSER.render(f"|h|\n|-|\n| {escape_markdown(text)} |"))
    (cell,) = page.xpath("//td")
    assert cell.text == text
    assert not cell.xpath("*")


def test_escape_latex_escapes_commands_and_ligatures():
    expected = r"\textbackslash{}x\{a\_b\} 5\% \$\#\& \textasciicircum{}\textasciitilde{} -{}- a-b"
    assert escape_latex(r"\x{a_b} 5% $#& ^~ -- a-b") == expected


@pytest.mark.slow
@pytest.mark.skipif(not shutil.which("pdftotext"), reason="needs pdflatex and pdftotext")
def test_latex_compiles_and_prints_markup_literally(tavae, study_runs):
    report_directory = Path(tavae("report")["files"]["latex"]).parent
    for command in (["pdflatex", "-halt-on-error", "report"], ["pdftotext", "-raw", "report.pdf"]):
        subprocess.run(command, cwd=report_directory, check=True, stdin=subprocess.DEVNULL)
    pdf_text = "".join((report_directory / "report.txt").read_text(encoding="utf-8").split())
    assert r"<b>&amp;**a**[l](u)" in pdf_text
    assert r"$m$\input{f}%#" in pdf_text


def test_run_outside_any_study_gets_default_tables_and_plots(tavae, trained_run, tmp_path):
    output_directory = Path(trained_run["run_dir"]).parent
    report = tavae("report", f"output={output_directory}", "--to", tmp_path / "report")
    assert (report["runs"], report["figures"]) == ({"done": 1}, 2)
    page = html.parse(report["files"]["html"]).getroot()
    assert f"{trained_run['metrics']['ppl']:.1f} n=1" in page.text_content()
    samples = trained_run["topics"][0]["samples"]
    assert any(samples)
    assert "\n".join(f"• {sample}" for sample in samples) in page.text_content()
    assert [source.partition(":")[0] for source in page.xpath("//@src")] == ["data"] * 2
    assert "has no runs" in tavae.run_expecting_error("report")


@pytest.mark.parametrize("paper_name", ["tavae", "ctermgan"])
def test_published_tables_match_study_tables(paper_name):
    study = compose_study(f"{paper_name}_all", {})
    tables = PAPERS[paper_name]["tables"]
    baseline_names = set()
    for table_name, table in tables.items():
        table_config = study.tables[table_name]
        assert set(table["metrics"]) <= set(table_config.metrics)
        assert set(table["data"]) <= set(table_config.data or study.data)
        for values in table["rows"].values():
            assert len(values) == len(table["data"]) * len(table["metrics"])
        # A configuration's values are shown only if a study table lists it. Through a YAML alias,
        # several study tables can share one published table.
        listed_configurations = {
            configuration
            for name in tables
            if tables[name] is table
            for configuration in study.tables[name].rows
        }
        baseline_names |= table["rows"].keys() - listed_configurations
        column_keys = {*table["data"], *table["metrics"]}
        cell_keys = {f"{row_name} {key}" for row_name in table["rows"] for key in column_keys}
        assert set(table.get("caveats", ())) <= column_keys | cell_keys
    assert baseline_names == PUBLISHED_BASELINES[paper_name]


def test_published_bleu_f1_values_satisfy_equation_9():
    tables = PAPERS["tavae"]["tables"]
    flattened_tables = [
        [value for values in tables[name]["rows"].values() for value in values]
        for name in ("table_16a", "table_16b", "table_16c")
    ]
    triples = [triple for triple in zip(*flattened_tables, strict=True) if None not in triple]
    assert len(triples) > 140
    for bleu, self_bleu, bleu_f1 in triples:
        assert bleu_f1 == pytest.approx(2 / (1 / bleu + 1 / (1 - self_bleu)), abs=6e-4)
