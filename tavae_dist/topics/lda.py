"""LDA over the topic vocabulary. gensim fits the model, which is then stored as one array."""

from __future__ import annotations

import logging

import numpy as np
import scipy  # loads submodules on first use, so that `tavae prepare` starts without them

from tavae_dist.data.corpus import FloatArray

log = logging.getLogger(__name__)

# Unless the caller sets `passes`, these limit the documents processed over all passes.
_MAX_PROCESSED_DOCUMENT_COUNT = 100_000
_MAX_PASS_COUNT = 10
_INFERENCE_ITERATION_COUNT = 50
_INFERENCE_BATCH_SIZE = 20_000


def fit_lda(
    bags: scipy.sparse.csr_array, topic_count: int, passes: int | None = None, seed: int = 0
) -> FloatArray:
    """Fit online LDA to the word counts `bags` (document_count, topic_vocabulary_size).

    Return lambda (topic_count, topic_vocabulary_size), the parameters of the variational Dirichlet
    distribution over each topic's words. `passes` is the number of passes over all documents. If
    it is None, a large corpus is subsampled.
    """
    from gensim.matutils import Sparse2Corpus  # slow to import, and inference does not need it
    from gensim.models import LdaModel

    log.info("Fitting LDA with %d topics", topic_count)
    logging.getLogger("gensim").setLevel(logging.ERROR)
    # Online updates favor the last documents, which would bias a corpus that is sorted by subject.
    nonempty_indices = np.flatnonzero(np.diff(bags.indptr))
    order = np.random.default_rng(seed).permutation(nonempty_indices)
    if not passes:
        order = order[:_MAX_PROCESSED_DOCUMENT_COUNT]
    documents = list(Sparse2Corpus(scipy.sparse.csr_matrix(bags[order]), documents_columns=False))
    model = LdaModel(
        documents,
        num_topics=topic_count,
        id2word={word_id: str(word_id) for word_id in range(bags.shape[1])},
        passes=passes or min(_MAX_PASS_COUNT, _MAX_PROCESSED_DOCUMENT_COUNT // len(documents)),
        eval_every=None,
        random_state=seed,
    )
    return model.state.get_lambda().astype(np.float64)


def infer_topics(topic_word_parameters: FloatArray, bags: scipy.sparse.csr_array) -> FloatArray:
    """Return the topic mixture of each sentence, of shape (sentence_count, topic_count).

    `topic_word_parameters` (topic_count, topic_vocabulary_size) is the result of `fit_lda`, and
    `bags` is (sentence_count, topic_vocabulary_size). This is gensim's variational E-step,
    vectorized over sentences and with a deterministic initialization of gamma.
    """
    topic_count = len(topic_word_parameters)
    exp_log_beta = _compute_exp_expected_log(topic_word_parameters).T
    mixtures = []
    for start in range(0, bags.shape[0], _INFERENCE_BATCH_SIZE):
        batch = bags[start : start + _INFERENCE_BATCH_SIZE]
        # These have one row for each nonzero (sentence, word) entry of `batch`.
        sentence_indices = np.repeat(np.arange(batch.shape[0]), np.diff(batch.indptr))
        entry_exp_log_beta = exp_log_beta[batch.indices]
        gamma = np.ones((batch.shape[0], topic_count))
        for _ in range(_INFERENCE_ITERATION_COUNT):
            exp_log_theta = _compute_exp_expected_log(gamma)
            normalizers = np.einsum("ik,ik->i", exp_log_theta[sentence_indices], entry_exp_log_beta)
            normalized_counts = scipy.sparse.csr_array(
                (batch.data / (normalizers + 1e-100), batch.indices, batch.indptr), batch.shape
            )
            gamma = 1 / topic_count + exp_log_theta * (normalized_counts @ exp_log_beta)
        mixtures.append(gamma / gamma.sum(1, keepdims=True))
    return np.concatenate(mixtures)


def _compute_exp_expected_log(alpha: FloatArray) -> FloatArray:
    """Return exp(E[log p]) for p ~ Dirichlet(row), for each row of `alpha`."""
    return np.exp(scipy.special.digamma(alpha) - scipy.special.digamma(alpha.sum(1, keepdims=True)))
