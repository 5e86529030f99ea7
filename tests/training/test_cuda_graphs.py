"""Graph capture and replay of every update, with `CpuGraph` instead of CUDA graphs."""

import logging
from contextlib import closing
from dataclasses import replace

import numpy as np
import pytest
import torch
from cpu_graph import CpuGraph
from hypothesis import given
from hypothesis import strategies as st
from support import TINY, TINY_GAN, TINY_PRETRAINED, TINY_PRETRAINED_GAN, TINY_TUNED

from tavae_dist.benchmark.counting import count_operators
from tavae_dist.config.overrides import parse_overrides
from tavae_dist.config.schema import StrategyConfig
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.runner.define import define_run
from tavae_dist.runner.train import build_task
from tavae_dist.training import cuda_graphs
from tavae_dist.training.batching import round_to_bucket
from tavae_dist.training.plan import HostBatch
from tavae_dist.training.step import StepExecutor

CPU = torch.device("cpu")
PADDED_CONTEXT = DistributedContext(CPU, force_padding=True)
SINGLE_STRATEGY = StrategyConfig(name="single")
STEP_COUNT = 8
# The learning rate and the KL weight change at every step.
TAVAE_SCHEDULES = ["model.cooldown=1", "model.kl_cycles=1", "model.kl_ramp=1"]
GAN = [*TINY_GAN, "model.cooldown=1", "model.generator_updates=1", "model.discriminator_updates=2"]
CONFIGURATIONS = {
    "paper": [*TINY, *TAVAE_SCHEDULES],
    "tuned": [*TINY_TUNED, *TAVAE_SCHEDULES, "model.softmax_words=60"],
    "prior": [*TINY, *TAVAE_SCHEDULES, "model.discriminator_input=prior"],
    "dense_accumulated": [*TINY, *TAVAE_SCHEDULES, "model.temperature=1", "train.accumulation=2"],
    "gan": GAN,
    "gan_lstm_accumulated": [*GAN, "model.core=lstm", "train.accumulation=2"],
    "gpt2": [*TINY_PRETRAINED, *TAVAE_SCHEDULES],
    "llama_finetuned_prior": [
        *TINY_PRETRAINED,
        *TAVAE_SCHEDULES,
        "model.lora_rank=0",
        "model.discriminator_input=prior",
    ],
    "gan_gpt2": [*TINY_PRETRAINED_GAN, "model.cooldown=1"],
}


@pytest.fixture
def build_plan(requests_csv, tmp_path, monkeypatch, request):
    """A function that builds a new plan, whose updates `CpuGraph` records."""
    plans = []

    class CpuGraphRecorder:
        def __init__(self, generators):
            self.plan = plans[-1]

        def capture(self, run_update):
            """Record `run_update` and restore the state, as CUDA's capture executes nothing."""
            state = [*self.plan.model.state_dict().values()]
            for group in self.plan.optimizer_groups.values():
                for parameter_state in group.optimizer.state.values():
                    state += parameter_state.values()
            initial_state = [tensor.clone() for tensor in state]
            try:
                with CpuGraph() as graph:
                    outputs = run_update()
            finally:
                torch._foreach_copy_(state, initial_state)

            def replay_graph():
                graph.replay()
                return outputs

            return replay_graph

    monkeypatch.setattr(cuda_graphs, "supports_graphs", lambda device: True)
    monkeypatch.setattr(cuda_graphs, "get_device_memory", lambda device: 2**30)
    monkeypatch.setattr(cuda_graphs, "CudaGraphRecorder", CpuGraphRecorder)
    monkeypatch.setattr(torch.backends.mkldnn, "enabled", False)  # its workspaces are opaque

    def build_new_plan(overrides):
        common = [f"data.path={requests_csv}", f"output={tmp_path}", "data.max_length=10"]
        if "recipe=pretrained" in overrides:
            architecture = "llama" if "model.lora_rank=0" in overrides else "gpt2"
            common.append(request.getfixturevalue("decoder_settings")[architecture])
        run = define_run(parse_overrides([*common, *overrides, f"train.max_steps={STEP_COUNT}"]))
        run.save()
        plans.append(build_task(run, PADDED_CONTEXT).build_plan())
        return plans[-1]

    return build_new_plan


def train_plan(plan):
    """Return the weights, each step's losses, and each strategy's (enabled, replay_count)."""
    losses, graph_usage = [], []
    for phase in plan.phases:
        with closing(StepExecutor(plan, phase, PADDED_CONTEXT, SINGLE_STRATEGY)) as executor:
            losses += [executor.train_step(step).values for step in range(STEP_COUNT)]
            for strategy in executor.graphed_strategies:
                updates_per_step = sum(
                    plan.optimizer_groups[update.group_name] is strategy.group
                    for update in phase.updates
                )
                replay_count = updates_per_step * STEP_COUNT - strategy.capture_or_verify_count
                graph_usage.append((strategy.uses_graphs, replay_count))
    return plan.model.state_dict(), losses, graph_usage


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_replayed_updates_are_bitwise_equal_to_eager_updates(name, build_plan, monkeypatch):
    *actual, graph_usage = train_plan(build_plan(CONFIGURATIONS[name]))
    assert len(graph_usage) == (4 if name.startswith("gan") else 1)
    assert all(enabled and replay_count >= 2 for enabled, replay_count in graph_usage)
    monkeypatch.setenv("TAVAE_CUDA_GRAPHS", "0")
    *expected, _ = train_plan(build_plan(CONFIGURATIONS[name]))
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@pytest.mark.parametrize("name", CONFIGURATIONS)
def test_updates_have_no_device_to_host_synchronization(name, build_plan):
    plan = build_plan(CONFIGURATIONS[name])
    for phase in plan.phases:
        for update in phase.updates:
            inputs = cuda_graphs.StaticInputs([update.load_batch(1, 0)], [torch.Generator()], CPU)
            inputs.load([update.load_batch(1, 0)])
            with count_operators() as counts:
                update.compute_losses(inputs.batches[0])["loss"].backward()
            assert counts["operator_calls"] > 50
            assert counts["host_reads"] == 0


def test_words_and_subwords_share_one_bucket(build_plan):
    (phase,) = build_plan([*CONFIGURATIONS["gpt2"], "data.max_length=30"]).phases
    batches = [phase.updates[0].load_batch(step, 0).arrays for step in range(100)]
    shapes = {(arrays["tokens"].shape, arrays["decoder_tokens"].shape) for arrays in batches}
    assert 1 < len(shapes) == len({word_shape for word_shape, _ in shapes})


@pytest.mark.parametrize("reason", ["size", "architecture", "gradient_checkpointing"])
def test_pretrained_decoder_runs_eagerly_without_warning(reason, build_plan, monkeypatch, caplog):
    plan = build_plan(CONFIGURATIONS["gpt2"])
    if reason == "size":
        monkeypatch.setattr(cuda_graphs, "get_device_memory", lambda device: 2**20)
    elif reason == "architecture":
        plan.model.decoder.body.config.model_type = "mixtral"
    config = StrategyConfig(
        name="single", gradient_checkpointing=reason == "gradient_checkpointing"
    )
    with closing(StepExecutor(plan, plan.phases[0], PADDED_CONTEXT, config)) as executor:
        assert executor.train_step(0).values.isfinite().all()
        assert not executor.graphed_strategies
    assert cuda_graphs.FALLBACK_MESSAGE not in caplog.text


def scale_by_python_scalar(update):
    """Scale the loss by a Python scalar that changes each step, which a graph records once."""
    steps = []

    def load_batch(step, micro_batch_index):
        steps.append(step)
        return update.load_batch(step, micro_batch_index)

    def compute_losses(batch):
        return {"loss": update.compute_losses(batch)["loss"] * (1 + steps[-1])}

    return replace(update, load_batch=load_batch, compute_losses=compute_losses)


def scale_by_tensor_item(update):
    def compute_losses(batch):
        return {"loss": update.compute_losses(batch)["loss"] * batch.tensors["kl_weight"].item()}

    return replace(update, compute_losses=compute_losses)


@pytest.mark.parametrize(
    ("add_fault", "reason"),
    [(scale_by_python_scalar, "a replay differed"), (scale_by_tensor_item, "capture failed")],
)
def test_faulty_graph_is_logged_and_training_continues_eagerly(
    add_fault, reason, build_plan, monkeypatch, caplog
):
    def train_with_fault():
        plan = build_plan(CONFIGURATIONS["paper"])
        phases = [
            replace(phase, updates=list(map(add_fault, phase.updates))) for phase in plan.phases
        ]
        return train_plan(replace(plan, phases=phases))

    with caplog.at_level(logging.WARNING, "tavae_dist"):
        *actual, [(enabled, _)] = train_with_fault()
    assert not enabled
    (warning,) = [text for text in caplog.messages if cuda_graphs.FALLBACK_MESSAGE in text]
    assert reason in warning
    monkeypatch.setenv("TAVAE_CUDA_GRAPHS", "0")
    *expected, _ = train_with_fault()
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)


@given(st.lists(st.tuples(st.sampled_from("?lfd"), st.lists(st.integers(1, 5), max_size=2))))
def test_static_inputs_contain_last_loaded_arrays(array_specs):
    rng = np.random.default_rng(0)

    def sample_batch(seed):
        arrays = [np.array(rng.integers(0, 99, shape), dtype) for dtype, shape in array_specs]
        return HostBatch(
            {"first": np.array(seed), **{str(index): array for index, array in enumerate(arrays)}},
            seed,
        )

    inputs = cuda_graphs.StaticInputs(
        [sample_batch(0)] * 2, [torch.Generator(), torch.Generator()], CPU
    )
    host_batches = [sample_batch(1), sample_batch(2)]
    inputs.load(host_batches)
    for host_batch, batch in zip(host_batches, inputs.batches, strict=True):
        assert batch.torch_rng.initial_seed() == host_batch.seed
        for name, array in host_batch.arrays.items():
            np.testing.assert_array_equal(batch.tensors[name].numpy(), array, strict=True)


def test_default_length_limit_needs_at_most_16_graphs():
    """With the default data.max_length=80, a sentence has at most 81 tokens, including END."""
    buckets = {length: round_to_bucket(length) for length in range(1, 82)}
    assert len(set(buckets.values())) <= 16
    assert all(
        length <= bucket <= max(length + 3, 1.25 * length) for length, bucket in buckets.items()
    )
