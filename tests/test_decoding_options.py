"""Prompts, guidance, length limits and repetition control, through the API and the commands."""

import math
from functools import partial

import pytest
from support import TAVAE_COMMAND, TINY, read_examples, run_json
from tiny_language_model import CONTEXT_LENGTH, write_tiny_language_model

import tavae_dist
from tavae_dist import InputError
from tavae_dist.api.prompts import Prompt
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.data.vocabulary import SPECIAL_TOKENS, Vocabulary
from tavae_dist.generation.codec import WordCodec

TOKENIZER = Tokenizer(lowercase=True, pretokenized=False)
TEXTS = ["what is my balance", "book a flight to paris"]


@pytest.fixture(scope="module")
def model(trained_run):
    return tavae_dist.load(trained_run["run_dir"], device="cpu")


@pytest.fixture(scope="module")
def pretrained_model(requests_csv, tmp_path_factory):
    directory = tmp_path_factory.mktemp("pretrained")
    settings = [
        *("recipe=pretrained", "device=cpu", f"data.path={requests_csv}", "model.guide=labels"),
        f"model.pretrained={write_tiny_language_model(directory / 'model')}",
        *("model.sampling_strength=1", "model.prefix_tokens=3", "train.max_steps=2"),
        *("eval.samples=2", "eval.sentences=20", "eval.max_sentences=10"),
    ]
    result = run_json([*TAVAE_COMMAND, "train", *settings], cwd=directory)
    return tavae_dist.load(result["run_dir"], device="cpu")


def test_prompt_appears_as_written_and_unknown_words_are_reported(model, caplog):
    samples = model.generate(prompt=" Book\nmy Zyzzyva , please", seed=0)
    assert all(sample.startswith("Book my Zyzzyva , please") for sample in samples)
    assert all(len(TOKENIZER(sample)) > 5 and "<unk>" not in sample for sample in samples)
    (message,) = caplog.messages
    assert "does not know" in message and "zyzzyva" in message and "book" not in message
    caplog.clear()
    assert model.generate(prompt="what is my", seed=0) != samples
    assert not caplog.messages


@pytest.mark.parametrize(
    ("text", "line", "expected"),
    [
        ("I CAN'T", "i ca n't go .", "I CAN'T go."),
        ("Zed", "<unk> 's card", "Zed's card"),
        ("Pay $", "<unk> <unk> 5 , ok", "Pay $5, ok"),
        ("a . b", "<unk> <unk> <unk> ?", "a . b?"),
    ],
)
def test_continuation_is_joined_to_the_prompt_like_other_words(text, line, expected):
    codec = WordCodec(Vocabulary([*SPECIAL_TOKENS, "i", "ca", "n't"], []))
    assert Prompt.encode(text, codec, TOKENIZER).detokenize_sample(line) == expected


def test_command_passes_each_option(tavae, trained_run, model):
    options = {
        "prompt": "what is",
        "strength": 50,
        "min_tokens": 15,
        "max_tokens": 20,
        "repetition_penalty": 1.2,
        "no_repeat_ngram": 1,
    }
    generate = partial(model.generate, 100, topic=1, seed=0)
    expected = generate(**options)
    arguments = [f"--{name.replace('_', '-')}={value}" for name, value in options.items()]
    run = trained_run["run_dir"]
    result = tavae("generate", run, "-n", 100, "--topic", 1, "--seed", 0, *arguments)
    assert (
        result["samples"]
        == expected
        == list(model.generate_stream(100, topic=1, seed=0, **options))
    )
    for name in options.keys() - {"repetition_penalty"}:  # no token may repeat anyway
        assert generate(**{k: v for k, v in options.items() if k != name}) != expected, name
    assert generate(repetition_penalty=100) != generate()


def test_methods_that_decode_latents_apply_the_options(model):
    options = {"min_tokens": 6, "max_tokens": 6, "no_repeat_ngram": 1, "strength": 1}
    samples = [
        *model.reconstruct(TEXTS, **options),
        *model.transfer(TEXTS, topic=0, **options),
        *model.interpolate(*TEXTS, **options),
        *model.traverse(TEXTS[0], topic=1, **options),
    ]
    assert {len(set(TOKENIZER(sample))) for sample in samples} == {6}


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt": ""}, "prompt must be a text"),
        ({"prompt": " \n\u200b"}, "prompt must be a text"),
        ({"prompt": ["my"]}, "prompt must be a text"),
        ({"prompt": "my " * 1001}, "prompt's token count must be at most 1000, not 1001"),
        ({"min_tokens": 5, "max_tokens": 4}, "min_tokens=5 exceeds max_tokens=4"),
        ({"min_tokens": -1}, "min_tokens must be an integer"),
        ({"min_tokens": 10**30}, "min_tokens must be at most 1000"),
        ({"max_tokens": 0}, "max_tokens must be an integer"),
        ({"max_tokens": math.nan}, "max_tokens must be an integer"),
        ({"max_tokens": 1001}, "max_tokens must be at most 1000"),
        ({"strength": math.nan}, "strength must be from 0 to 100"),
        ({"strength": -1}, "strength must be from 0 to 100"),
        ({"strength": "1"}, "strength must be from 0 to 100"),
        ({"repetition_penalty": 0.5}, "repetition_penalty must be from 1"),
        ({"repetition_penalty": math.inf}, "repetition_penalty must be from 1"),
        ({"no_repeat_ngram": -1}, "no_repeat_ngram must be an integer from 0"),
    ],
    ids=lambda value: str(value)[:40],
)
def test_invalid_option_is_rejected_before_generation(options, message, model):
    with pytest.raises(InputError, match=message):
        model.generate_stream(**options)


def test_model_without_topics_accepts_a_prompt_but_no_strength(tavae, requests_csv):
    run = tavae("train", f"data.path={requests_csv}", *TINY, "model.topics=0")["run_dir"]
    assert tavae.run_text("generate", run, "--prompt", "What is").startswith("What is")
    assert "strength cannot be used" in tavae.run_expecting_error("generate", run, "--strength", 0)


def test_default_strength_applies_only_to_requested_topics(pretrained_model):
    model = pretrained_model
    for method, default_strength in (
        (partial(model.generate, label="travel"), 1),
        (partial(model.transfer, TEXTS, label="travel"), 1),
        (partial(model.traverse, TEXTS[0], topic="travel"), 1),
        (partial(model.augment, 2, encoder=None), 1),
        (model.generate, 0),
        (partial(model.reconstruct, TEXTS * 5), 0),
    ):
        sample = partial(method, seed=0, temperature=1, max_tokens=8)
        assert sample() == sample(strength=default_strength) != sample(strength=50), method


def test_pretrained_samples_are_not_detokenized(pretrained_model, caplog):
    prompt = "Zyzzyva ( I do n't ) , Café"
    samples = pretrained_model.generate(prompt=prompt, max_tokens=3)
    assert all(sample.startswith(prompt) for sample in samples)
    assert not caplog.messages


def test_pretrained_decoder_rewrites_a_long_text_sentence_by_sentence(pretrained_model):
    sentences = [f"{text}." for text in TEXTS * 9]
    for rewrite in (pretrained_model.reconstruct, partial(pretrained_model.transfer, topic=0)):
        rewrite_briefly = partial(rewrite, max_tokens=4, no_repeat_ngram=1)
        expected = " ".join(rewrite_briefly(sentences))
        assert expected.strip()
        assert rewrite_briefly(" ".join(sentences)) == [expected]


def test_prompt_and_limits_must_fit_the_context(pretrained_model):
    generate = partial(pretrained_model.generate, 2, label="travel")
    context_length = CONTEXT_LENGTH - 4  # model.prefix_tokens, and a separator
    prompt = " ".join(["my"] * (context_length - 2))  # one subword each
    for options in ({}, {"min_tokens": 2}, {"min_tokens": 2, "max_tokens": 2}):
        assert all(sample.startswith(prompt) for sample in generate(prompt=prompt, **options))
    for name in ("min_tokens", "max_tokens"):
        with pytest.raises(InputError, match=f"{name}=3 plus the prompt's 122 .* at most 2"):
            generate(prompt=prompt, **{name: 3})
    with pytest.raises(InputError, match="prompt has 124 tokens"):
        generate(prompt=f"{prompt} my my")


def test_pretrained_run_and_its_export_augment_equally(pretrained_model, tmp_path):
    pretrained_model.export(tmp_path / "export")
    exported_model = tavae_dist.load(tmp_path / "export", device="cpu")
    examples = pretrained_model.augment(3, encoder=None, seed=0, max_tokens=6)
    assert len(set(examples)) == 30
    assert exported_model.augment(3, encoder=None, seed=0, max_tokens=6) == examples
    examples.save(tmp_path / "more.csv")
    assert read_examples(tmp_path / "more.csv") == examples


def test_pretrained_export_without_real_examples_warns_that_augment_is_unchecked(
    pretrained_model, tmp_path, caplog
):
    pretrained_model.export(tmp_path / "exported")
    examples = tavae_dist.load(tmp_path / "exported").augment(1, seed=0, max_tokens=6)
    assert examples == pretrained_model.augment(1, encoder=None, seed=0, max_tokens=6)
    assert "unchecked" in caplog.text


def test_default_ngram_limit_applies_unless_it_is_zero(pretrained_model):
    generate = partial(pretrained_model.generate, 3, temperature=0, seed=0, min_tokens=20)
    assert generate() == generate(no_repeat_ngram=4) != generate(no_repeat_ngram=0)
