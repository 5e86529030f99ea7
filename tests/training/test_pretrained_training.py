"""Training with a pretrained decoder in one process: frozen weights, learning rates and memory."""

from contextlib import closing

import pytest
import torch
from strategy_cases import SINGLE_PROCESS, SINGLE_STRATEGY
from support import TINY_PRETRAINED, TINY_PRETRAINED_GAN

from tavae_dist.config.overrides import parse_overrides
from tavae_dist.config.schema import StrategyConfig
from tavae_dist.nn import memory
from tavae_dist.runner.define import define_run
from tavae_dist.runner.train import build_task
from tavae_dist.training.pretrained import list_decoder_blocks, list_pretrained_decoders
from tavae_dist.training.step import StepExecutor

MODELS = {"tavae": TINY_PRETRAINED, "gan": TINY_PRETRAINED_GAN}


@pytest.fixture
def save_run(requests_csv, decoder_settings, tmp_path):
    def define_and_save(*overrides, architecture="gpt2"):
        common = [f"data.path={requests_csv}", f"output={tmp_path}", "data.max_length=8"]
        run = define_run(parse_overrides([*common, *overrides, decoder_settings[architecture]]))
        run.save()
        return run

    return define_and_save


def train_phases(plan, strategy_config=SINGLE_STRATEGY, step_count=2):
    for phase in plan.phases:
        with closing(StepExecutor(plan, phase, SINGLE_PROCESS, strategy_config)) as executor:
            for step in range(step_count):
                executor.train_step(step)


def copy_parameters(model):
    return {parameter: parameter.detach().clone() for parameter in model.parameters()}


@pytest.mark.parametrize("model", MODELS)
def test_frozen_parameters_stay_frozen(model, save_run):
    task = build_task(save_run(*MODELS[model]), SINGLE_PROCESS)
    plan = task.build_plan()
    initial_values = copy_parameters(plan.model)
    frozen = {parameter for parameter in initial_values if not parameter.requires_grad}
    (decoder,) = list_pretrained_decoders(plan.model)
    assert {decoder.embedding.weight, decoder.output.bias} < frozen

    train_phases(plan)
    assert {x for x, value in initial_values.items() if x.equal(value)} == frozen
    assert all(not x.requires_grad and x.grad is None for x in frozen)
    for name, group in task.build_plan().optimizer_groups.items():
        expected = set(group.module.parameters()) - frozen
        assert set(group.parameters) == set(plan.optimizer_groups[name].optimizer.state) == expected


def test_finetuned_parameters_have_scaled_learning_rate(save_run):
    rates = "train.learning_rate=0.01", "model.pretrained_learning_rate_scale=0.1"
    run = save_run(*TINY_PRETRAINED, "model.lora_rank=0", "train.weight_decay=0", *rates)
    plan = build_task(run, SINGLE_PROCESS).build_plan()
    initial_values = copy_parameters(plan.model)
    train_phases(plan, step_count=1)

    # Adam's first step moves every element with a gradient by the learning rate.
    changes = {x: (x.detach() - value).abs().max().item() for x, value in initial_values.items()}
    finetuned_changes = [changes.pop(x) for x in plan.model.decoder.list_finetuned_parameters()]
    assert finetuned_changes == pytest.approx([0.001] * len(finetuned_changes), rel=0.01)
    assert max(changes.values()) == pytest.approx(0.01, rel=0.01)


@pytest.mark.parametrize(
    ("model", "architecture", "setting"),
    [
        ("tavae", "gpt2", "model.discriminator_input=prior"),
        ("tavae", "llama", "model.lora_rank=0"),
        ("tavae", "llama", "train.precision=bf16"),
        ("gan", "gpt2", "model.condition=none"),  # the first block's input has no gradient
    ],
)
def test_gradient_checkpointing_saves_activations_and_gives_equal_weights(
    model, architecture, setting, save_run
):
    run = save_run(*MODELS[model], setting, architecture=architecture)

    def train_and_count_saved_bytes(gradient_checkpointing):
        """Return the weights, and the bytes that autograd saved inside the decoder's blocks."""
        plan = build_task(run, SINGLE_PROCESS).build_plan()
        sizes, active_blocks = [], set()
        for block in list_decoder_blocks(plan.model):
            block.register_forward_pre_hook(lambda block, _: active_blocks.add(block))
            block.register_forward_hook(lambda block, *_: active_blocks.remove(block))

        def record_size(tensor):
            sizes.append(tensor.nbytes if active_blocks else 0)
            return tensor.detach()

        config = StrategyConfig(name="single", gradient_checkpointing=gradient_checkpointing)
        with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
            train_phases(plan, config)
        return plan.model.state_dict(), sum(sizes)

    expected, stored_bytes = train_and_count_saved_bytes(False)
    actual, checkpointed_bytes = train_and_count_saved_bytes(True)
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert 0 < checkpointed_bytes < stored_bytes / 10


def test_gradient_checkpointing_can_change_on_resume(save_run):
    run = save_run(*TINY_PRETRAINED)
    checkpointed_run = save_run(*TINY_PRETRAINED, "strategy.gradient_checkpointing=true")
    assert checkpointed_run.record["id"] == run.record["id"]
    resumed = run.apply_overrides(parse_overrides(["strategy.gradient_checkpointing=true"]))
    assert resumed.config.strategy.gradient_checkpointing
    assert resumed.record["changes"] == run.record["changes"]


@pytest.mark.parametrize("lora_rank", [0, 2])
@pytest.mark.parametrize("architecture", ["gpt2", "llama"])
def test_memory_check_counts_frozen_weights_once(architecture, lora_rank, save_run, monkeypatch):
    run = save_run(*TINY_PRETRAINED, f"model.lora_rank={lora_rank}", architecture=architecture)
    parameters = build_task(run, SINGLE_PROCESS).model.parameters()
    required_bytes = sum(x.nbytes * (10 if x.requires_grad else 1) for x in parameters)
    monkeypatch.setattr(memory, "measure_available_memory", lambda: required_bytes)
    build_task(run, SINGLE_PROCESS, weight_copy_count=10)
    monkeypatch.setattr(memory, "measure_available_memory", lambda: required_bytes - 1)
    with pytest.raises(MemoryError, match="the model needs at least"):
        build_task(run, SINGLE_PROCESS, weight_copy_count=10)


def test_memory_advice_names_pretrained_settings(
    tavae, requests_csv, decoder_settings, monkeypatch
):
    monkeypatch.setattr(memory, "measure_available_memory", lambda: 2**16)
    settings = *TINY_PRETRAINED, decoder_settings["gpt2"], "model.lora_rank=0"
    message = tavae.run_expecting_error("train", f"data.path={requests_csv}", *settings)
    assert "Out of memory" in message
    assert "model.lora_rank=16" in message
    assert "strategy.gradient_checkpointing=true" in message
    assert "strategy.zero=3" in message
    assert "smaller model.pretrained" in message
