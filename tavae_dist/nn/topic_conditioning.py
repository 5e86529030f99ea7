"""The layers through which the latents condition a pretrained language model.

A mixture of topics acts in three ways: as a prefix of soft tokens, as a vector that is added to
every input embedding, and as a gated shift of the output layer's input. All three start from the
embeddings of each topic's name and distinctive subwords, so they work before any training.
z_s is added to the input embeddings and to the output layer's input.
"""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor, nn

# Each vector is stored with entries of unit variance, so that one learning rate suits all models.
# These are their sizes relative to a token embedding, and to a logit.
_INPUT_SCALE = 0.25
_LATENT_SCALE = 2.0
_LOGIT_SCALE = 1.0
_GATE_INPUT_SCALE = 0.3


class TopicConditioning(nn.Module):
    """In shapes, `z` is (batch_size, latent_size + topic_count): z_s, and then the mixture."""

    def __init__(
        self,
        latent_size: int,
        topic_count: int,
        prefix_length: int,
        input_embeddings: Tensor,
        output_embeddings: Tensor,
    ) -> None:
        """Both embedding matrices are (vocabulary_size, hidden_size). Only their scale is used."""
        super().__init__()
        hidden_size = input_embeddings.size(1)
        self.latent_size = latent_size
        self.topic_count = topic_count
        self.prefix_length = prefix_length + 1 if topic_count and prefix_length else 0
        self._input_std = _compute_centered_std(input_embeddings)
        self._output_scale = _LOGIT_SCALE / (
            _compute_centered_std(output_embeddings) * hidden_size**0.5
        )
        if latent_size:
            self.latent_inputs = nn.Parameter(torch.randn(latent_size, hidden_size) * 0.05)
            self.latent_outputs = nn.Parameter(torch.randn(latent_size, hidden_size) * 0.05)
        if topic_count:
            self.topic_inputs = nn.Parameter(torch.randn(topic_count, hidden_size))
            self.topic_outputs = nn.Parameter(torch.randn(topic_count, hidden_size) * 0.1)
            self.gate = nn.Linear(hidden_size, 1)
            nn.init.zeros_(self.gate.weight)
        if self.prefix_length:  # the last token separates the topic's description from the text
            self.topic_prefixes = nn.Parameter(
                torch.randn(topic_count, self.prefix_length, hidden_size) * 0.3
            )

    def compute_input_shift(self, z: Tensor) -> Tensor:
        """Return the vector (batch_size, 1, hidden_size) to add to every input embedding."""
        z_s, mixtures = z.split([self.latent_size, self.topic_count], 1)
        shift = z.new_zeros(len(z), 1)
        if self.latent_size:
            shift = shift + z_s @ self.latent_inputs * (_LATENT_SCALE / self.latent_size**0.5)
        if self.topic_count:
            shift = shift + mixtures @ self.topic_inputs * _INPUT_SCALE
        return shift[:, None] * self._input_std

    def insert_prefix(self, embedded: Tensor, z: Tensor) -> Tensor:
        """Insert `prefix_length` tokens after START in (batch_size, length, hidden_size)."""
        if not self.prefix_length:
            return embedded
        prefix = torch.einsum("bk,kph->bph", z[:, self.latent_size :], self.topic_prefixes)
        return torch.cat([embedded[:, :1], prefix * self._input_std, embedded[:, 1:]], 1)

    def shift_features(self, hidden: Tensor, z: Tensor) -> Tensor:
        """Add the latents' shifts to `hidden` (token_count, hidden_size). `z` has as many rows."""
        z_s, mixtures = z.split([self.latent_size, self.topic_count], 1)
        features = hidden
        if self.latent_size:
            scale = self._output_scale * _LATENT_SCALE / self.latent_size**0.5
            features = features + (z_s * scale) @ self.latent_outputs
        if self.topic_count:
            gate = self.gate(F.layer_norm(hidden, hidden.shape[1:]) * _GATE_INPUT_SCALE).sigmoid()
            features = features + (gate * self._output_scale * mixtures) @ self.topic_outputs
        return features

    @torch.no_grad()
    def initialize_topics(
        self,
        token_ids: Tensor,
        token_counts: Tensor,
        name_token_ids: Sequence[Sequence[int]],
        separator_id: int,
        input_embeddings: Tensor,
        output_embeddings: Tensor,
    ) -> None:
        """Describe each topic by its name and by the tokens that distinguish it from the others.

        `token_counts` (topic_count, token_count) counts each of `token_ids` (token_count,) in each
        topic's sentences. `name_token_ids` has an entry, which may be empty, for each topic.
        """
        probs = F.normalize(token_counts, p=1, dim=1)
        # Each token's contribution to the KL divergence of its topic from the mean of all topics.
        scores = torch.xlogy(probs, probs / probs.mean(0).clamp_min(1e-12)).clamp_min(0)
        for vectors, embeddings in (
            (self.topic_inputs, input_embeddings),
            (self.topic_outputs, output_embeddings),
        ):
            mean = embeddings.mean(0)
            directions = F.normalize(scores.square() @ (embeddings[token_ids] - mean), eps=1e-30)
            for direction, name_ids in zip(directions, name_token_ids, strict=True):
                if name_ids:
                    direction += F.normalize(embeddings[list(name_ids)].mean(0) - mean, dim=0)
            vectors.copy_(F.normalize(directions - directions.mean(0)) * vectors.size(1) ** 0.5)

        if not self.prefix_length:
            return
        description_length = self.prefix_length - 1
        top_ids = token_ids[scores.topk(min(description_length, len(token_ids))).indices].tolist()
        for prefix, name_ids, ids in zip(self.topic_prefixes, name_token_ids, top_ids, strict=True):
            description = [*dict.fromkeys([*name_ids, *ids])][:description_length]
            description += [separator_id] * (self.prefix_length - len(description))
            prefix.copy_(input_embeddings[description] / self._input_std)


def _compute_centered_std(embeddings: Tensor) -> float:
    """Return the standard deviation around the mean embedding, from every 16th row."""
    return float(embeddings.detach()[::16].double().var(0).mean().sqrt())
