"""The decoder p(x | z) (eq. 4): an LSTM whose initial state and inputs contain z = [z_s, z_t]."""

import torch
from torch import Tensor, nn

from tavae_dist.models.tavae.config import TavaeConfig
from tavae_dist.nn.decoding import DecoderState, DecoderStep
from tavae_dist.nn.output import OutputLayer
from tavae_dist.nn.precision import run_lstm


class SequenceDecoder(nn.Module):
    """The LSTM and the output layer. In shapes, `z_size` is `latent_size + topic_count`."""

    def __init__(self, config: TavaeConfig, embedding: nn.Embedding) -> None:
        super().__init__()
        hidden_size = config.hidden_size
        z_size = config.latent_size + config.topic_count
        feature_size = config.embedding_size if config.tied_embeddings else hidden_size
        # Maps z to the initial hidden and cell state.
        self.to_state = nn.Linear(z_size, 2 * hidden_size) if z_size else None
        self.lstm = nn.LSTM(config.embedding_size + z_size, hidden_size, batch_first=True)
        self.output = OutputLayer(feature_size, embedding.num_embeddings)
        # Maps hidden_size to embedding_size, for tied embeddings.
        self.project: nn.Module = nn.Identity()
        if config.tied_embeddings:
            self.project = nn.Linear(hidden_size, feature_size)
            self.output.weight = embedding.weight
        self.topic_bias = None
        if config.topic_bias and config.topic_count:
            self.topic_bias = TopicBias(hidden_size, config.topic_count, feature_size)

    def forward(self, embedded: Tensor, z: Tensor) -> Tensor:
        """Return the hidden states (batch_size, sequence_length, hidden_size).

        `embedded` is (batch_size, sequence_length, embedding_size), and `z` (batch_size, z_size).
        """
        hidden, _ = self._run_lstm(embedded, self._compute_initial_state(z))
        return hidden

    def compute_output_features(self, hidden: Tensor, z: Tensor) -> Tensor:
        """Return the output layer's input (token_count, feature_size).

        `hidden` is (token_count, hidden_size), and `z` is (token_count, z_size).
        """
        features = self.project(hidden)
        return features + self.topic_bias(hidden, z) if self.topic_bias else features

    def start_decoding(
        self, embedding: nn.Embedding, z: Tensor
    ) -> tuple[DecoderStep, DecoderState]:
        """Return the step function and the initial state for `z` (batch_size, z_size)."""

        def decode_step(token_ids: Tensor, state: DecoderState) -> tuple[Tensor, DecoderState]:
            hidden, state = self._run_lstm(embedding(token_ids)[:, None], state)
            active_z = state[0]  # `z` without the rows of finished sentences
            return self.compute_output_features(hidden[:, 0], active_z), state

        return decode_step, self._compute_initial_state(z)

    def _compute_initial_state(self, z: Tensor) -> DecoderState:
        """Return z, and the LSTM's hidden and cell states, both (batch_size, hidden_size)."""
        if self.to_state is None:
            hidden, cell = z.new_zeros(2, len(z), self.lstm.hidden_size)
        else:
            hidden, cell = self.to_state(z).tanh().chunk(2, 1)
        return z, hidden, cell

    def _run_lstm(self, embedded: Tensor, state: DecoderState) -> tuple[Tensor, DecoderState]:
        z, hidden, cell = state
        inputs = torch.cat([embedded, z[:, None].expand(-1, embedded.size(1), -1)], 2)
        outputs, (hidden, cell) = run_lstm(
            self.lstm, inputs, (hidden[None].contiguous(), cell[None].contiguous())
        )
        return outputs, (z, hidden[0], cell[0])


class TopicBias(nn.Module):
    """A gated, linear function of z_t that shifts the logits of all words.

    It is added to the output layer's input, which avoids a second vocabulary-sized matmul.
    """

    def __init__(self, hidden_size: int, topic_count: int, feature_size: int) -> None:
        super().__init__()
        self.topic_count = topic_count
        self.gate = nn.Linear(hidden_size, 1)
        self.shift = nn.Linear(topic_count, feature_size, bias=False)

    def forward(self, hidden: Tensor, z: Tensor) -> Tensor:
        """Return the shift (token_count, feature_size).

        `hidden` is (token_count, hidden_size), and `z` is (token_count, z_size).
        """
        z_t = z[:, -self.topic_count :]
        return self.gate(hidden).sigmoid() * self.shift(z_t)
