"""Fluency and distinct-2 of the samples that control is scored on, beside those of real text."""

from functools import cache, partial
from itertools import batched
from pathlib import Path

import numpy as np

from tavae_dist.config.model_names import shorten_model_name
from tavae_dist.config.schema import RunConfig
from tavae_dist.data.batches import select_evenly_spaced
from tavae_dist.data.corpus import Corpus, Split
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.data.vocabulary import UNKNOWN
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.evaluation.fluency import FluencyScorer
from tavae_dist.evaluation.result import EvaluationResult, GeneratedSamples, ProgressCallback
from tavae_dist.metrics.diversity import compute_distinct_bigram_fraction

_TEXTS_PER_JOB = 500


class TextEvaluator:
    """Compares `samples` with test sentences: as written, or as word ids if they have no texts."""

    def __init__(self, samples: GeneratedSamples, corpus: Corpus, config: RunConfig) -> None:
        self._samples, self._sample_description = samples
        self._test_split = corpus.splits["test"]
        self._vocabulary = corpus.vocabulary
        self._tokenizer = Tokenizer.from_settings(config.data)
        self._eval_config = config.eval

    def add_distinct_bigrams(self, evaluation: EvaluationResult) -> None:
        """The fraction falls as the sentence count rises, so both sides have the same count."""
        real_sentences = self._test_split.subsample(len(self._samples))
        sentence_count = len(real_sentences)
        samples = self._samples.take(select_evenly_spaced(len(self._samples), sentence_count))
        real_description = f"{sentence_count} test sentences"
        if real_sentences.texts is None:
            real_description += ", in which each <unk> is a different word"
        for name, split, description in (
            ("distinct_2", samples, f"{sentence_count} of {self._sample_description}"),
            ("real_distinct_2", real_sentences, real_description),
        ):
            if split.texts is None:
                tokens = split.make_unknowns_distinct().tokens
                sentences = [ids.tolist() for ids in np.split(tokens, split.offsets[1:-1])]
            else:
                sentences = list(map(self._tokenizer, split.texts))
            if (fraction := compute_distinct_bigram_fraction(sentences)) is not None:
                protocol = f"distinct word bigrams over all bigrams; {description}"
                evaluation.add_metric(name, fraction, protocol)

    def add_fluency(
        self,
        evaluation: EvaluationResult,
        model_directory: Path,
        dist_context: DistributedContext,
        on_progress: ProgressCallback,
    ) -> None:
        """Add the perplexities under eval.fluency, which is in `model_directory`, on all ranks."""
        real_split, form, selection = self._test_split, "as written", ""
        if real_split.texts is None:
            # Samples have no <unk>, and both keeping and deleting it would corrupt a real sentence.
            unknown_counts = np.diff(
                np.flatnonzero(real_split.tokens == UNKNOWN).searchsorted(real_split.offsets)
            )
            real_split = real_split.take(np.flatnonzero(unknown_counts == 0))
            form, selection = "detokenized from the corpus's words", " without <unk>"
        real_split = real_split.subsample(len(self._samples))
        protocol = (
            f"perplexity per token under {shorten_model_name(str(self._eval_config.fluency))} "
            f"(fingerprint {self._eval_config.fluency_fingerprint}), after BOS and without EOS; "
            f"text {form}"
        )
        load_scorer = cache(partial(FluencyScorer, model_directory, dist_context.device))

        def sum_nll(texts: list[str]) -> tuple[float, int]:
            return load_scorer().sum_nll(texts)

        for name, split, description in (
            ("fluency", self._samples, self._sample_description),
            ("real_fluency", real_split, f"{len(real_split)} test sentences{selection}"),
        ):
            texts = sorted(filter(None, self._list_texts(split)), key=len)
            jobs = [partial(sum_nll, list(chunk)) for chunk in batched(texts, _TEXTS_PER_JOB)]
            sums = dist_context.map_across_ranks(jobs, partial(on_progress, name))
            if token_count := sum(count for _, count in sums):
                perplexity = np.exp(sum(nll for nll, _ in sums) / token_count)
                evaluation.add_metric(name, perplexity, f"{protocol}; {description}")
            else:
                warning = f"{name} is not reported, because there is no text in {description}."
                evaluation.details.setdefault("warnings", []).append(warning)

    def _list_texts(self, split: Split) -> list[str]:
        if split.texts is not None:
            return split.texts.tolist()
        lines = (self._vocabulary.decode(split.get_sentence(index)) for index in range(len(split)))
        return list(map(self._tokenizer.detokenize, lines))
