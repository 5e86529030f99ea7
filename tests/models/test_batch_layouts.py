"""The equivalence of the padded and packed batch layouts, and of fused and eager kernels."""

import pytest
import torch
import torch.nn.functional as F
from reference_ctermgan import LABELS, TOPICS, build_small_ctermgan
from reference_tavae import CPU, build_small_batch, build_small_tavae
from support import compute_flat_gradient

from tavae_dist.benchmark.counting import count_operators
from tavae_dist.data.vocabulary import END
from tavae_dist.models.ctermgan.model import RealBatch
from tavae_dist.nn import decoding, fusion
from tavae_dist.nn.fusion import COMPILE_FAILURE_MESSAGE, fusible, use_fusion
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.token_batch import PaddedTokenBatch

PACKED_BATCH = build_small_batch()
PADDED_BATCH = PaddedTokenBatch(F.pad(PACKED_BATCH.tokens, (0, 2)), PACKED_BATCH.lengths)
MAX_SEQUENCE_LENGTH = 16


class LayoutInvariantRng(BatchRng):
    """A `BatchRng` that gives a token the same noise in both layouts and at any padded length."""

    def __init__(self, use_padded_layout):
        super().__init__(8, [0], CPU, use_padded_layout=use_padded_layout)

    def sample_uniform(self, *shape):
        if len(shape) < 3:  # noise for each sentence, not for each token
            return super().sample_uniform(*shape)
        sequence_length, *feature_shape = shape
        return super().sample_uniform(MAX_SEQUENCE_LENGTH, *feature_shape)[:, :sequence_length]

    def sample_uniform_per_token(self, batch, feature_count):
        noise = self.sample_uniform(batch.sequence_length, 1, feature_count)
        return batch.remove_padding(noise)[:, 0].clone()

    def apply_dropout(self, x, rate):
        return x * (self.sample_uniform(x.size(1), 1, x.size(2))[:, :, 0] > rate)


def assert_same_losses(actual, expected, module):
    torch.testing.assert_close(actual, expected)
    expected_gradient = compute_flat_gradient(expected["loss"], module)
    assert expected_gradient.norm() > 1e-4
    torch.testing.assert_close(compute_flat_gradient(actual["loss"], module), expected_gradient)


@pytest.mark.parametrize(
    "settings",
    [
        {},
        {"temperature": 1.0},
        {"discriminator_input": "prior"},
        {"discriminator_input": "prior", "temperature": 1.0},
        {"recipe": "tuned", "softmax_words": 12},
        {"topics": 0, "latent_size": 0},
    ],
    ids=str,
)
def test_tavae_losses_and_gradients_are_independent_of_layout(settings):
    model = build_small_tavae(**settings)
    model.decoder.output.bias.data[END] += 2  # so that the samples' lengths vary
    guide = torch.rand(8, 3).double() if "recipe" in settings else None
    expected = model(PACKED_BATCH, LayoutInvariantRng(use_padded_layout=False), 0.5, guide)
    actual = model(
        PADDED_BATCH, LayoutInvariantRng(use_padded_layout=True), torch.tensor(0.5), guide
    )
    assert_same_losses(actual, expected, model)


def build_real_batch(conditions, use_padded_layout):
    return RealBatch(
        sentences=PADDED_BATCH if use_padded_layout else PACKED_BATCH,
        rng=LayoutInvariantRng(use_padded_layout),
        global_mixtures=torch.tensor(conditions.example_mixtures)[
            torch.arange(8) % len(conditions.example_mixtures)
        ],
        global_has_condition=torch.arange(8) != 5,
        global_token_count=len(PACKED_BATCH.targets),
    )


@pytest.mark.parametrize(("conditions", "core"), [(TOPICS, "memory"), (LABELS, "lstm")])
@pytest.mark.parametrize(
    ("method_name", "module_name", "arguments"),
    [
        ("compute_likelihood_loss", "generator", {}),
        ("compute_semantic_pretraining_loss", "discriminators", {}),
        ("compute_generator_loss", "generator", {"inverse_temperature": 2.0}),
        ("compute_generator_loss", "generator", {"inverse_temperature": 20.0}),
        ("compute_discriminator_loss", "discriminators", {"inverse_temperature": 2.0}),
    ],
    ids=str,
)
def test_ctermgan_losses_and_gradients_are_independent_of_layout(
    conditions, core, method_name, module_name, arguments
):
    model = build_small_ctermgan(conditions, core=core, dropout=0.2, likelihood_weight=0.5)
    model.generator.output.bias.data[END] += 2
    compute_losses = getattr(model, method_name)
    expected = compute_losses(build_real_batch(conditions, use_padded_layout=False), **arguments)
    actual = compute_losses(build_real_batch(conditions, use_padded_layout=True), **arguments)
    assert_same_losses(actual, expected, getattr(model, module_name))
    # A tensor always selects the dense Gumbel-softmax, which the float 2.0 selects too.
    if arguments.get("inverse_temperature") == 2:
        from_tensor = compute_losses(
            build_real_batch(conditions, use_padded_layout=True), torch.tensor(2.0)
        )
        torch.testing.assert_close(from_tensor, actual)


@pytest.mark.parametrize("chunk_size", [1, 200, 10**6])
def test_padded_token_noise_is_independent_of_rank_count(chunk_size, monkeypatch):
    monkeypatch.setattr("tavae_dist.nn.rng._NOISE_CHUNK_SIZE", chunk_size)

    def sample_noise(rows):
        """Return the token noise of `rows`, and a later draw that shows the generator's state."""
        batch = PaddedTokenBatch(PADDED_BATCH.tokens[rows], PADDED_BATCH.lengths[rows])
        rng = BatchRng(8, [0], CPU, rows, use_padded_layout=True)
        return rng.sample_uniform_per_token(batch, 5), rng.sample_replicated_uniform(3)

    expected_noise, expected_next_draw = sample_noise(slice(0, 8))
    rank_results = [sample_noise(rows) for rows in (slice(0, 2), slice(2, 7), slice(7, 8))]
    assert torch.cat([noise for noise, _ in rank_results]).equal(expected_noise)
    assert all(next_draw.equal(expected_next_draw) for _, next_draw in rank_results)


@pytest.mark.parametrize("check_interval", [3, 8, 99])
def test_eos_check_interval_reduces_host_reads_and_preserves_samples(check_interval, monkeypatch):
    generator = build_small_ctermgan().generator
    generator.output.bias.data[END] += 2

    def sample_and_count_host_reads():
        with count_operators() as counts:
            batch, soft_tokens = generator.sample_gumbel_softmax(
                torch.tensor(TOPICS.example_mixtures), BatchRng(8, [0], CPU), 2
            )
        gradient = torch.autograd.grad(soft_tokens.weights[:, 5].sum(), generator.core.qkv.weight)
        outputs = {
            "tokens": batch.tokens,
            "lengths": batch.lengths,
            "weights": soft_tokens.weights,
            "gradient": gradient,
        }
        return outputs, counts["host_reads"]

    expected, default_read_count = sample_and_count_host_reads()
    monkeypatch.setattr(decoding, "EOS_CHECK_INTERVAL", {"cpu": check_interval})
    actual, read_count = sample_and_count_host_reads()
    torch.testing.assert_close(actual, expected)
    assert len(actual["lengths"].unique()) > 2
    assert read_count <= generator.max_sequence_length // check_interval + 1 < default_read_count


@pytest.fixture(params=["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def compiler_backend(request, caplog, monkeypatch):
    """Select a backend, and fail on a fallback. aot_eager traces like inductor, without codegen."""
    monkeypatch.setattr(fusion, "_verified_calls", set())
    with torch.compiler.set_stance(force_backend=request.param):
        yield
    assert not any(
        COMPILE_FAILURE_MESSAGE in record.message for record in caplog.get_records("call")
    )


def test_fused_tavae_equals_eager(compiler_backend):
    model = build_small_tavae()
    expected = model(PADDED_BATCH, LayoutInvariantRng(use_padded_layout=True), torch.tensor(0.5))
    with use_fusion():
        actual = model(PADDED_BATCH, LayoutInvariantRng(use_padded_layout=True), torch.tensor(0.5))
    assert "Compiled" in actual["loss"].grad_fn.name()
    assert_same_losses(actual, expected, model)


def test_fused_generator_equals_eager(compiler_backend):
    model = build_small_ctermgan(heads=2, likelihood_weight=0.5)
    model.generator.output.bias.data[END] += 2
    expected = model.compute_generator_loss(build_real_batch(TOPICS, use_padded_layout=True), 2.0)
    with use_fusion():
        actual = model.compute_generator_loss(build_real_batch(TOPICS, use_padded_layout=True), 2.0)
    assert_same_losses(actual, expected, model.generator)


def test_compiler_failure_is_logged_once_and_the_function_runs_eagerly(caplog):
    def raise_compiler_error(graph, inputs):
        raise OSError("no C compiler")

    multiply_by_two = fusible(lambda x: 2 * x)
    with torch.compiler.set_stance(force_backend=raise_compiler_error), use_fusion():
        assert [multiply_by_two(torch.tensor(x)).item() for x in (1.0, 2.0)] == [2, 4]
    (failure_message,) = [
        message for message in caplog.messages if COMPILE_FAILURE_MESSAGE in message
    ]
    assert "no C compiler" in failure_message


@pytest.mark.parametrize(
    "corrupt_result", [lambda x: x + 1, lambda x: 2 * x - x.detach()], ids=["output", "gradient"]
)
def test_miscompiled_function_is_detected_and_runs_eagerly(corrupt_result, monkeypatch, caplog):
    def miscompile_function(function):
        return lambda *args: corrupt_result(function(*args))

    monkeypatch.setattr(fusion, "_compile_function", miscompile_function)
    layer, x = torch.nn.Linear(3, 2), torch.ones(4, 3)
    apply_layer = fusible(lambda module, inputs: module(inputs))
    with use_fusion():
        actual = {"loss": apply_layer(layer, x).sum()}
    assert_same_losses(actual, {"loss": layer(x).sum()}, layer)
    assert "differ from eager" in caplog.text
