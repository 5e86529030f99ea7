"""`train.epochs=auto`: the rule, the stored settings and the sentences that training loads."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from tavae_dist.config.epochs import MIN_EPOCHS, EpochRule
from tavae_dist.data.batches import TrainingBatchSampler
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.errors import InputError
from tavae_dist.models.registry import FAMILIES
from tavae_dist.runner.compose import compose_run
from tavae_dist.runner.define import define_run
from tavae_dist.runner.epochs import resolve_epochs
from tavae_dist.runner.run import Run
from tavae_dist.runner.train import build_task
from tavae_dist.sweep.define import define_sweep

RULES = [rule for family in FAMILIES.values() for rule in family.config_class.epoch_rules.values()]


@pytest.fixture
def define_requests_run(tmp_path, requests_csv):
    return lambda settings: define_run({"data.path": requests_csv, "output": tmp_path} | settings)


@pytest.mark.parametrize(
    ("sentence_count", "expected"),
    [
        (100, (8, 21, 10)),
        (8_999, (8, 21, 10)),  # COCO
        (15_000, (8, 18, 10)),  # CLINC150
        (100_000, (6, 7, 5)),
        (400_000, (3, 4, 3)),
        (10_000_000, (2, 2, 2)),
    ],
)
def test_default_recipes_have_documented_epochs_and_no_step_limit(sentence_count, expected):
    tavae, gan = (
        resolve_epochs(compose_run({"model": model}), sentence_count)
        for model in ("tavae", "ctermgan")
    )
    assert (tavae.train.epochs, gan.train.epochs, gan.model.semantic_epochs) == expected
    assert {config.train.max_steps or config.train.max_tokens for config in (tavae, gan)} == {None}


@given(rule=st.sampled_from(RULES), sentence_count=st.integers(2, 10**6), factor=st.floats(1, 100))
def test_step_count_grows_with_corpus_size_up_to_rounding(rule, sentence_count, factor):
    larger_count = round(sentence_count * factor)
    epochs, larger_epochs = rule.count_epochs(sentence_count), rule.count_epochs(larger_count)
    assert MIN_EPOCHS <= larger_epochs <= epochs
    assert larger_epochs * larger_count > (epochs - 1) * sentence_count
    assert rule.count_epochs(2 * sentence_count) * 2 * sentence_count > epochs * sentence_count


@pytest.mark.parametrize("model", ["tavae", "lstm_lm", "ctermgan", "conditioned_lstm"])
def test_stored_epochs_are_integers_and_not_listed_as_changes(model, define_requests_run):
    run = define_requests_run({"model": model})
    run.save()
    stored_run = Run.open(run.directory)
    assert stored_run.config == run.config
    assert stored_run.config.train.epochs == (
        8 if stored_run.config.model.family == "tavae" else 21
    )
    assert stored_run.record["changes"] == {}
    if model == "conditioned_lstm":
        assert stored_run.config.model.semantic_epochs == 0


def test_explicit_epochs_are_a_change_only_if_they_differ_from_auto(define_requests_run):
    default_record = define_requests_run({}).record
    assert define_requests_run({"train.epochs": "8"}).record == default_record
    assert define_requests_run({"device": "cuda", "ranks": 2}).record["id"] == default_record["id"]
    assert define_requests_run({"train.epochs": "3"}).record["changes"] == {"train.epochs": 3}
    paper_run = define_requests_run({"recipe": "paper", "train.epochs": "auto"})
    assert (paper_run.config.train.epochs, paper_run.record["changes"]) == (
        8,
        {"train.epochs": "auto"},
    )
    with pytest.raises(InputError, match=r"Bad value train\.epochs"):
        define_requests_run({"train.epochs": "0"})


def test_variant_is_the_same_on_corpora_with_different_epochs(
    define_requests_run, tmp_path, monkeypatch
):
    monkeypatch.setitem(
        FAMILIES["tavae"].config_class.epoch_rules, "train.epochs", EpochRule(8, 500)
    )
    small_run = define_requests_run({})
    large_run = define_run({"data": "cr", "output": tmp_path})
    assert (small_run.config.train.epochs, large_run.config.train.epochs) == (8, 6)
    assert small_run.record["variant"] == large_run.record["variant"]


@pytest.mark.parametrize(
    ("settings", "expected_id"),
    [
        ({"train.epochs": 8, "train.max_tokens": 2_400_000}, "594a6ada36a6"),
        (
            {"model": "ctermgan", "train.epochs": 21, "train.max_steps": 3000},
            "49c0072c07d8",
        ),
    ],
)
def test_step_limited_settings_keep_their_released_run_id(settings, expected_id, tmp_path):
    run = define_run({"data": "cr", "output": tmp_path, "train.drop_last": True} | settings)
    assert run.record["id"] == expected_id


@pytest.mark.parametrize(
    ("dimension", "expected"), [("[auto, 8]", "auto"), ("{low: 2, high: 9}", 8)]
)
def test_sweep_records_recipe_epochs_as_initial_value(dimension, expected, tmp_path, requests_csv):
    space_path = tmp_path / "space.yaml"
    space_path.write_text(f"search:\n  train.epochs: {dimension}")
    _, record = define_sweep({"space": space_path, "data.path": requests_csv, "output": tmp_path})
    assert record["own_values"] == {"train.epochs": expected}


@pytest.mark.parametrize("model", ["lstm_lm", "conditioned_lstm"])
def test_one_epoch_of_default_recipe_covers_every_sentence(model, define_requests_run):
    run = define_requests_run({"model": model, "train.epochs": 1})
    task = build_task(run, DistributedContext(torch.device("cpu")))
    split = task.corpus.splits["train"]
    batch_size = run.config.train.batch_size
    assert len(split) % batch_size
    sampler = TrainingBatchSampler(split, batch_size, run.config.seed, drop_last=False)
    indices = [sampler(step) for step in range(task.build_plan().step_count)]
    assert len(np.unique(indices)) == len(split)
