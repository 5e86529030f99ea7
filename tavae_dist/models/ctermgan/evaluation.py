"""The perplexity of CTERM-GAN's generator, and the AUC of its semantic discriminator."""

from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import numpy as np
import torch

from tavae_dist.data.corpus import FloatArray, IntArray, Split
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.evaluation.likelihood import sum_over_batches
from tavae_dist.metrics.control import compute_auc
from tavae_dist.metrics.perplexity import PER_TOKEN_PROTOCOL
from tavae_dist.models.ctermgan.condition_provider import ConditionProvider
from tavae_dist.models.ctermgan.discriminators import SemanticDiscriminator
from tavae_dist.models.ctermgan.generation import CtermganTextGenerator
from tavae_dist.nn.token_batch import TokenBatch

# Each label needs one pass over the split. With more labels, `ppl` is an upper bound.
_MAX_MARGINALIZED_LABELS = 32
_MAX_AUC_SENTENCE_COUNT = 10_000
_AUC_BATCH_SIZE = 500


class Perplexity(NamedTuple):
    value: float
    protocol: str  # the stored description of how `value` was computed


def compute_perplexities(
    text_generator: CtermganTextGenerator,
    condition_provider: ConditionProvider,
    split: Split,
    dist_context: DistributedContext,
    prior_mixture_count: int,
    on_progress: Callable[[float], None] = lambda fraction: None,
) -> dict[str, Perplexity]:
    """Return "ppl_conditional" and, unless `prior_mixture_count` is 0, "ppl".

    "ppl_conditional" conditions each sentence on its own label or topics, which reveal some of its
    content. "ppl" marginalizes the condition: over all labels, or over the topic mixtures of
    `prior_mixture_count` training sentences. All ranks must call this function.
    """
    prior_mixtures = condition_provider.conditions.example_mixtures
    prior_probs = condition_provider.conditions.example_probabilities
    is_upper_bound = False
    if not text_generator.is_steerable:  # the generator ignores the mixture
        prior_mixtures, prior_probs = prior_mixtures[:1], np.ones(1)
        protocol = "exact"
    elif not condition_provider.uses_labels:
        prior_mixtures = prior_mixtures[:prior_mixture_count]
        prior_probs = np.ones(len(prior_mixtures)) / len(prior_mixtures)
        protocol = (
            f"exact for an even mixture over the topics of {len(prior_mixtures)} training sentences"
        )
    elif len(prior_mixtures) > _MAX_MARGINALIZED_LABELS:
        is_upper_bound = True
        protocol = "an upper bound, from each sentence's own label and that label's training share"
    else:
        protocol = f"exact, summed over the {len(prior_mixtures)} labels with their training shares"

    def sum_batch_nll(_batch_index: int, indices: IntArray) -> FloatArray:
        """Return the sums of -log p(sentence) and of -log p(sentence | its mixture)."""
        padded_tokens = text_generator.encode_padded(split, indices)
        mixtures = condition_provider.compute_mixtures(split.take(indices))
        compute_log_likelihoods = partial(text_generator.compute_log_likelihoods, padded_tokens)
        conditional_log_probs = compute_log_likelihoods(mixtures)
        if prior_mixture_count == 0:
            marginal_log_probs = conditional_log_probs  # not reported
        elif is_upper_bound:
            labels = mixtures.argmax(1)  # the most frequent label, for a sentence that has none
            marginal_log_probs = compute_log_likelihoods(prior_mixtures[labels]) + np.log(
                prior_probs[labels]
            )
        else:
            joint_log_probs = [
                compute_log_likelihoods(np.broadcast_to(mixture, mixtures.shape)) + np.log(prob)
                for mixture, prob in zip(prior_mixtures, prior_probs, strict=True)
            ]
            marginal_log_probs = np.logaddexp.reduce(joint_log_probs)
        return -np.array([marginal_log_probs.sum(), conditional_log_probs.sum()])

    nll_sums = sum_over_batches(split, dist_context, sum_batch_nll, on_progress)
    token_count = len(split.tokens) + len(split)  # including END
    with np.errstate(over="ignore"):
        ppl, conditional_ppl = np.exp(nll_sums / token_count)
    perplexities = {}
    if prior_mixture_count:
        perplexities["ppl"] = Perplexity(ppl, f"{protocol}, {PER_TOKEN_PROTOCOL}")
    perplexities["ppl_conditional"] = Perplexity(
        conditional_ppl, f"given the sentence's own label or topics, {PER_TOKEN_PROTOCOL}"
    )
    return perplexities


@torch.no_grad()
def compute_semantic_auc(
    discriminator: SemanticDiscriminator,
    text_generator: CtermganTextGenerator,
    condition_provider: ConditionProvider,
    split_name: str,
) -> dict[str, float]:
    """Return the ROC AUC as "semantic_auc", or an empty dict if there is no negative pair.

    The positives pair each sentence with its own condition. The negatives pair it with every
    different condition in its batch.
    """
    split = condition_provider.corpus.splits[split_name]
    indices = np.random.default_rng(0).permutation(len(split))[:_MAX_AUC_SENTENCE_COUNT]
    indices = indices[condition_provider.has_condition(split_name, indices)]
    matched_logits, mismatched_logits = [np.empty(0)], [np.empty(0)]
    for start in range(0, len(indices), _AUC_BATCH_SIZE):
        batch_indices = indices[start : start + _AUC_BATCH_SIZE]
        mixtures = condition_provider.get_mixtures(split_name, batch_indices)
        batch = TokenBatch.from_padded_array(
            text_generator.encode_padded(split, batch_indices), text_generator.device
        )
        logits = (
            discriminator(batch, text_generator.copy_mixtures_to_device(mixtures)).cpu().numpy()
        )
        _, mixture_ids = np.unique(mixtures, axis=0, return_inverse=True)
        matched_logits.append(logits.diagonal())
        mismatched_logits.append(logits[mixture_ids[:, None] != mixture_ids])
    positives, negatives = np.concatenate(matched_logits), np.concatenate(mismatched_logits)
    return {"semantic_auc": compute_auc(positives, negatives)} if len(negatives) else {}
