"""Expansion of studies into runs, and their submission without SLURM."""

import json
import subprocess

import pytest
from support import ABLATIONS, TAVAE_COMMAND

from tavae_dist.config.overrides import parse_overrides
from tavae_dist.launch.study import expand_study

STUDY = "study=tavae_all"


@pytest.fixture
def build_study(tmp_path):
    def expand_with_overrides(*overrides):
        return expand_study(parse_overrides([STUDY, f"output={tmp_path}", *overrides]))

    return expand_with_overrides


def test_study_uses_available_corpora_and_records_absent_ones(build_study):
    study = build_study()
    assert list(study.record.missing_corpora) == ["apnews", "imdb", "bnc", "ptb", "yelp15"]
    assert "`tavae prepare data=ptb` downloads it" in study.record.missing_corpora["ptb"]
    assert len(study.record.entries) == 20 * 3
    recipes = {run.directory.path.name: run.config.recipe for run in study.runs}
    paper_entries = [entry for entry in study.record.entries if entry.configuration != "default"]
    assert [recipes[entry.folder] for entry in paper_entries] == ["paper"] * 19 * 3
    assert len({entry.folder for entry in paper_entries}) == 19 * 3


def test_corpus_gets_the_runs_of_its_tables_without_duplicates(build_study):
    runs = build_study("study=ctermgan_all", "data=cr", "seeds=1").runs
    assert sorted((run.config.model.name, run.config.recipe) for run in runs) == [
        ("conditioned_lstm", "paper"),
        ("ctermgan", "paper"),
        ("ctermgan", "tuned"),
        ("ctermgan_mle", "paper"),
        ("relgan", "paper"),
    ]
    study = build_study("study=ctermgan_all", "data=coco", "seeds=1")
    # The configuration with beta=0.1 is identical to the paper's configuration.
    assert (len(study.record.entries), len(study.runs)) == (15, 14)


def test_overrides_select_runs_and_do_not_replace_ablation_settings(build_study):
    runs = build_study("data=coco", "seeds=2", "seed=5", "model.flow_depth=3", "only=table_2").runs
    assert {run.record["data"] for run in runs} == {"coco"}
    assert {run.config.seed for run in runs} == {5, 6}
    assert sorted(run.config.model.flow_depth for run in runs) == [0, 0, 3, 3, 5, 5, 20, 20]
    assert len(build_study("data=coco", "seeds=1", "model.lambda_d=0", ABLATIONS).runs) == 3


def test_override_applies_only_to_models_that_have_the_key(build_study):
    overrides = ["only=full,default,lda", "seeds=1", "model.passes=7", "model.hidden_size=9"]
    tavae_run, lda_run = build_study("data=cr", "recipe=quick", *overrides).runs
    assert tavae_run.config.model.hidden_size == 9
    assert lda_run.config.model.passes == 7
    assert tavae_run.config.recipe == lda_run.config.recipe == "quick"


def test_bnc_epoch_count_applies_only_to_the_paper_recipe(build_study, requests_csv):
    def get_epoch_count(*overrides):
        corpus_overrides = ["data=bnc", f"data.path={requests_csv}"]
        study = build_study(*corpus_overrides, "only=full", "seeds=1", *overrides)
        return study.runs[0].config.train.epochs

    assert get_epoch_count() == 100
    assert get_epoch_count("recipe=quick") == 20
    assert get_epoch_count("train.epochs=3") == 3


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        ([], "Name a study"),
        (["study=all"], "Choose from: ctermgan_all, tavae_all"),
        ([STUDY, "seeds=0"], "seeds=0"),
        ([STUDY, "model.topcs=3"], "model.topics?"),
        ([STUDY, "recipe=quik"], "Unknown recipe=quik"),
        ([STUDY, "only=ful"], "Unknown only=ful"),
        ([STUDY, "cluster=moon"], "Choose from: local, slurm"),
        ([STUDY, "cluster=local", "cluster.partition=x"], "cluster.partition"),
    ],
)
def test_invalid_override_submits_nothing(overrides, message, tavae, tmp_path):
    assert message in tavae.run_expecting_error("submit", *overrides)
    assert not list(tmp_path.iterdir())


def test_missing_sbatch_suggests_the_local_cluster(tavae, tiny_settings, monkeypatch):
    monkeypatch.setenv("PATH", "")
    assert "add cluster=local" in tavae.run_expecting_error("submit", STUDY, *tiny_settings)
    assert tavae("status")["runs"] == []


def test_local_study_trains_each_run_once(tavae, tiny_settings, trained_run):
    cluster_settings = ["cluster=local", "cluster.parallel=2"]
    arguments = ["submit", STUDY, ABLATIONS, *cluster_settings, "seeds=1", *tiny_settings]
    assert tavae(*arguments)["submitted"] == 4
    runs_by_id = {run["id"]: run for run in tavae("results")["runs"]}
    assert [run["status"] for run in runs_by_id.values()] == ["done"] * 4
    assert runs_by_id[trained_run["id"]]["metrics"] == trained_run["metrics"]
    assert tavae(*arguments)["submitted"] == 0
    report = tavae("report")
    assert (report["runs"], report["figures"]) == ({"done": 4}, 4)


def test_failed_run_sets_the_exit_code_and_does_not_stop_other_runs(tiny_settings, tmp_path):
    # lambda_info overflows float32, so every configuration except no_info diverges.
    settings = ["model.lambda_info=1e300", "model.lambda_d=0", ABLATIONS, "model.flow_depth=0"]
    arguments = ["submit", STUDY, "cluster=local", "seeds=1", *tiny_settings, *settings, "--json"]
    process = subprocess.run(
        [*TAVAE_COMMAND, *arguments], cwd=tmp_path, capture_output=True, timeout=200
    )
    assert process.returncode == 1
    assert sorted(run["status"] for run in json.loads(process.stdout)["runs"]) == ["done", "failed"]


def test_dry_run_prints_the_sbatch_script_without_slurm(tavae, tiny_settings, monkeypatch):
    monkeypatch.setenv("PATH", "")
    settings = [
        *tiny_settings,
        ABLATIONS,
        "seeds=2",
        "output=my runs",
        "cluster.partition=gpu",
        "cluster.gpu_type=a100",
        "cluster.memory=null",
        "cluster.array_limit=2",
        "cluster.runs_per_gpu=3",
    ]
    stdout = tavae.run_text("submit", STUDY, *settings, "device=auto", "--dry-run")
    for option in ("partition=gpu", "gres=gpu:a100:1", "array=0-2%2", "cpus-per-task=3"):
        assert f"#SBATCH --{option}\n" in stdout
    assert "--mem" not in stdout
    assert "Would submit 8 of the study's 8 runs" in stdout
    assert tavae("status", "output=my runs")["runs"] == []


@pytest.mark.parametrize(
    ("overrides", "message"),
    [
        (["ranks=3", "cluster.nodes=2"], "ranks=3 must be a multiple of cluster.nodes=2"),
        (["ranks=2", "cluster.runs_per_gpu=2"], "only single-rank runs can share a GPU"),
        (["output=50%"], "SLURM does not treat literally"),
        (["output=a:b"], "cannot import"),
    ],
)
def test_invalid_job_settings_are_rejected(overrides, message, tavae, tiny_settings):
    assert message in tavae.run_expecting_error(
        "submit", STUDY, *tiny_settings, "only=full", *overrides, "--dry-run"
    )
