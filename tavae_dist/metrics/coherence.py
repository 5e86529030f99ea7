"""Topic coherence (gensim's NPMI and C_v, over exact counts), topic diversity and topic entropy.

In this module `top_word_ids` is (topic_count, word_count): each topic's words in rank order.
"""

import numpy as np
import scipy  # loads submodules on first use, so that `tavae prepare` starts without them

from tavae_dist.data.corpus import FloatArray, IntArray, Split

# The number of top-ranked words per topic that each metric uses.
NPMI_WORD_COUNTS = (5, 10, 15, 20)
C_V_WORD_COUNT = 10
DIVERSITY_WORD_COUNT = 25

C_V_WINDOW_SIZE = 110


class WindowCounts:
    """The number of sliding windows that contain a word, `self[a]`, or two words, `self[a, b]`.

    It replaces gensim's accumulator, which visits every window in Python, and which drops a word
    that leaves the window even if another occurrence is still inside.

    Only `word_ids` are indexed. A document shorter than `window_size` is one window, and without a
    `window_size` every document is one window.
    """

    def __init__(
        self, documents: Split, word_ids: IntArray, window_size: int | None = None
    ) -> None:
        window_size = window_size or int(documents.lengths.max())
        window_counts = np.maximum(1, documents.lengths - window_size + 1)  # by document
        self.num_docs = int(window_counts.sum())  # gensim's name for the total window count

        # The occurrences of `word_ids`, sorted by word and then by index in the corpus.
        token_indices = np.flatnonzero(np.isin(documents.tokens, word_ids))
        token_indices = token_indices[np.argsort(documents.tokens[token_indices], kind="stable")]
        document_indices = np.searchsorted(documents.offsets, token_indices, "right") - 1
        positions = token_indices - documents.offsets[document_indices]
        first_windows = (window_counts.cumsum() - window_counts)[document_indices]
        # Each occurrence is in the windows [start, end), which are numbered across the corpus. Both
        # bounds are non-decreasing in the occurrence's index.
        self._starts = first_windows + np.maximum(0, positions - window_size + 1)
        self._ends = first_windows + np.minimum(positions + 1, window_counts[document_indices])
        self._word_ids = documents.tokens[token_indices]
        self._union_cache: dict[frozenset[int], int] = {}

    def __getitem__(self, key: int | tuple[int, int]) -> int:
        if isinstance(key, tuple):
            a, b = key
            return self._count_union(a) + self._count_union(b) - self._count_union(a, b)
        return max(1, self._count_union(key))  # gensim divides by it

    def _count_union(self, *word_ids: int) -> int:
        """Return the number of windows that contain at least one of `word_ids`."""
        key = frozenset(word_ids)
        if key not in self._union_cache:
            spans = [slice(*np.searchsorted(self._word_ids, [word, word + 1])) for word in key]
            starts = np.sort(np.concatenate([self._starts[span] for span in spans]), kind="stable")
            ends = np.sort(np.concatenate([self._ends[span] for span in spans]), kind="stable")
            starts[1:] = np.maximum(starts[1:], ends[:-1])  # remove the overlap between intervals
            self._union_cache[key] = int((ends - starts).sum())
        return self._union_cache[key]


def compute_npmi(top_word_ids: IntArray, documents: Split) -> tuple[float, float]:
    """Return the mean NPMI over topics and `NPMI_WORD_COUNTS`, and the coverage.

    The coverage is the fraction of word pairs, at the largest word count, that co-occur in at least
    one document.
    """
    # gensim is slow to import, and most users of this module do not need it.
    from gensim.topic_coherence.direct_confirmation_measure import log_ratio_measure

    windows = WindowCounts(documents, top_word_ids)
    means = []
    for word_count in NPMI_WORD_COUNTS:
        pairs_by_topic = [
            [(a, b) for rank, a in enumerate(word_ids) for b in word_ids[:rank]]
            for word_ids in top_word_ids[:, :word_count].tolist()
        ]
        means.append(np.mean(log_ratio_measure(pairs_by_topic, windows, normalize=True)))
    coverage = np.mean([windows[pair] > 0 for pairs in pairs_by_topic for pair in pairs])
    return float(np.mean(means)), float(coverage)


def compute_c_v(top_word_ids: IntArray, documents: Split) -> float:
    """Return the mean C_v coherence over topics."""
    # gensim is slow to import, and most users of this module do not need it.
    from gensim.topic_coherence.indirect_confirmation_measure import cosine_similarity
    from gensim.topic_coherence.segmentation import s_one_set

    top_word_ids = top_word_ids[:, :C_V_WORD_COUNT]
    windows = WindowCounts(documents, top_word_ids, C_V_WINDOW_SIZE)
    with np.errstate(invalid="ignore"):  # the cosine of a zero vector is NaN, and counts as 0
        similarities = cosine_similarity(s_one_set(top_word_ids), windows, top_word_ids)
    return float(np.nan_to_num(similarities).mean())


def compute_topic_diversity(top_word_ids: IntArray) -> float:
    """Return the fraction of distinct words among all topics' top words (Dieng et al. 2020)."""
    top_word_ids = top_word_ids[:, :DIVERSITY_WORD_COUNT]
    return len(np.unique(top_word_ids)) / top_word_ids.size


def compute_topic_entropy(mixtures: FloatArray, split: Split) -> float:
    """Return the mean entropy of the documents' topic mixtures, in nats.

    `mixtures` is (sentence_count, topic_count). A document's mixture is the mean of its sentences'
    mixtures, weighted by their lengths.
    """
    if split.document_offsets is not None:
        mixtures = np.add.reduceat(mixtures * split.lengths[:, None], split.document_offsets[:-1])
    return float(scipy.special.entr(mixtures / mixtures.sum(1, keepdims=True)).sum(1).mean())
