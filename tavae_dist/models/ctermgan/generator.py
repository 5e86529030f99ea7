"""The generator G (section 3.2)."""

from abc import ABC, abstractmethod
from typing import override

import torch
from torch import Tensor, nn

from tavae_dist.models.ctermgan.condition import ConditionLayer
from tavae_dist.models.ctermgan.config import CtermganConfig
from tavae_dist.models.ctermgan.cores import BoundCell, LstmCore, RelationalMemory
from tavae_dist.nn.decoding import DecoderState, DecoderStep, PositionCollector, decode_sequences
from tavae_dist.nn.gumbel_softmax import GumbelSoftmaxSample
from tavae_dist.nn.output import OutputLayer
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.token_batch import TokenBatch
from tavae_dist.topics.conditions import Conditions


class Generator(nn.Module, ABC):
    """A language model that is conditioned on a mixture of topics or labels (eq. 1 to 4).

    In shapes, `mixtures` is (batch_size, topic_count).
    """

    # The default sampling temperature. Validation selects it, so it is stored with the weights.
    temperature: Tensor
    output: OutputLayer  # f_alpha (eq. 3)
    max_sequence_length: int  # the tokens of the longest training sentence, including END

    def __init__(self, config: CtermganConfig, conditions: Conditions) -> None:
        super().__init__()
        self.config = config
        self.topic_count = 0 if config.condition == "none" else conditions.topic_count
        self.register_buffer("temperature", torch.ones((), dtype=torch.float64))

    @abstractmethod
    def compute_nll(
        self, batch: TokenBatch, mixtures: Tensor, training_rng: BatchRng | None = None
    ) -> Tensor:
        """Return -log p(token | previous tokens, condition), (token_count,), with 0 for padding.

        Without `training_rng`, there is no dropout and no sampled softmax.
        """

    @abstractmethod
    def start_decoding(self, mixtures: Tensor, /) -> tuple[DecoderStep, DecoderState]:
        """Return the step function, whose outputs are o_t (eq. 2), and its initial state."""

    def sample_gumbel_softmax(
        self, mixtures: Tensor, rng: BatchRng, inverse_temperature: float | Tensor
    ) -> tuple[TokenBatch, GumbelSoftmaxSample]:
        """Sample a sentence for each row of `mixtures` (eq. 4).

        Return the sentences and, for each token, a differentiable Gumbel-softmax sample whose
        argmax is that token. The hard token is the next step's input. Only the discriminators
        receive the soft samples.
        """
        step_hidden: list[Tensor] = []
        step_logits: list[Tensor] = []
        compute_hidden, initial_state = self.start_decoding(mixtures)

        def decode_step(token_ids: Tensor, state: DecoderState) -> tuple[Tensor, DecoderState]:
            hidden, state = compute_hidden(token_ids, state)
            step_hidden.append(hidden)
            with torch.no_grad():  # the gradient is computed once for all positions, below
                step_logits.append(self.output(hidden))
            return step_logits[-1], state

        batch, collect_positions = self._decode_sequences(decode_step, initial_state, rng)
        hidden = collect_positions(step_hidden)  # (token_count, output_size)
        logits = collect_positions(step_logits)  # (token_count, vocabulary_size)
        _, soft_tokens = self.output.sample_gumbel_softmax(
            hidden, batch, 1 / inverse_temperature, rng, condition_on_argmax=True, logits=logits
        )
        return batch, soft_tokens

    def _decode_sequences(
        self, decode_step: DecoderStep, initial_state: DecoderState, rng: BatchRng
    ) -> tuple[TokenBatch, PositionCollector]:
        return decode_sequences(decode_step, initial_state, rng, self.max_sequence_length)


class RecurrentGenerator(Generator):
    """The paper's generator, with a relational memory or an LSTM, over the corpus's words."""

    def __init__(
        self, config: CtermganConfig, vocabulary_size: int, conditions: Conditions, max_length: int
    ) -> None:
        super().__init__(config, conditions)
        self.dropout = config.dropout
        self.max_sequence_length = max_length + 1
        embedding_size = config.embedding_size
        is_conditional = config.condition != "none"
        self.embedding = nn.Embedding(vocabulary_size, embedding_size)
        self.f_theta = None
        if is_conditional:
            use_attention = config.condition_layer == "attention"
            self.f_theta = ConditionLayer(conditions, embedding_size, use_attention)
        self.core: RelationalMemory | LstmCore
        if config.core == "memory":
            self.core = RelationalMemory(
                embedding_size, config.slots, config.heads, config.head_size
            )
        else:
            hidden_size = config.slots * config.heads * config.head_size
            self.core = LstmCore(embedding_size, hidden_size, is_conditional)
        self.output = OutputLayer(self.core.output_size, vocabulary_size)

    @override
    def compute_nll(
        self, batch: TokenBatch, mixtures: Tensor, training_rng: BatchRng | None = None
    ) -> Tensor:
        embedded = self.embedding(batch.tokens[:, :-1])
        if training_rng:
            embedded = training_rng.apply_dropout(embedded, self.dropout)
        time_major = batch.to_time_major()
        bound_cell = self._bind_core(time_major.sort_rows(mixtures))
        inputs = bound_cell.project_inputs(time_major.flatten_time_major(embedded))
        state = bound_cell.initial_state
        outputs = []
        for step_input in inputs.split(time_major.row_counts):
            if len(step_input) < len(state[0]):  # the last rows' sentences have ended
                state = tuple(tensor[: len(step_input)] for tensor in state)
            hidden, state = bound_cell.step(step_input, state)
            outputs.append(hidden)
        hidden = time_major.collect_positions(outputs)  # (token_count, output_size)
        if training_rng and self.dropout:
            # `apply_dropout` needs one row for each sentence, so it is applied to a padded mask.
            ones = hidden.new_ones(()).expand(len(batch), batch.sequence_length, hidden.size(1))
            hidden = hidden * batch.remove_padding(training_rng.apply_dropout(ones, self.dropout))
        return batch.mask_padding(self.output.compute_nll(hidden, batch.targets))

    @override
    def start_decoding(self, mixtures: Tensor, /) -> tuple[DecoderStep, DecoderState]:
        bound_cell = self._bind_core(mixtures)

        def decode_step(token_ids: Tensor, state: DecoderState) -> tuple[Tensor, DecoderState]:
            step_input = bound_cell.project_inputs(self.embedding(token_ids))
            return bound_cell.step(step_input, state)  # o_t and h_t (eq. 2)

        return decode_step, bound_cell.initial_state

    def _bind_core(self, mixtures: Tensor) -> BoundCell:
        gamma = self.f_theta(mixtures) if self.f_theta else None  # eq. 1
        return self.core.bind_to_batch(len(mixtures), gamma)
