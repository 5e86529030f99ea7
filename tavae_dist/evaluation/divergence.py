"""The comparison of a model's perplexity with that of a uniform guess over the vocabulary."""

import math
from collections.abc import Callable
from dataclasses import dataclass

from tavae_dist.data.corpus import Corpus, Split
from tavae_dist.errors import DivergedError

# A model has diverged if its perplexity exceeds a uniform guess's by this factor. The perplexity
# of an untrained LSTM is within 10% of that.
_MAX_PERPLEXITY_RATIO = 2
# With the KL terms, the loss of an untrained model can be twice that of a uniform guess.
_MAX_LOSS_RATIO_WITH_KL = 5
_TRAINING_SENTENCE_COUNT = 256


@dataclass(frozen=True)
class DivergenceDetector:
    """Detects weights whose loss is finite, but far higher than that of a uniform guess.

    `metric_name` is the perplexity of the loss that the decoder is trained on, without KL terms,
    and `compute_perplexity` computes it for the current weights. All ranks must call the methods
    together, with equal arguments.
    """

    corpus: Corpus
    metric_name: str
    compute_perplexity: Callable[[Split], float]
    uniform_perplexity: float  # per word: the vocabulary size, if the decoder's tokens are words

    def describe_divergence(
        self, valid_perplexity: float, learning_rate_key: str = "train.learning_rate"
    ) -> str | None:
        """Return the message for diverged weights, or None if they have not diverged."""
        if valid_perplexity <= _MAX_PERPLEXITY_RATIO * self.uniform_perplexity:
            return None
        # Overfitting, or <unk> in validation only, also causes a high validation perplexity. Such a
        # model's training loss is less than half of a uniform guess's.
        train_subset = self.corpus.splits["train"].subsample(_TRAINING_SENTENCE_COUNT)
        if self.compute_perplexity(train_subset) < math.sqrt(self.uniform_perplexity):
            return None
        return (
            f"Training diverged: {self.metric_name} is {valid_perplexity:.4g} on validation, and a "
            f"uniform guess over the vocabulary scores {self.uniform_perplexity:.7g}. "
            f"Lower {learning_rate_key}."
        )

    def raise_if_diverged(
        self, valid_perplexity: float, learning_rate_key: str = "train.learning_rate"
    ) -> None:
        if message := self.describe_divergence(valid_perplexity, learning_rate_key):
            raise DivergedError(message)

    def raise_if_kl_diverged(self, valid_perplexity: float) -> None:
        """Check the perplexity with KL terms, of a model that is trained on their full weight."""
        if valid_perplexity > self.uniform_perplexity**_MAX_LOSS_RATIO_WITH_KL:
            raise DivergedError(
                f"Training diverged: with the KL terms, ppl is {valid_perplexity:.4g} on "
                f"validation, and a uniform guess over the vocabulary scores "
                f"{self.uniform_perplexity:.7g}. Lower train.learning_rate."
            )
