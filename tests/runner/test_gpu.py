"""Training on a GPU: agreement with the CPU, exact resumes, CUDA graphs and fused kernels."""

import shutil
from pathlib import Path

import numpy as np
import pytest
import torch
from reference_tavae import NoiseReplay, RecordingRng, build_small_batch, build_small_tavae
from support import (
    TINY,
    TINY_GAN,
    TINY_PRETRAINED,
    TINY_PRETRAINED_GAN,
    TINY_TUNED,
    assert_same_model,
    read_clinc_rows,
)

from tavae_dist import load
from tavae_dist.distributed.numerics import use_reproducible_numerics
from tavae_dist.models.tavae.model import Tavae
from tavae_dist.nn.fusion import COMPILE_FAILURE_MESSAGE
from tavae_dist.nn.token_batch import TokenBatch
from tavae_dist.training.cuda_graphs import FALLBACK_MESSAGE

pytestmark = pytest.mark.gpu


class GpuNoiseReplay(NoiseReplay):
    """A replacement for `BatchRng` that replays the noise of a CPU run on the GPU."""

    def __init__(self, batch_size, draws):
        super().__init__(draw.cuda() for draw in draws)
        self.global_batch_size = batch_size
        self.local_rows = slice(None)
        self.use_padded_layout = False

    sample_uniform = sample_normal = sample_uniform_per_token = NoiseReplay.__call__

    def gather_batch(self, x):
        return x

    def apply_dropout(self, x, rate):
        return x * self()


@pytest.mark.parametrize("discriminator_input", ["reconstruction", "prior"])
@pytest.mark.parametrize("temperature", [0.02, 1.0])
def test_gpu_losses_and_gradients_match_cpu(discriminator_input, temperature):
    def compute_terms_and_gradients(model, batch, rng):
        terms = model(batch, rng, 0.5)
        terms["loss"].backward()
        return terms, [parameter.grad for parameter in model.parameters()]

    settings = {"discriminator_input": discriminator_input, "temperature": temperature}
    batch = build_small_batch()
    rng = RecordingRng(8)
    expected = compute_terms_and_gradients(build_small_tavae(**settings), batch, rng)
    gpu_batch = TokenBatch.from_padded_array(batch.tokens.numpy(), torch.device("cuda"))
    with use_reproducible_numerics(gpu_batch.tokens.device):
        actual = compute_terms_and_gradients(
            build_small_tavae(**settings).cuda(), gpu_batch, GpuNoiseReplay(8, rng.draws)
        )
    torch.testing.assert_close(actual, expected, check_device=False, rtol=1e-4, atol=1e-5)


MODELS = {
    "tavae": [*TINY, "train.max_steps=40"],
    "tuned": [*TINY_TUNED, "train.max_steps=40", "model.softmax_words=60"],
    "ctermgan": [*TINY_GAN, "train.max_steps=10"],
}
PRETRAINED_MODELS = {
    "lora": [*TINY_PRETRAINED, "train.max_steps=40"],
    "finetuned": [*TINY_PRETRAINED, "train.max_steps=40", "model.lora_rank=0"],
    "ctermgan": [*TINY_PRETRAINED_GAN, "train.max_steps=14"],
}


@pytest.fixture
def train_on_gpu(tavae, requests_csv, tmp_path, caplog):
    """A function that trains on the GPU, and fails on any fallback to eager execution."""

    def run_training(output_name, *settings):
        paths = f"data.path={requests_csv}", f"data.cache={tmp_path / 'corpora'}"
        result = tavae("train", *settings, *paths, f"output={output_name}", "device=cuda")
        assert FALLBACK_MESSAGE not in caplog.text
        assert COMPILE_FAILURE_MESSAGE not in caplog.text
        return result

    return run_training


def assert_exact_resume(train_on_gpu, *settings):
    expected = train_on_gpu("first", *settings)
    shutil.copytree("first", "second")
    next(Path("second").glob("*/result.json")).unlink()
    previous_path, latest_path = sorted(Path("second").glob("*/checkpoints/*"))
    latest_path.unlink()
    resumed = train_on_gpu("second", *settings)
    assert resumed["resumed_from_step"] == int(previous_path.stem.removeprefix("step-"))
    assert_same_model(resumed, expected, exact=True)
    return expected


@pytest.mark.parametrize(
    "strategy", ["single", "ddp", "deepspeed strategy.zero=2", "single train.precision=bf16"]
)
@pytest.mark.parametrize("model", MODELS)
def test_resumed_run_is_bit_equal_and_generates(model, strategy, train_on_gpu, tavae):
    result = assert_exact_resume(train_on_gpu, *MODELS[model], *f"strategy={strategy}".split())
    assert all(tavae("generate", result["run_dir"], "--like", "my card")["samples"])


@pytest.mark.parametrize(
    "settings",
    [
        *MODELS.values(),
        [*MODELS["tavae"], "train.precision=bf16"],
        [*MODELS["tavae"], "model.discriminator_input=prior", "train.accumulation=2"],
        [*MODELS["ctermgan"], "model.core=lstm", "train.accumulation=2"],
    ],
    ids=[*MODELS, "bf16", "prior_accumulated", "lstm_accumulated"],
)
def test_graphed_run_is_bit_equal_to_eager_run(settings, train_on_gpu, monkeypatch):
    assert_graphed_run_equals_eager_run(settings, train_on_gpu, monkeypatch)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
@pytest.mark.parametrize("model", PRETRAINED_MODELS)
def test_graphed_pretrained_run_is_bit_equal_to_eager_run(
    model, architecture, precision, decoder_settings, train_on_gpu, monkeypatch
):
    settings = [
        *PRETRAINED_MODELS[model],
        decoder_settings[architecture],
        f"train.precision={precision}",
    ]
    assert_graphed_run_equals_eager_run(settings, train_on_gpu, monkeypatch)


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
@pytest.mark.parametrize(
    "strategy",
    ["single", "ddp strategy.gradient_checkpointing=true", "deepspeed strategy.zero=3"],
)
@pytest.mark.parametrize("model", PRETRAINED_MODELS)
def test_resumed_pretrained_run_is_bit_equal_and_generates(
    model, strategy, precision, decoder_settings, train_on_gpu, tavae
):
    settings = [
        *PRETRAINED_MODELS[model],
        decoder_settings["llama"],
        f"train.precision={precision}",
    ]
    result = assert_exact_resume(train_on_gpu, *settings, *f"strategy={strategy}".split())
    assert all(tavae("generate", result["run_dir"], "--like", "my card")["samples"])


def assert_graphed_run_equals_eager_run(settings, train_on_gpu, monkeypatch):
    settings = [*settings, "data.label=null"]  # the label classifier would add replays
    replays = []
    replay_graph = torch.cuda.CUDAGraph.replay
    monkeypatch.setattr(
        torch.cuda.CUDAGraph, "replay", lambda graph: replays.append(replay_graph(graph))
    )
    graphed = train_on_gpu("graphed", *settings)
    assert len(replays) > 25
    monkeypatch.setenv("TAVAE_CUDA_GRAPHS", "0")
    assert_same_model(train_on_gpu("eager", *settings), graphed, exact=True)


@pytest.mark.parametrize("model", ["tuned", "ctermgan"])
def test_compiled_run_resumes_exactly(model, train_on_gpu, monkeypatch):
    for name in ("tavae.task._MIN_COMPILED_STEPS", "ctermgan.task._MIN_COMPILED_STEPS"):
        monkeypatch.setattr(f"tavae_dist.models.{name}", 0)
    monkeypatch.setattr("tavae_dist.models.ctermgan.task._MIN_COMPILED_ROUNDS", 0)
    assert_exact_resume(train_on_gpu, *MODELS[model])


def test_failed_capture_leaves_the_device_usable(train_on_gpu, monkeypatch, caplog):
    expected = train_on_gpu("graphed", *MODELS["tavae"])
    forward = Tavae.forward

    def run_forward_and_synchronize(*arguments):
        terms = forward(*arguments)
        terms["loss"].item()
        return terms

    with monkeypatch.context() as patch:
        patch.setattr(Tavae, "forward", run_forward_and_synchronize)
        with pytest.raises(AssertionError, match="without CUDA graphs"):
            train_on_gpu("fallback", *MODELS["tavae"])
    assert "capture failed" in caplog.text
    caplog.clear()
    assert_same_model(train_on_gpu("fallback", *MODELS["tavae"]), expected, exact=True)
    assert_same_model(train_on_gpu("graphed_again", *MODELS["tavae"]), expected, exact=True)


def test_inference_does_not_use_tf32(train_on_gpu):
    """With TF32, the errors would be about 1e-4."""
    sizes = "model.hidden_size=256", "model.embedding_size=256"
    run_directory = train_on_gpu("runs", *MODELS["tavae"], *sizes)["run_dir"]
    texts = [text for text, _ in read_clinc_rows(every=50)]
    actual = load(run_directory, device="cuda").infer(texts)
    expected = load(run_directory, device="cpu").infer(texts)
    np.testing.assert_allclose(actual.z_s, expected.z_s, atol=1e-5)
    assert torch.backends.cudnn.allow_tf32  # the caller's settings are restored
    assert not torch.are_deterministic_algorithms_enabled()
