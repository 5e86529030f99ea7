"""The Python API and the inference commands, on a small trained model of the default recipe."""

import json
import pickle
import re
import shutil
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from support import TAVAE_COMMAND, TINY_GAN, TINY_TUNED, read_clinc_rows, run_json, write_csv

import tavae_dist
from tavae_dist import InputError
from tavae_dist.data.tokenizer import Tokenizer

DOMAINS = ["banking", "kitchen_and_dining", "travel"]
ROWS = [(text, label) for text, label in read_clinc_rows(every=2) if label in DOMAINS]
TEXTS = ["How much money is in my bank account?", "give me a recipe for chicken soup"]
SMALL_MODEL = [
    *("model.embedding_size=48", "model.hidden_size=48", "model.encoder_size=24"),
    *("train.epochs=14", "train.learning_rate=0.01", "eval.samples=8", "eval.sentences=300"),
]


@pytest.fixture(scope="module")
def train_result(tmp_path_factory):
    """The output of `tavae train` on three domains, with every fourth label removed."""
    directory = tmp_path_factory.mktemp("api")
    rows = [(text, label if index % 4 else "") for index, (text, label) in enumerate(ROWS)]
    corpus_file = write_csv(directory / "requests.csv", [("text", "label"), *rows])
    overrides = (f"data.path={corpus_file}", "model.guide=labels", *SMALL_MODEL, "device=cpu")
    return run_json([*TAVAE_COMMAND, "train", *overrides], cwd=directory)


@pytest.fixture(scope="module")
def model(train_result):
    return tavae_dist.load(train_result["run_dir"], device="cpu")


def compute_domain_fraction(domain, samples):
    """Return the fraction of `samples` that are classified as `domain`.

    The classifier is independent of the package's. It predicts the domain with the largest sum of
    log word counts in `ROWS`.
    """
    tokenizer = Tokenizer(lowercase=True, pretokenized=False)
    word_counts = {}
    for text, label in ROWS:
        for word in tokenizer(text):
            word_counts.setdefault(word, np.full(3, 0.1))[DOMAINS.index(label)] += 1
    predictions = [
        sum(np.log(word_counts[word]) for word in tokenizer(sample)).argmax() for sample in samples
    ]
    return np.mean(np.array(predictions) == DOMAINS.index(domain))


def test_model_follows_labels_and_uses_both_latents(train_result, model):
    assert [topic.name for topic in model.topics()] == DOMAINS
    for topic_id, domain in enumerate(DOMAINS):
        samples = model.generate(100, label=domain, seed=0)
        assert compute_domain_fraction(domain, samples) > 0.85
        assert len(set(samples)) > 90
        assert samples == model.generate(100, topic=topic_id, seed=0)
        assert samples == model.generate(100, topic=domain, seed=0)
    metrics = train_result["metrics"]
    assert metrics["steering"] > 0.85
    assert metrics["kl_s"] > 1.5
    assert metrics["reconstruction_chrf"] > metrics["shuffled_chrf"] + 0.01
    assert train_result["warnings"] == []


def test_generate_follows_a_mixture_or_an_example_text(model):
    samples = model.generate(200, topic={"banking": 3, 2: 3}, seed=0)
    assert samples == model.generate(200, topic={0: 0.5, "Travel": 0.5}, seed=0)
    banking, dining, travel = (compute_domain_fraction(domain, samples) for domain in DOMAINS)
    assert min(banking, travel) > 0.25 > dining
    samples = model.generate(100, like=TEXTS[1], seed=0)
    assert compute_domain_fraction("kitchen_and_dining", samples) > 0.85


def test_inference_is_independent_of_the_other_texts(model):
    inference = model.infer([*TEXTS, "xyzzy"])
    assert inference.topics[:2].argmax(1).tolist() == [0, 1]
    np.testing.assert_allclose(inference.topics.sum(1), 1)
    np.testing.assert_allclose(model.infer(TEXTS[1]).z_s[0], inference.z_s[1], atol=1e-5)


def test_transfer_changes_the_topic(model):
    sources = [text for text, label in ROWS if label == "banking"][::10]
    assert compute_domain_fraction("banking", model.reconstruct(sources)) > 0.85
    assert compute_domain_fraction("travel", model.transfer(sources, label="travel")) > 0.85


def test_latent_path_endpoints_match_reconstruct_and_transfer(model):
    interpolation = model.interpolate(*TEXTS, steps=5)
    assert len(interpolation) == 5
    assert [interpolation[0], interpolation[-1]] == model.reconstruct(TEXTS)
    traversal = model.traverse(TEXTS[0], topic="travel")
    assert traversal[0] == interpolation[0]
    assert [traversal[-1]] == model.transfer(TEXTS[0], topic="travel")
    traversals = [model.traverse(TEXTS[0], dimension=dimension) for dimension in range(16)]
    assert max(len(set(sentences)) for sentences in traversals) > 2


def test_sampling_options_and_detokenization(model):
    greedy_samples = model.generate(20, temperature=0, seed=0)
    assert greedy_samples == model.generate(20, top_k=1, seed=0)
    assert greedy_samples == model.generate(20, top_p=1e-9, seed=0)
    assert model.reconstruct(TEXTS * 5, top_p=0.9, seed=0) != model.reconstruct(TEXTS * 5)
    # A clitic is joined to a word, but not to punctuation, so that the text has the same tokens.
    assert not [
        text for text in model.generate(600, seed=0) if re.search(r"<unk>|\w ('s|n't)", text)
    ]


def join_requests(domain, request_count, separator=". "):
    return separator.join([text for text, label in ROWS if label == domain][:request_count])


@pytest.mark.parametrize("separator", [". ", " "], ids=["sentences", "no punctuation"])
def test_topic_after_max_length_is_inferred(separator, model):
    prefix = join_requests("banking", 12, separator)
    assert len(prefix.split()) > 80
    text = prefix + separator + join_requests("travel", 60, separator)
    inference = model.infer([prefix, text, TEXTS[1]])
    assert inference.topics.argmax(1).tolist() == [0, 2, 1]
    np.testing.assert_allclose(inference.topics.sum(1), 1, atol=1e-6)
    np.testing.assert_allclose(inference.z_s[2], model.infer(TEXTS[1]).z_s[0], atol=1e-5)
    assert compute_domain_fraction("travel", model.generate(100, like=text, seed=0)) > 0.5


def test_sentences_without_topic_words_do_not_dilute_topics(model):
    filler = "and so it is. " * 30
    actual = model.infer([filler + TEXTS[1], filler]).topics
    np.testing.assert_allclose(actual, model.infer([TEXTS[1], "and so it is."]).topics, atol=1e-5)


def test_long_text_is_rewritten_sentence_by_sentence(model):
    sentences = [f"{text.lower()}?" for text, _ in ROWS[::40] if len(text.split()) < 12]
    text = " ".join(sentences)
    assert len(text.split()) > 80
    for rewrite in (model.reconstruct, partial(model.transfer, label="travel")):
        assert rewrite([text, TEXTS[0]]) == [" ".join(rewrite(sentences)), *rewrite(TEXTS[0])]


def test_latent_paths_report_dropped_word_count(model, caplog):
    model.interpolate(TEXTS[0], "card " * 100)
    model.traverse("card " * 81, dimension=0)
    model.traverse("card " * 80, dimension=0)
    assert caplog.messages == [
        "Text 2 was truncated to data.max_length=80 words: 20 of its 100 words were dropped.",
        "Text 1 was truncated to data.max_length=80 words: 1 of its 81 words were dropped.",
    ]


@pytest.mark.parametrize(
    "call",
    [
        lambda model, **sampling: model.generate(**sampling),
        lambda model, **sampling: model.reconstruct(TEXTS * 5, **sampling),
        lambda model, **sampling: model.transfer(TEXTS * 5, topic=2, **sampling),
        lambda model, **sampling: model.interpolate(*TEXTS, 10, **sampling),
        lambda model, **sampling: model.traverse(TEXTS[0], dimension=0, steps=10, **sampling),
    ],
    ids=["generate", "reconstruct", "transfer", "interpolate", "traverse"],
)
def test_sampling_without_seed_draws_and_reports_one(call, model):
    first, second = call(model, temperature=1), call(model, temperature=1)
    assert isinstance(first, list)
    assert first != second
    assert call(model, temperature=1, seed=first.seed) == first
    restored = pickle.loads(pickle.dumps(first))
    assert (restored, restored.seed) == (first, first.seed)


def test_greedy_decoding_has_seed_only_if_latents_are_sampled(model):
    assert model.reconstruct(TEXTS).seed is None
    assert model.transfer(TEXTS, topic=0, seed=3).seed is None
    samples = model.generate(temperature=0)
    assert model.generate(temperature=0, seed=samples.seed) == samples


def test_commands_match_the_api(tavae, train_result, model, tmp_path):
    output = f"output={Path(train_result['run_dir']).parent}"

    def run_command(name, *arguments):
        return tavae(name, train_result["id"][:6], *arguments, output)["samples"]

    (tmp_path / "texts.txt").write_text(f"\r\n{TEXTS[1]}\r\n", encoding="utf-16")
    expected_samples = model.generate(topic={0: 1, 2: 3}, seed=0)
    assert run_command("generate", "--mix", "0:1,travel:3", "--seed", 0) == expected_samples
    assert run_command("reconstruct", TEXTS[0], "--file", "texts.txt") == model.reconstruct(TEXTS)
    assert run_command("transfer", *TEXTS, "--topic", "travel") == model.transfer(TEXTS, topic=2)
    assert run_command("interpolate", *TEXTS, "--steps", 3) == model.interpolate(*TEXTS, 3)
    expected_traversal = model.traverse(TEXTS[0], dimension=1)
    assert run_command("traverse", TEXTS[0], "--dimension", 1) == expected_traversal
    assert tavae.run_text("infer", train_result["run_dir"], TEXTS[0]).startswith("banking:")
    report = Path(tavae("report", output)["files"]["markdown"]).read_text(encoding="utf-8")
    assert "Interpolation" in report
    assert "Traversal towards" in report


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda model: model.generate(topic=0, label="travel"), "exactly one of"),
        (lambda model: model.generate(label="sport"), "Choose from: banking"),
        (lambda model: model.generate(topic=1.5), "no topic 1.5"),
        (lambda model: model.transfer(TEXTS), "exactly one of"),
        (lambda model: model.infer([]), "texts is empty"),
        (lambda model: model.infer(["a", float("nan")]), "Text 2"),
        (lambda model: model.traverse("my card", dimension=16), "from 0 to 15"),
        (lambda model: model.traverse("my card"), "either"),
        (lambda model: model.interpolate("my card", "my bill", 1), "steps must be"),
    ],
)
def test_invalid_arguments_raise_input_error(call, message, model):
    with pytest.raises(InputError, match=message):
        call(model)


def test_export_is_self_contained_and_stores_no_path(tavae, train_result, model, tmp_path):
    tavae("export", train_result["run_dir"], "exported")
    export_directory = tmp_path / "exported"
    file_names = sorted(path.name for path in export_directory.iterdir())
    assert file_names == [
        "config.json",
        "model.safetensors",
        "training_hashes.npz",
        "vocabulary.json",
    ]
    assert str(tmp_path.parent) not in (export_directory / "config.json").read_text()
    rng_state = torch.get_rng_state()
    exported_model = tavae_dist.load(export_directory, device="cpu")
    assert exported_model.generate(label="travel", seed=0) == model.generate(label="travel", seed=0)
    assert (torch.get_rng_state() == rng_state).all()
    error = tavae.run_expecting_error("export", train_result["run_dir"], "exported")
    assert "not an empty directory" in error
    (export_directory / "config.json").write_text(json.dumps({"tavae_dist_format": 99}))
    assert "format version 99" in tavae.run_expecting_error("topics", "exported")


def test_numeric_labels_are_distinct_from_topic_ids(tavae, tmp_path, caplog):
    rows = [(text, 1 + DOMAINS.index(label)) for text, label in ROWS[::9]]
    corpus_file = write_csv(tmp_path / "stars.csv", [("text", "label"), *rows])
    overrides = (f"data.path={corpus_file}", *TINY_TUNED, "model.guide=labels", "model.topics=auto")
    run_id = tavae("train", *overrides)["id"]
    topic_0_result = tavae("generate", run_id, "--seed=0", "--topic", 0)
    assert topic_0_result == tavae("generate", run_id, "--seed=0", "--label", 1)
    assert topic_0_result == tavae("generate", run_id, "--seed=0", "--mix", "1:1")
    assert topic_0_result != tavae("generate", run_id, "--seed=0", "--topic", 1)
    assert "no label '0'" in tavae.run_expecting_error("generate", run_id, "--label", 0)
    assert tavae("infer", run_id, "привет")["names"] == ["1", "2", "3"]
    assert "1 of the texts have no word in the model's vocabulary" in caplog.text


def test_ctermgan_supports_the_methods_that_need_no_z_s(tavae, requests_csv, tmp_path):
    model = tavae_dist.load(tavae("train", f"data.path={requests_csv}", *TINY_GAN)["id"])
    samples = model.generate(topic={"banking": 1, "travel": 1}, seed=0)
    inference = model.infer(TEXTS)
    assert (inference.topics.shape, inference.z_s.shape) == ((2, 10), (2, 0))
    with pytest.raises(InputError, match="needs TA-VAE's z_s"):
        model.reconstruct(TEXTS)
    model.export(folder="exported")
    shutil.rmtree(tmp_path / "runs")
    result = tavae("generate", "exported", "--mix", "banking:1,travel:1", "--seed=0")
    assert result["samples"] == samples
