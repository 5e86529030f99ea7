"""The network behind `LstmClassifier`, which predicts the labels of generated sentences."""

from torch import Tensor, nn

from tavae_dist.nn.bilstm import BiLstm
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.token_batch import TokenBatch

_EMBEDDING_SIZE = 64
_HIDDEN_SIZE = 64
_DROPOUT_RATE = 0.3


class BiLstmClassifierModel(nn.Module):
    def __init__(self, vocabulary_size: int, label_count: int) -> None:
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, _EMBEDDING_SIZE)
        nn.init.normal_(self.embedding.weight, std=0.1)
        self.lstm = BiLstm(_EMBEDDING_SIZE, _HIDDEN_SIZE)
        self.out = nn.Linear(2 * _HIDDEN_SIZE, label_count)

    def forward(self, batch: TokenBatch, rng: BatchRng | None = None) -> Tensor:
        """Return (batch_size, label_count) logits. Dropout is applied only if `rng` is given."""
        embedded = self.embedding(batch.tokens[:, 1:])
        if rng is not None:
            embedded = rng.apply_dropout(embedded, _DROPOUT_RATE)
        return self.out(self.lstm(embedded, batch.lengths))
