"""The syntax discriminator D^S (section 3.3) and the semantic discriminator D^T (section 3.4)."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tavae_dist.models.ctermgan.condition import ConditionLayer
from tavae_dist.nn.gumbel_softmax import GumbelSoftmaxSample
from tavae_dist.nn.token_batch import TokenBatch
from tavae_dist.topics.conditions import Conditions


def _build_downsampling_block(input_size: int, output_size: int) -> nn.Sequential:
    """Return a convolution with kernel size 2 and stride 2, followed by one with kernel size 1.

    They are linear layers, whose input is the concatenation of two adjacent positions.
    """
    return nn.Sequential(
        nn.Linear(2 * input_size, output_size),
        nn.ReLU(),
        nn.Linear(output_size, output_size),
        nn.ReLU(),
    )


class ConvEncoder(nn.Module):
    """A sentence encoder: two convolutions, self-attention, two convolutions and pooling.

    Its output does not depend on the padding. With `output_size=1`, it is the syntax discriminator.
    """

    def __init__(self, vocabulary_size: int, embedding_size: int, output_size: int) -> None:
        super().__init__()
        self.embedding = nn.Parameter(torch.randn(vocabulary_size, embedding_size) * 0.1)
        # The convolutions before (`low`) and after (`high`) the self-attention.
        self.low = _build_downsampling_block(embedding_size, 2 * embedding_size)
        self.high = _build_downsampling_block(2 * embedding_size, 4 * embedding_size)
        key_size = max(1, embedding_size // 4)
        self._qkv_sizes = [key_size, key_size, 2 * embedding_size]
        self.qkv = nn.Linear(2 * embedding_size, sum(self._qkv_sizes), bias=False)
        # The scale of the attention's output. It has the shape (1,), because DeepSpeed cannot clip
        # the gradient of a 0-dimensional parameter.
        self.gain = nn.Parameter(torch.zeros(1))
        self.out = nn.Linear(8 * embedding_size, output_size)

    def forward(self, batch: TokenBatch, soft_tokens: GumbelSoftmaxSample | None = None) -> Tensor:
        """Return (batch_size, output_size). If given, `soft_tokens` replace the batch's tokens."""
        if soft_tokens is None:
            embedded = F.embedding(batch.targets, self.embedding)
        else:
            embedded = soft_tokens.compute_embeddings(self.embedding)
        x = batch.to_padded(embedded, 4)  # the length is halved twice, so pad to a multiple of 4
        batch_size, sequence_length, _ = x.shape
        positions = torch.arange(sequence_length, device=x.device)
        mask = (positions < batch.lengths[:, None])[..., None]  # false for padding
        half_mask, quarter_mask = mask[:, ::2], mask[:, ::4]

        x = self.low(x.reshape(batch_size, sequence_length // 2, -1))
        q, k, v = self.qkv(x).split(self._qkv_sizes, 2)
        attention = (q @ k.mT).masked_fill(~half_mask.mT, -math.inf).softmax(2)
        x = (x + self.gain * (attention @ v)) * half_mask
        x = self.high(x.view(batch_size, sequence_length // 4, -1)) * quarter_mask
        # Max pooling and mean pooling. x is non-negative, so the zeroed padding affects neither.
        return self.out(torch.cat([x.amax(1), x.sum(1) / quarter_mask.sum(1)], 1))


class SemanticDiscriminator(nn.Module):
    """The scaled dot product of a sentence's features and a condition's embedding.

    A linear layer on their concatenation would be a sum of two independent scores, which cannot
    distinguish a matching pair from a mismatched one.
    """

    def __init__(self, vocabulary_size: int, embedding_size: int, conditions: Conditions) -> None:
        super().__init__()
        feature_size = 2 * embedding_size
        self.trunk = ConvEncoder(vocabulary_size, embedding_size, feature_size)  # sentence encoder
        self.condition = ConditionLayer(conditions, feature_size)

    def forward(
        self, batch: TokenBatch, mixtures: Tensor, soft_tokens: GumbelSoftmaxSample | None = None
    ) -> Tensor:
        """Return the logits (batch_size, mixture_count) of all pairs of a sentence and a mixture.

        `mixtures` is (mixture_count, topic_count).
        """
        features = self.trunk(batch, soft_tokens)
        return features @ self.condition(mixtures).T * features.size(1) ** -0.5
