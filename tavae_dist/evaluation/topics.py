"""Coherence and diversity of a model's topics, and the entropy of its topic mixtures."""

from tavae_dist.data.corpus import Corpus, FloatArray, IntArray
from tavae_dist.evaluation.result import EvaluationResult
from tavae_dist.metrics import coherence


def evaluate_topics(
    top_word_ids: IntArray, test_mixtures: FloatArray, corpus: Corpus, mixture_description: str
) -> EvaluationResult:
    """Return NPMI, C_v, topic diversity and topic entropy.

    `top_word_ids` is (topic_count, word_count), in rank order. `test_mixtures` is
    (sentence_count, topic_count) for the test split, and `mixture_description` states in the
    protocol how it was inferred.
    """
    result = EvaluationResult()
    documents = corpus.splits["train"].merge_into_documents(join_texts=False)
    topic_description = (
        f"{len(top_word_ids)} topics over {len(corpus.vocabulary.topic_word_ids)} words"
    )
    corpus_description = f"{len(documents)} training documents; {topic_description}"

    max_word_count = max(coherence.NPMI_WORD_COUNTS)
    npmi, coverage = coherence.compute_npmi(top_word_ids[:, :max_word_count], documents)
    word_counts = "/".join(map(str, coherence.NPMI_WORD_COUNTS))
    result.add_metric(
        "npmi",
        npmi,
        f"gensim's, over the top {word_counts} words; the window is a document; "
        f"{corpus_description}",
    )
    result.add_metric(
        "npmi_coverage",
        coverage,
        f"the share of those word pairs that any document has; {corpus_description}",
    )
    result.add_metric(
        "c_v",
        coherence.compute_c_v(top_word_ids, documents),
        f"gensim's, over the top {coherence.C_V_WORD_COUNT} words; "
        f"sliding windows of {coherence.C_V_WINDOW_SIZE}; {corpus_description}",
    )
    result.add_metric(
        "topic_diversity",
        coherence.compute_topic_diversity(top_word_ids),
        f"the share of distinct words among each topic's top {coherence.DIVERSITY_WORD_COUNT}; "
        f"{topic_description}",
    )
    test_split = corpus.splits["test"]
    test_document_count = test_split.document_count
    result.add_metric(
        "topic_entropy",
        coherence.compute_topic_entropy(test_mixtures, test_split),
        f"nats; {mixture_description}, averaged over each of {test_document_count} test documents; "
        f"{topic_description}",
    )
    return result
