"""The steps of perplexity evaluation that all model families have in common."""

from collections.abc import Callable
from functools import partial

import numpy as np

from tavae_dist.config.schema import RunConfig, TrainConfig
from tavae_dist.data.batches import EVALUATION_BATCH_TOKENS, build_evaluation_batches
from tavae_dist.data.corpus import Corpus, FloatArray, IntArray, Split
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.metrics.perplexity import PER_TOKEN_PROTOCOL, PER_WORD_PROTOCOL

SPLIT_PREFIXES = {"test": "", "valid": "valid_"}  # the prefix of metric names, by split

# eval.samples=auto uses as many importance samples as fit in this number of logits, within bounds.
_AUTO_LOGIT_BUDGET = 6_500_000_000
_MIN_AUTO_SAMPLE_COUNT = 2
_MAX_AUTO_SAMPLE_COUNT = 50


def sum_over_batches(
    split: Split,
    dist_context: DistributedContext,
    evaluate_batch: Callable[[int, IntArray], FloatArray],
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> FloatArray:
    """Return the sum of `evaluate_batch(batch_index, sentence_indices)` over batches of `split`.

    Each batch is evaluated on one rank, so the sum does not depend on the number of ranks.
    """
    batches = build_evaluation_batches(split, EVALUATION_BATCH_TOKENS[dist_context.device.type])
    jobs = [partial(evaluate_batch, index, indices) for index, indices in enumerate(batches)]
    return np.sum(dist_context.map_across_ranks(jobs, on_progress), 0)


def count_logits(split: Split, vocabulary_size: int) -> int:
    """Return the number of logits in one pass over `split`, which determines most of its cost."""
    return (len(split.tokens) + len(split)) * vocabulary_size


def select_validation_split(
    corpus: Corpus, train_config: TrainConfig, logits_per_token: int
) -> Split:
    """Return the validation split, subsampled to compute about `train.validation_logits`."""
    split = corpus.splits["valid"]
    if not train_config.validation_logits:
        return split
    logit_count = count_logits(split, logits_per_token)
    sentence_count = max(2, len(split) * train_config.validation_logits // logit_count)
    return split.subsample(sentence_count) if sentence_count < len(split) else split


def resolve_sample_count(split: Split, corpus: Corpus, config: RunConfig) -> int:
    """Return the number of importance samples per sentence, resolving eval.samples=auto.

    The automatic value depends only on the corpus, so all models on a corpus use the same protocol.
    """
    if config.eval.samples != "auto":
        return config.eval.samples
    sample_count = _AUTO_LOGIT_BUDGET // count_logits(split, len(corpus.vocabulary))
    return int(np.clip(sample_count, _MIN_AUTO_SAMPLE_COUNT, _MAX_AUTO_SAMPLE_COUNT))


def select_evaluation_split(name: str, corpus: Corpus, config: RunConfig) -> tuple[Split, str]:
    """Return at most eval.max_sentences sentences of the split `name`, and their protocol."""
    split = corpus.splits[name]
    max_sentences = config.eval.max_sentences
    subset = split
    size_description = f"{len(split)} sentences"
    if max_sentences and max_sentences < len(split):
        subset = split.subsample(max_sentences)
        size_description = f"a random {max_sentences} of its {size_description}"
    token_description = (
        f"vocabulary of {len(corpus.vocabulary)}, {split.unknown_fraction:.1%} <unk>"
    )
    if split.texts is not None:
        token_description = "scored as written, by the probability of its subwords"
    protocol = (
        f"{name} split, {size_description}, "
        f"{split.truncated_count} cut at {config.data.max_length} words, "
        f"{split.train_overlap_count} also in train; {token_description}"
    )
    return subset, protocol


def join_protocols(metric_protocol: str, split: Split, split_description: str) -> str:
    """Return a metric's whole protocol. A pretrained decoder's perplexity has no <unk>."""
    if split.texts is not None:
        metric_protocol = metric_protocol.replace(PER_TOKEN_PROTOCOL, PER_WORD_PROTOCOL)
    return f"{metric_protocol}; {split_description}"
