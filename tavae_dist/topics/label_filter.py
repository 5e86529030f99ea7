"""A check of generated examples against the real examples of their label, by a sentence encoder."""

from collections.abc import Callable, Sequence

import numpy as np
from numpy.typing import NDArray

from tavae_dist.data.corpus import FloatArray, IntArray
from tavae_dist.topics.clustering import normalize_rows

_MAX_EXAMPLES_PER_LABEL = 100
_MIN_RELIABLE_ACCURACY = 0.9


class NearestCenterFilter:
    """Accepts a text if its embedding is nearer to its own label's center than to any other.

    A center is the mean embedding of a label's real examples. Distances are cosines, after the mean
    of all centers is subtracted.
    """

    def __init__(
        self,
        encode: Callable[[list[str]], FloatArray],
        texts: Sequence[str],
        label_ids: IntArray,
        label_count: int,
    ) -> None:
        """`label_ids` (text_count,) must have each id below `label_count`, and may have others."""
        self._encode = encode
        rng = np.random.default_rng(0)
        index_groups = [
            rng.permutation(np.flatnonzero(label_ids == label_id))[:_MAX_EXAMPLES_PER_LABEL]
            for label_id in range(label_count)
        ]
        embeddings = encode(
            [texts[index] for indices in index_groups for index in indices.tolist()]
        )
        groups = np.split(embeddings, np.cumsum(list(map(len, index_groups)))[:-1])
        centers = np.stack([group.mean(0) for group in groups])
        self._mean = centers.mean(0)
        self._centers = normalize_rows(centers - self._mean)
        real_label_ids = np.arange(label_count).repeat(list(map(len, groups)))
        real_accuracy = np.mean(self._classify(embeddings) == real_label_ids)
        # False for labels that the encoder cannot tell apart, as in a language that it lacks.
        self.is_reliable = bool(real_accuracy >= _MIN_RELIABLE_ACCURACY)

    def __call__(self, texts: list[str], label_ids: IntArray) -> NDArray[np.bool]:
        return self._classify(self._encode(texts)) == label_ids

    def _classify(self, embeddings: FloatArray) -> IntArray:
        return ((embeddings - self._mean) @ self._centers.T).argmax(1)
