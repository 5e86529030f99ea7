"""A reference implementation of CTERM-GAN: the equations, one sentence at a time."""

import numpy as np
import torch
import torch.nn.functional as F
from reference_tavae import VOCABULARY

from tavae_dist.models.ctermgan.cores import LstmCore
from tavae_dist.models.ctermgan.generator import RecurrentGenerator
from tavae_dist.models.ctermgan.model import Ctermgan
from tavae_dist.runner.compose import compose_run
from tavae_dist.topics.conditions import Conditions

_RNG = np.random.default_rng(0)
_WORD_COUNTS = _RNG.gamma(0.5, size=(3, len(VOCABULARY.topic_word_ids))) + 0.1
TOPICS = Conditions("topics", _WORD_COUNTS, _RNG.dirichlet(np.ones(3), 8), np.full(8, 1 / 8))
LABELS = Conditions("labels", _WORD_COUNTS, np.eye(3), np.array([0.5, 0.3, 0.2]), ["a", "b", "c"])


def build_small_ctermgan(
    conditions=TOPICS, model_class=Ctermgan, generator_class=RecurrentGenerator, **settings
):
    settings = {"embedding_size": 6, "head_size": 5, "discriminator_size": 4, **settings}
    overrides = {f"model.{key}": value for key, value in settings.items()}
    config = compose_run({"model": "ctermgan", "recipe": "paper", **overrides}).model
    torch.manual_seed(0)
    generator = generator_class(config, len(VOCABULARY), conditions, max_length=9)
    model = model_class(generator, conditions).double()
    for name, parameter in model.named_parameters():
        if name.endswith("gain"):  # its initial value, 0, would disable the self-attention
            parameter.data.fill_(0.7)
    return model


def compute_reference_gamma(layer, mixture):
    """Return f_theta(c) for one `mixture` (eq. 1 and 7)."""
    basis = layer.topic_word_matrix
    if basis is None:
        basis = torch.eye(len(mixture)).double()
    c = mixture @ basis
    gamma = c @ layer.weight + layer.bias
    if layer.query is None:
        return gamma
    keys, values = layer.key_value(basis @ layer.weight).chunk(2, 1)
    weights = mixture * (keys @ layer.query(gamma) / len(gamma) ** 0.5).exp()
    return gamma + weights @ values / weights.sum()


def update_reference_memory(core, x, memory):
    """Return `memory` (slot_count, slot_size) after one update with `x` (embedding_size,)."""
    input_row = core.project(x)
    rows = torch.cat([memory, input_row[None]])
    qkv = core.qkv_norm(core.qkv(rows))
    queries, keys, values = (tensor.chunk(core.head_count, 1) for tensor in qkv.chunk(3, 1))
    head_outputs = [
        (q @ k.T / (3 * q.size(1)) ** 0.5).softmax(1) @ v
        for q, k, v in zip(queries, keys, values, strict=True)
    ]
    rows = core.attended_norm(rows + torch.cat(head_outputs, 1))
    candidate = core.mixed_norm(rows + core.mlp_out(core.mlp_in(rows).relu()))[:-1]
    gate_logits = core.input_gates(input_row) + core.memory_gates(memory.tanh())
    input_logits, forget_logits = gate_logits.chunk(2, 1)
    return input_logits.sigmoid() * candidate.tanh() + (forget_logits + 1).sigmoid() * memory


def compute_reference_log_probs(generator, batch, mixtures):
    """Return the teacher-forced log probabilities, (token_count, vocabulary_size)."""
    core = generator.core
    outputs = []
    for tokens, length, mixture in zip(batch.tokens, batch.host_lengths, mixtures, strict=True):
        gamma = compute_reference_gamma(generator.f_theta, mixture) if generator.f_theta else None
        embedded = generator.embedding(tokens[:length])
        if isinstance(core, LstmCore):
            hidden, cell = core.to_state(gamma).chunk(2)
            for token_embedding in embedded:
                hidden, cell = core.cell(token_embedding, (hidden, cell))
                outputs.append(hidden)
        else:
            memory = torch.eye(core.slot_count, core.slot_size).double()
            for token_embedding in embedded:
                memory = update_reference_memory(core, token_embedding, memory)
                if gamma is not None:
                    memory = update_reference_memory(core, gamma, memory)
                outputs.append(memory.flatten())
    logits = F.linear(torch.stack(outputs), generator.output.weight, generator.output.bias)
    return logits.log_softmax(1)


def compute_reference_features(encoder, token_weights):
    """Return a `ConvEncoder`'s output for one sentence.

    `token_weights` is (sequence_length, vocabulary_size), with one-hot or soft rows.
    """

    def apply_convolutions(layers, x):
        kernel = layers[0].weight.unflatten(1, (2, -1)).mT
        x = F.conv1d(F.pad(x.T, (0, 1)), kernel, layers[0].bias, stride=2).relu()
        return F.conv1d(x, layers[2].weight[..., None], layers[2].bias).relu().T

    x = apply_convolutions(encoder.low, token_weights @ encoder.embedding)
    q, k, v = encoder.qkv(x).split([1, 1, 8], 1)
    x = apply_convolutions(encoder.high, x + encoder.gain * (q @ k.T).softmax(1) @ v)
    return encoder.out(torch.cat([x.amax(0), x.mean(0)]))


def compute_reference_semantic_logit(discriminator, token_weights, mixture):
    features = compute_reference_features(discriminator.trunk, token_weights)
    return (
        features @ compute_reference_gamma(discriminator.condition, mixture) / len(features) ** 0.5
    )
