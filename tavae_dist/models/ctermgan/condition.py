"""The layer f_theta (eq. 1), which embeds the condition c."""

import torch
from torch import Tensor, nn

from tavae_dist.topics.conditions import Conditions


class ConditionLayer(nn.Module):
    """An affine map of c, optionally followed by attention over the topics or labels.

    Its input is a mixture. For labels, c is the mixture itself. For topics, c is the mixture times
    the topic-word matrix. That matrix is multiplied with the weights first, so c, which has the
    size of the topic vocabulary, is never materialized.
    """

    topic_word_matrix: Tensor | None  # (topic_count, topic_vocabulary_size); None for labels

    def __init__(
        self, conditions: Conditions, output_size: int, use_attention: bool = False
    ) -> None:
        super().__init__()
        topic_word_matrix = None
        condition_size = conditions.topic_count
        if conditions.kind == "topics":
            topic_word_matrix = torch.tensor(conditions.word_distributions, dtype=torch.float32)
            # Scale all rows by one constant, so that a topic's initial embedding has about the
            # norm of a word's.
            topic_word_matrix /= topic_word_matrix.norm(dim=1).mean()
            condition_size = topic_word_matrix.size(1)
        self.register_buffer("topic_word_matrix", topic_word_matrix, persistent=False)
        self.weight = nn.Parameter(torch.randn(condition_size, output_size))
        self.bias = nn.Parameter(torch.zeros(output_size))
        self.query = nn.Linear(output_size, output_size) if use_attention else None
        self.key_value = (
            nn.Linear(output_size, 2 * output_size, bias=False) if use_attention else None
        )

    def forward(self, mixtures: Tensor) -> Tensor:
        """Map `mixtures` (batch_size, topic_count) to gamma (batch_size, output_size)."""
        topic_embeddings: Tensor = self.weight  # (topic_count, output_size)
        if self.topic_word_matrix is not None:
            topic_embeddings = self.topic_word_matrix @ self.weight
        gamma = mixtures @ topic_embeddings + self.bias
        if self.query is None or self.key_value is None:
            return gamma
        # Attention (eq. 7), in which each topic's weight is multiplied by its mixture weight.
        keys, values = self.key_value(topic_embeddings).chunk(2, 1)
        scores = self.query(gamma) @ keys.T * keys.size(1) ** -0.5 + mixtures.log()
        return gamma + scores.softmax(1) @ values
