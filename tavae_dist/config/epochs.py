"""The rule that resolves an epoch count of `auto` from the size of the corpus."""

import math
from dataclasses import dataclass

MIN_EPOCHS = 2


@dataclass(frozen=True)
class EpochRule:
    """An epoch count that is `max_epochs` for a corpus of up to `threshold` training sentences.

    Above `threshold`, the epoch count decreases so that the step count grows as
    sqrt(sentence_count). It is never less than MIN_EPOCHS.
    """

    max_epochs: int
    threshold: int

    def count_epochs(self, sentence_count: int) -> int:
        scale = min(1.0, math.sqrt(self.threshold / sentence_count))
        return max(MIN_EPOCHS, math.ceil(self.max_epochs * scale))
