"""Runs of both models with a tiny pretrained decoder, through the command and the Python API."""

import math
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors.torch import load_file
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from support import (
    TAVAE_COMMAND,
    TINY,
    compute_flat_gradient,
    compute_losses,
    read_clinc_rows,
    run_json,
    write_csv,
)
from tiny_language_model import write_tiny_language_model
from transformers import AutoModelForCausalLM, AutoTokenizer

import tavae_dist
from tavae_dist.config.overrides import parse_overrides
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.errors import InputError
from tavae_dist.runner.define import define_run
from tavae_dist.runner.train import build_task
from tavae_dist.sweep.define import define_sweep

SHORT_RUN = [
    "recipe=pretrained",
    "device=cpu",
    "train.batch_size=8",
    "train.max_steps=4",
    "eval.samples=2",
    "eval.sentences=20",
    "eval.max_sentences=20",
]
SMALL_TAVAE = ["model.guide=labels", "model.latent_size=4", "model.softmax_words=200"]


@pytest.fixture(scope="module")
def cased_csv(tmp_path_factory):
    rows = [(f"{text.capitalize()}?", label) for text, label in read_clinc_rows(every=60)]
    return write_csv(tmp_path_factory.mktemp("corpus") / "cased.csv", [("text", "label"), *rows])


@pytest.fixture(scope="module")
def language_model(tmp_path_factory):
    return write_tiny_language_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def settings(cased_csv, language_model, tmp_path):
    paths = [f"data.path={cased_csv}", f"model.pretrained={language_model}"]
    return [*paths, f"output={tmp_path / 'runs'}", *SHORT_RUN]


def build_cpu_task(settings):
    run = define_run(parse_overrides(settings))
    run.save()
    return build_task(run, DistributedContext(torch.device("cpu")))


def test_tavae_run_supports_every_inference_command_and_export(tavae, settings, tmp_path):
    result = tavae("train", *settings, *SMALL_TAVAE)
    run = result["run_dir"]
    assert "per word" in result["protocols"]["ppl"]
    assert "<unk>" not in result["protocols"]["ppl"]
    assert "strength" in result["protocols"]["topic_copied"]
    weights = load_file(Path(run) / "model.safetensors")
    assert all("lora_" in name for name in weights if name.startswith("decoder.body"))

    assert "travel" in [topic["name"] for topic in tavae("topics", run)["topics"]]
    assert sum(tavae("infer", run, "Book a flight")["texts"][0]["topics"]) == pytest.approx(1)
    assert len(tavae("interpolate", run, "Book a flight", "My card")["samples"]) == 6
    assert len(tavae("transfer", run, "Book a flight", "--label", "banking")["samples"]) == 1
    samples = tavae("generate", run, "--label", "travel", "--seed", 1)["samples"]
    assert any(character.isupper() for character in "".join(samples))

    tavae("export", run, tmp_path / "exported")
    shutil.rmtree(tmp_path / "runs")
    assert tavae_dist.load(tmp_path / "exported").generate(label="travel", seed=1) == samples


def test_ppl_is_per_word_of_the_text_as_written(settings, language_model):
    task = build_cpu_task([*settings, "model=lstm_lm"])  # untrained, so the base model
    split = task.corpus.splits["test"]
    tokenizer = AutoTokenizer.from_pretrained(language_model)
    reference = AutoModelForCausalLM.from_pretrained(language_model)
    nll = 0.0
    for text in split.texts:
        assert text[0].isupper() or not text[0].isalpha()
        token_ids = tokenizer(f"<|endoftext|> {text}<|endoftext|>", return_tensors="pt").input_ids
        nll += reference(token_ids, labels=token_ids).loss.item() * (token_ids.size(1) - 1)
    expected = math.exp(nll / (len(split.tokens) + len(split)))
    task.model.eval()
    assert task.compute_perplexities(split, 1)["ppl"] == pytest.approx(expected, rel=1e-4)


@pytest.mark.parametrize(
    "overrides",
    [[], ["model.temperature=0.5"], ["model.discriminator_input=prior"]],
    ids=["sparse", "dense", "prior"],
)
def test_discriminator_and_information_terms_have_gradients(settings, overrides):
    task = build_cpu_task([*settings, *SMALL_TAVAE, "data.min_count=1", *overrides])
    (update,) = task.build_plan().phases[0].updates
    for term, module in (
        ("discriminator", task.model.decoder.conditioning),
        ("mmd", task.model.topics),
        ("nll", task.model.encoder.flow),
    ):
        gradient = compute_flat_gradient(compute_losses(update, 0)[term], module)
        assert gradient.isfinite().all()
        assert gradient.any(), term


def test_ctermgan_trains_all_phases_and_generates(tavae, settings):
    relaxed_limits = ["model.min_distinct=0", "model.self_bleu_margin=1"]
    result = tavae(
        "train", *settings, "model=ctermgan", "train.validation_samples=20", *relaxed_limits
    )
    assert result["steps"] == 12
    assert result["metrics"]["ppl"] > 1
    model = tavae_dist.load(result["run_dir"])
    assert len(set(model.generate(5, label="travel", seed=0))) == 5
    assert np.allclose(model.infer(["Book a flight", "My card " * 100]).topics.sum(1), 1)


def test_ctermgan_adversarial_gradient_reaches_the_adapters(settings):
    task = build_cpu_task([*settings, "model=ctermgan", "model.likelihood_weight=0"])
    update = task.build_plan().phases[-1].updates[0]
    adapters = [x for name, x in task.model.generator.named_parameters() if "lora_B" in name]
    gradients = torch.autograd.grad(compute_losses(update, 0)["loss"], adapters)
    assert all(gradient.any() for gradient in gradients)


def test_lstm_recipe_imports_no_hugging_face_library(requests_csv, tmp_path):
    arguments = ["train", f"data.path={requests_csv}", f"output={tmp_path}", *TINY]
    program = (
        "import sys; from tavae_dist.cli.main import main; assert main(sys.argv[1:]) == 0; "
        "assert not {'transformers', 'peft', 'huggingface_hub'} & sys.modules.keys()"
    )
    subprocess.run([sys.executable, "-c", program, *arguments], check=True, capture_output=True)


@pytest.mark.download
@pytest.mark.parametrize(
    "name",
    ["distilbert/distilgpt2", pytest.param("HuggingFaceTB/SmolLM2-135M", marks=pytest.mark.slow)],
)
def test_real_model_follows_its_labels_after_a_few_steps(name, tmp_path):
    labels = ("banking", "travel")
    rows = [row for row in read_clinc_rows(every=50) if row[1] in labels]
    corpus_file = write_csv(tmp_path / "requests.csv", [("text", "label"), *rows])
    overrides = [f"data.path={corpus_file}", f"output={tmp_path}", f"model.pretrained={name}"]
    overrides += [*SHORT_RUN, "model.guide=labels", "train.max_steps=12"]
    result = run_json([*TAVAE_COMMAND, "train", *overrides])
    assert result["metrics"]["ppl_reconstruction"] < 500  # a uniform guess scores over 50,000
    model = tavae_dist.load(result["run_dir"])
    samples = [(text, x) for x in labels for text in model.generate(10, label=x, seed=0)]
    other_rows = [row for row in read_clinc_rows(every=3) if row[1] in labels and row not in rows]
    classifier = make_pipeline(TfidfVectorizer(), LinearSVC()).fit(*zip(*other_rows, strict=True))
    assert classifier.score(*zip(*samples, strict=True)) >= 0.75


def test_study_and_sweep_accept_the_recipe(tavae, settings, tmp_path):
    overrides = [*settings, *SMALL_TAVAE]
    assert tavae("submit", "study=tavae_all", "only=full", "seeds=1", *overrides, "--dry-run")[
        "would_submit"
    ]
    space_file = tmp_path / "space.yaml"
    space_file.write_text("search:\n  recipe: [tuned, pretrained]\n")
    with pytest.raises(InputError, match="not comparable"):
        define_sweep({"space": str(space_file), "output": str(tmp_path)})
    task = build_cpu_task([*overrides, "objective.sentences=20", "objective.judge=topics"])
    task.model.eval()
    assert task.evaluate_objective().metrics["objective"] > 0


@pytest.mark.parametrize(("word_count", "expected"), [(5, 7), (40, 28)])
def test_automatic_strength_grows_with_the_sentence_length(
    settings, tmp_path, word_count, expected
):
    words = np.random.default_rng(0).choice(["apple", "pear", "plum", "fig"], (60, word_count))
    path = write_csv(tmp_path / "fruit.csv", [("text",), *((" ".join(row),) for row in words)])
    overrides = parse_overrides([*settings, "model.guide=clusters"]) | {"data.path": str(path)}
    run = define_run(overrides)
    assert run.config.model.sampling_strength == expected
    assert "model.sampling_strength" not in run.record["changes"]
