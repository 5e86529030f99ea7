"""Fluency under a pretrained language model, and distinct-2."""

import json
import math
import shutil
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TINY_GAN, read_clinc_rows
from tiny_language_model import CONTEXT_LENGTH, write_tiny_language_model
from transformers import AutoModelForCausalLM, AutoTokenizer

from tavae_dist.data.corpus import Corpus, Split
from tavae_dist.data.vocabulary import SPECIAL_TOKENS, Vocabulary
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.evaluation import fluency
from tavae_dist.evaluation.result import EvaluationResult, GeneratedSamples
from tavae_dist.evaluation.text_metrics import TextEvaluator
from tavae_dist.runner.compose import compose_run

CPU = torch.device("cpu")
TEXTS = [text for text, _ in read_clinc_rows(every=700)]
VOCABULARY = Vocabulary([*SPECIAL_TOKENS, "it", "'s", "late", "."], [])


def write_model(directory, architecture="gpt2"):
    """Write a tiny model with large weights, whose predictions depend strongly on the context."""
    model = AutoModelForCausalLM.from_pretrained(write_tiny_language_model(directory, architecture))
    state = {
        name: 10 * value if value.ndim == 2 else value.clone()
        for name, value in model.state_dict().items()
    }
    model = AutoModelForCausalLM.from_config(model.config)
    model.load_state_dict(state)
    model.save_pretrained(directory)
    return directory


@pytest.fixture(scope="module")
def model_directory(tmp_path_factory):
    return write_model(tmp_path_factory.mktemp("fluency"))


def compute_reference_perplexity(directory, texts, first_token="bos_token"):
    """Return the perplexity from transformers' own loss, on one text at a time."""
    model = AutoModelForCausalLM.from_pretrained(directory)
    tokenizer = AutoTokenizer.from_pretrained(directory)
    losses, counts = [], []
    for text in texts:
        ids = torch.tensor([tokenizer.encode(getattr(tokenizer, first_token) + text)])
        losses.append(model(ids, labels=ids).loss.item())
        counts.append(ids.shape[1] - 1)
    return math.exp(np.average(losses, weights=counts))


@pytest.mark.parametrize(
    ("architecture", "first_token"),
    [("gpt2", "bos_token"), ("llama", "bos_token"), ("llama", "eos_token")],
)
def test_perplexity_equals_transformers_loss(architecture, first_token, tmp_path, monkeypatch):
    write_model(tmp_path, architecture)
    if first_token == "eos_token":
        AutoTokenizer.from_pretrained(tmp_path, bos_token=None).save_pretrained(tmp_path)
    monkeypatch.setattr(fluency, "_LOGITS_PER_BATCH", 50_000)  # several padded batches
    nll, token_count = fluency.FluencyScorer(tmp_path, CPU).sum_nll([*TEXTS, ""])
    expected = compute_reference_perplexity(tmp_path, TEXTS, first_token)
    assert math.exp(nll / token_count) == pytest.approx(expected, rel=1e-4)


def test_text_beyond_the_context_is_scored_in_overlapping_windows(model_directory):
    text = " ".join(TEXTS)
    model = AutoModelForCausalLM.from_pretrained(model_directory)
    tokenizer = AutoTokenizer.from_pretrained(model_directory)
    ids = torch.tensor(tokenizer.encode(tokenizer.bos_token + text))
    assert len(ids) > 2 * CONTEXT_LENGTH
    stride, expected = CONTEXT_LENGTH // 2, 0.0
    for position in range(len(ids) - 1):
        start = max(0, position // stride - 1) * stride
        logits = model(ids[None, start : position + 1]).logits[0, -1]
        expected -= logits.log_softmax(0)[ids[position + 1]].item()
    actual = fluency.FluencyScorer(model_directory, CPU).sum_nll([text])
    assert actual == pytest.approx((expected, len(ids) - 1), rel=1e-5)


def evaluate_texts(model_directory, samples, test_sentences, has_texts):
    def build_split(texts):
        words = (text.lower().replace(".", " .").replace("'", " '").split() for text in texts)
        split = Split.from_sentences([np.array(VOCABULARY.encode(row), int) for row in words])
        return replace(split, texts=np.array(texts, object) if has_texts else None)

    corpus = Corpus(VOCABULARY, {"test": build_split(test_sentences)}, [])
    config = compose_run({"data.pretokenized": False, "eval.fluency": str(model_directory)})
    evaluator = TextEvaluator(GeneratedSamples(build_split(samples), "samples"), corpus, config)
    evaluation = EvaluationResult()
    evaluator.add_distinct_bigrams(evaluation)
    evaluator.add_fluency(evaluation, model_directory, DistributedContext(CPU), lambda *_: None)
    return evaluation


@pytest.mark.parametrize("has_texts", [False, True])
def test_samples_and_real_text_are_scored_in_the_same_form(model_directory, has_texts):
    samples = ["It's late."] * 4
    real = ["It's late.", "It's Monday.", "It's Monday."]
    metrics = evaluate_texts(model_directory, samples, real, has_texts).metrics
    if not has_texts:
        samples = real = ["it's late."]
    assert metrics == pytest.approx(
        {
            "fluency": compute_reference_perplexity(model_directory, samples),
            "real_fluency": compute_reference_perplexity(model_directory, real),
            "distinct_2": 3 / 9,  # of three samples, as there are three test sentences
            "real_distinct_2": (5 if has_texts else 7) / 9,
        },
        rel=1e-4,
    )


def test_metrics_without_any_text_are_omitted(model_directory):
    evaluation = evaluate_texts(model_directory, ["", ""], ["Monday"], has_texts=False)
    assert not evaluation.metrics
    assert [text.split()[0] for text in evaluation.details["warnings"]] == [
        "fluency",
        "real_fluency",
    ]


def test_evaluate_adds_fluency_and_archives_other_results(tavae, tiny_settings, model_directory):
    shutil.copytree(model_directory, "my model")
    first = tavae("train", *tiny_settings)
    assert "distinct_2" in first["metrics"] and "fluency" not in first["metrics"]
    result = tavae("evaluate", first["id"], "eval.fluency=my model")
    fingerprint = result["eval"]["fluency_fingerprint"]
    assert result["metrics"].items() > first["metrics"].items()
    assert f"under my model (fingerprint {fingerprint})" in result["protocols"]["fluency"]
    assert "3 samples for each of 4 topics" in result["protocols"]["fluency"]
    assert "test sentences without <unk>" in result["protocols"]["real_fluency"]
    shutil.rmtree("my model")
    training_settings = [setting for setting in tiny_settings if not setting.startswith("eval.")]
    assert tavae("train", *training_settings)["metrics"] == result["metrics"]
    assert tavae("evaluate", first["id"], "ranks=2")["metrics"] == result["metrics"]
    (row,) = tavae("results")["runs"]
    assert "eval.fluency=my model" in row["changes"] and "fingerprint" not in row["changes"]
    tavae("report")
    assert "Fluency PPL ↓" in Path("runs/report/report.md").read_text()

    assert tavae("evaluate", first["id"], "eval.fluency=null")["eval"] == first["eval"]
    (archive,) = Path(first["run_dir"]).glob(f"result-*{fingerprint}*.json")
    assert json.loads(archive.read_text())["metrics"] == result["metrics"]


@pytest.mark.parametrize(
    ("settings", "description"),
    [(["model.topics=0"], "30 samples at temperature"), (None, "3 samples for each of 10 topics")],
)
def test_training_reports_fluency(tavae, tiny_settings, model_directory, settings, description):
    settings = [*tiny_settings, *settings] if settings else [tiny_settings[0], *TINY_GAN]
    result = tavae("train", *settings, f"eval.fluency={model_directory}")
    assert description in result["protocols"]["fluency"]
    assert result["metrics"]["fluency"] > 1


def test_pretrained_decoder_is_scored_on_texts(tavae, tiny_settings, model_directory, tmp_path):
    decoder = write_tiny_language_model(tmp_path / "decoder", seed=1)
    settings = *tiny_settings, f"model.pretrained={decoder}", "train.max_steps=2"
    result = tavae("train", *settings, f"eval.fluency={model_directory}")
    assert "text as written; 12 test sentences" in result["protocols"]["real_fluency"]
    error = tavae.run_expecting_error("evaluate", result["id"], "eval.fluency=decoder")
    assert "same weights as model.pretrained" in error
