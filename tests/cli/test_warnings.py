"""A run's warnings in `status`, `submit`, `results`, `tune` and the report."""

import csv
import json
import shutil
import sqlite3
from contextlib import closing
from pathlib import Path

import pytest
from lxml import html
from markdown_it import MarkdownIt
from simulated_sweep import create_sweep, simulate_sweep
from stored_runs import FINISHED_RUN, extract_release_output, update_json, write_seed_run

from tavae_dist.files import write_json
from tavae_dist.report.formats import escape_latex
from tavae_dist.storage.run_warnings import WarningNotes, collapse_repeated_warnings, read_warnings
from tavae_dist.sweep.result import write_sweep_result

COLLAPSED = "z_s has collapsed: it encodes {:.2f} nats about its sentence."
WITHHELD = r"=ppl is withheld for <b>x</b> | **y** \input{z} 5%"


@pytest.fixture(scope="module")
def release_output(tmp_path_factory):
    return extract_release_output(tmp_path_factory.mktemp("release"))


@pytest.fixture
def seed_runs(release_output, tmp_path):
    """Three seeds. The first has no `ppl`, and the last has no warning."""
    output_directory = tmp_path / "runs"
    return [
        write_seed_run(release_output, output_directory, 0, [WITHHELD, COLLAPSED.format(0)], "ppl"),
        write_seed_run(release_output, output_directory, 1, [COLLAPSED.format(0.1)]),
        write_seed_run(release_output, output_directory, 2),
    ]


def read_csv(path):
    with Path(path).open(encoding="utf-8-sig", newline="") as file:
        return list(csv.DictReader(file))


def find_line(text, start):
    return next(line for line in text.splitlines() if line.startswith(start))


@pytest.mark.parametrize("command", ["status", "results"])
def test_run_rows_have_markers_and_texts(command, tavae, seed_runs):
    actual = [run["warnings"] for run in tavae(command)["runs"]]
    assert actual == [[WITHHELD, COLLAPSED.format(0)], [COLLAPSED.format(0.1)], []]
    text = tavae.run_text(command)
    markers = [
        [word for word in find_line(text, f"seed{seed}").split() if word.startswith("W")]
        for seed in range(3)
    ]
    assert markers == [["W1", "W2"], ["W2"], []]
    assert f"Warning W1: {WITHHELD} (Run seed0.)" in text
    assert f"W2: {COLLAPSED.format(0)} (2 runs. The numbers are those of run seed0.)" in text


def test_warning_of_100_runs_is_printed_once(tavae, release_output, tmp_path):
    for seed in range(100):
        write_seed_run(release_output, tmp_path / "runs", seed, [COLLAPSED.format(seed / 200)])
    text = tavae.run_text("status")
    assert text.count("has collapsed") == text.count("100 runs") == 1


def test_only_warnings_that_differ_in_numbers_are_merged():
    texts = ["Topics 1 and 2 match.", "Topics 1 and 3, 4 and 5 match.", "No bleu_3.", "No bleu_4."]
    assert WarningNotes().add_runs({"a": texts}) == "W1 W2 W3"
    assert collapse_repeated_warnings(texts) == [f"{texts[0]} (1 more like this.)", *texts[2:]]


@pytest.mark.parametrize("expected", [[], ['a "]", \\', "ü\n"], ["long " * 50] * 40])
def test_warnings_of_any_length_are_read(expected, tmp_path):
    path = tmp_path / "result.json"
    write_json(path, {"note": '"warnings": ["no"]', "warnings": expected, "metrics": {}})
    assert read_warnings(path) == expected


def test_status_lists_run_with_corrupt_result(tavae, seed_runs):
    (seed_runs[2] / "result.json").write_text("{")
    assert "result.json is corrupt" in tavae("status")["runs"][2]["warnings"][0]


def test_group_shows_warnings_and_seed_count_of_partial_mean(tavae, seed_runs):
    text = tavae.run_text("results", "--group", "--metrics=ppl,kl_s", "--csv=groups.csv")
    row = find_line(text, "tavae")
    assert "W1(1/3) W2(2/3)" in row
    assert row.count("(n=") == row.count("(n=2)") == 1
    expected = [WITHHELD, COLLAPSED.format(0), COLLAPSED.format(0.1)]
    (group,) = tavae("results", "--group")["groups"]
    assert (group["warnings"], list(group["warnings_by_run"])) == (expected, ["seed0", "seed1"])
    actual = [(row["n"], row["warnings"]) for row in read_csv("groups.csv")]
    assert actual == [(count, "'" + " | ".join(expected)) for count in ("2", "3")]

    tavae("results", "--metrics=ppl", "--csv=runs.csv")
    actual = [row["warnings"] for row in read_csv("runs.csv")]
    assert actual == [f"'{WITHHELD} | {COLLAPSED.format(0)}", COLLAPSED.format(0.1), ""]


def test_report_marks_cells_and_escapes_notes_in_every_format(tavae, seed_runs):
    files = {name: Path(path) for name, path in tavae("report")["files"].items()}
    markdown = MarkdownIt("commonmark").enable("table").render(files["markdown"].read_text())
    for page in map(html.fromstring, (files["html"].read_text(), markdown)):
        cell = page.xpath("//td[contains(., 'n=2, 1 without this metric')]")[0]
        assert cell.xpath("sup/text()") == ["W1 W2"]
        note = cell.xpath("following::p")[0].text_content()
        assert note == f"W1 Warning: {WITHHELD} (Run seed0.)"
        assert not page.xpath("//b | //strong")
    latex = files["latex"].read_text()
    assert r"\remark{n=2, 1 without this metric} \textsuperscript{W1 W2}" in latex
    assert rf"\textsuperscript{{W1}} Warning: {escape_latex(WITHHELD)}" in latex
    (row,) = (row for row in read_csv(files["csv"]) if row["column"] == "ppl")
    assert row["warnings"] == f"'{WITHHELD} | {COLLAPSED.format(0)} | {COLLAPSED.format(0.1)}"


def test_sweep_shows_warnings_and_metric_that_first_seed_lacks(tavae, seed_runs, monkeypatch):
    for run_directory in seed_runs:
        result = json.loads((run_directory / "result.json").read_text())
        update_json(
            run_directory / "result.json",
            metrics=result["metrics"] | {"valid_objective": 0.5},
            protocols=result["protocols"] | {"valid_objective": "a protocol"},
        )
    sweep = create_sweep(seed_runs[0].parent, trials=1, rungs=1, seeds=2)
    planner, _ = simulate_sweep(sweep)
    (trial,) = planner.trials
    for run, seed in zip(trial.runs, (1, 0, 2), strict=True):  # the first is the search run
        run.folder = seed_runs[seed].name
    sweep.write_trial(trial)
    write_sweep_result(planner)
    monkeypatch.setattr("tavae_dist.sweep.start.start_sweep", lambda overrides: sweep)

    (best,) = tavae("tune")["best"]
    assert best["warnings"] == [COLLAPSED.format(0.1)]
    assert best["retrained"]["a"]["warnings"] == [WITHHELD, COLLAPSED.format(0)]
    text = tavae.run_text("tune")
    assert find_line(text, "Best on").endswith("(warnings: W1)")
    assert "(n=1)" in find_line(text, "a ")
    assert find_line(text, "a ").endswith("W1(1/2) W2(1/2)")
    assert f"Warning W2: {WITHHELD}" in text

    rows = read_csv(tavae("report")["files"]["csv"])
    cells = {(row["table"][:11], row["column"]): row for row in rows}
    assert cells["Best trials", "ppl"]["remark"] == "n=1, 1 without this metric"
    assert WITHHELD in cells["Best trials", "ppl"]["warnings"]
    for key in (("Best settin", "Search objective"), ("Trials", "Objective on a")):
        assert cells[key]["warnings"] == COLLAPSED.format(0.1)


def test_submit_shows_warnings_of_finished_runs(tavae, release_output, tmp_path):
    shutil.copytree(release_output.parent, tmp_path, dirs_exist_ok=True)
    update_json(min(tmp_path.glob("runs/lda-*/result.json")), warnings=[WITHHELD])
    expected = json.loads(
        (Path(__file__).parents[1] / "release/version_1/expected.json").read_text()
    )
    arguments = [text for text in expected["study"]["arguments"] if text != "--dry-run"]
    assert f"Warning W1: {WITHHELD}" in tavae.run_text(*arguments, "data.preparation_version=1")


def test_rows_without_warnings_column_are_indexed_again(tavae, seed_runs):
    expected = tavae("results")
    # The stamps stay current, so only the missing warnings can cause indexing.
    for sql in ("ALTER TABLE runs DROP COLUMN warnings", "UPDATE runs SET warnings = NULL"):
        with closing(sqlite3.connect("runs/results.sqlite")) as connection, connection:
            connection.execute(sql)
        assert tavae("results") == expected


def test_released_rows_of_other_directory_have_unknown_warnings(tavae, release_output, tmp_path):
    (tmp_path / "runs").mkdir()
    shutil.copy(release_output / "results.sqlite", tmp_path / "runs")
    (run,) = tavae("results", f"id={FINISHED_RUN[-12:]}")["runs"]
    assert "are unknown" in run["warnings"][0]
