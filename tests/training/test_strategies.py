"""Every strategy, gradient accumulation and bf16, compared with a single fp32 process."""

import subprocess

import pytest
import strategy_cases
from support import (
    TAVAE_COMMAND,
    TORCHRUN_COMMAND,
    assert_same_model,
    load_last_checkpoint,
    run_json,
)


@pytest.fixture(
    scope="module",
    params=[2, pytest.param(1, marks=pytest.mark.slow), pytest.param(3, marks=pytest.mark.slow)],
)
def torchrun_outputs(request, single_process_references, tmp_path_factory):
    """The directory in which `request.param` ranks have trained all strategy cases."""
    output_root = tmp_path_factory.mktemp("ranks")
    launcher = [*TORCHRUN_COMMAND[:-1], f"--nproc-per-node={request.param}"]
    command = [*launcher, strategy_cases.__file__, single_process_references, output_root]
    process = subprocess.run(command, capture_output=True, text=True, timeout=900)
    assert process.returncode == 0, process.stderr[-5000:]
    return output_root


@pytest.mark.parametrize("strategy_name", strategy_cases.STRATEGIES)
@pytest.mark.parametrize("model", strategy_cases.MODELS)
def test_gradients_losses_and_resumes_match_single_process(
    model, strategy_name, single_process_references, torchrun_outputs
):
    strategy_cases.assert_matches_single_process(
        single_process_references, torchrun_outputs, model, strategy_name
    )


def test_accumulation_does_not_change_gan_gradients(single_process_references):
    errors = strategy_cases.compute_gradient_errors(
        single_process_references / "gan-accumulated" / "zero-lr",
        single_process_references / "gan-default" / "zero-lr",
    )
    assert max(errors.values()) < 1e-5


@pytest.mark.parametrize("model", strategy_cases.MODELS)
def test_bf16_rounds_gradients_and_preserves_checkpoint_dtypes(model, single_process_references):
    def read_dtypes(directory):
        return {name: tensor.dtype for name, tensor in load_last_checkpoint(directory).items()}

    bf16_directory = single_process_references / f"{model}-bf16" / "zero-lr"
    fp32_directory = single_process_references / f"{model}-default" / "zero-lr"
    errors = strategy_cases.compute_gradient_errors(bf16_directory, fp32_directory)
    assert 1e-4 < errors["tavae" if model == "tavae" else "likelihood"] < 2e-2
    assert max(errors.values()) < 0.3  # rounding can change a sampled word
    assert read_dtypes(bf16_directory) == read_dtypes(fp32_directory)


def test_cli_with_deepspeed_matches_single_process(tiny_settings, trained_run, tmp_path):
    overrides = "strategy=deepspeed", "strategy.zero=2", "ranks=2", f"output={tmp_path}"
    assert_same_model(run_json([*TAVAE_COMMAND, "train", *tiny_settings, *overrides]), trained_run)


@pytest.mark.parametrize(
    ("overrides", "reason"),
    [
        ("strategy.zero=3", "this model has none"),
        ("strategy=auto strategy.gradient_checkpointing=true", "this model has none"),
        ("strategy=ddp strategy.zero=2", "needs strategy=deepspeed"),
        ("strategy.offload=true", "offloading to host memory is not supported"),
        ("train.accumulation=6", "too small for ranks=1 and train.accumulation=6"),
    ],
)
def test_unsupported_strategy_setting_reports_reason(overrides, reason, tavae, tiny_settings):
    assert reason in tavae.run_expecting_error(
        "train", *tiny_settings, "strategy=deepspeed", *overrides.split()
    )
