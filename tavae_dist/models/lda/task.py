"""The evaluation of the LDA baseline, which `LdaFamily.build_task` has already fitted."""

from dataclasses import asdict

import numpy as np

from tavae_dist.config.schema import RunConfig
from tavae_dist.data.bags import count_topic_words
from tavae_dist.data.corpus import Corpus
from tavae_dist.data.vocabulary import END
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.evaluation.likelihood import SPLIT_PREFIXES, select_evaluation_split
from tavae_dist.evaluation.probe import evaluate_latent_classification
from tavae_dist.evaluation.result import EvaluationResult, ProgressCallback
from tavae_dist.evaluation.result_warnings import collect_result_warnings
from tavae_dist.evaluation.topics import evaluate_topics
from tavae_dist.metrics.coherence import DIVERSITY_WORD_COUNT
from tavae_dist.metrics.perplexity import PER_TOKEN_PROTOCOL, compute_lda_elbo
from tavae_dist.models.lda.generation import LdaTextGenerator
from tavae_dist.topics.conditions import Conditions


class LdaTask:
    def __init__(
        self, config: RunConfig, corpus: Corpus, dist_context: DistributedContext, lda: Conditions
    ) -> None:
        self.config = config
        self.corpus = corpus
        self.dist_context = dist_context
        self.text_generator = LdaTextGenerator(corpus.vocabulary, lda)

    def build_plan(self) -> None:
        return None

    def evaluate(self, on_progress: ProgressCallback) -> EvaluationResult:
        topics = [asdict(topic) for topic in self.text_generator.get_topics()]
        evaluation = EvaluationResult(details={"topics": topics})
        jobs = [self._evaluate_perplexity, self._evaluate_topics, self._evaluate_classification]
        evaluation.run_jobs(jobs, self.dist_context, on_progress)
        evaluation.details["warnings"] = collect_result_warnings(
            evaluation, self.corpus, high_ppl_advice="Lower model.topics, or use more text."
        )
        return evaluation

    def evaluate_objective(self) -> EvaluationResult:
        raise AssertionError("LdaFamily.check_config rejects runs that have a sweep objective")

    def generate_preview(self) -> dict[str, list[str]]:
        return {"topics": [str(topic) for topic in self.text_generator.get_topics()]}

    def _evaluate_topics(self) -> EvaluationResult:
        mixtures = self.text_generator.infer_mixtures(self.corpus.splits["test"])
        top_word_ids = self.text_generator.get_top_word_ids(DIVERSITY_WORD_COUNT)
        return evaluate_topics(top_word_ids, mixtures, self.corpus, "posterior means")

    def _evaluate_classification(self) -> EvaluationResult:
        return evaluate_latent_classification(
            self.corpus,
            lambda split: {"latent_accuracy": self.text_generator.infer_mixtures(split)},
        )

    def _evaluate_perplexity(self) -> EvaluationResult:
        """Compute the perplexity over all tokens, so that it is comparable to a language model's.

        LDA models only the topic vocabulary. A smoothed unigram model gives the probability of each
        non-topic word, of END, and of the topic words as one class. LDA distributes that class's
        probability over the topic words.
        """
        vocabulary = self.corpus.vocabulary
        train_split = self.corpus.splits["train"]
        topic_word_ids = np.asarray(vocabulary.topic_word_ids)
        counts = np.bincount(train_split.tokens, minlength=len(vocabulary)) + 0.5
        counts[END] += len(train_split)
        unigram_log_probs = np.log(counts / counts.sum())
        unigram_log_probs[topic_word_ids] = np.log(counts[topic_word_ids].sum() / counts.sum())

        protocol = (
            "an upper bound: LDA's ELBO for topic words, and unigrams for the rest, "
            f"{PER_TOKEN_PROTOCOL}"
        )
        word_distributions = self.text_generator.lda.word_distributions
        evaluation = EvaluationResult()
        for split_name, prefix in SPLIT_PREFIXES.items():
            split, split_description = select_evaluation_split(split_name, self.corpus, self.config)
            bags_of_words = count_topic_words(split, vocabulary)
            mixtures = self.text_generator.infer_mixtures(split)
            log_likelihood = compute_lda_elbo(word_distributions, bags_of_words, mixtures).sum()
            log_likelihood += (
                unigram_log_probs[split.tokens].sum() + len(split) * unigram_log_probs[END]
            )
            ppl = np.exp(-log_likelihood / (len(split.tokens) + len(split)))
            evaluation.add_metric(f"{prefix}ppl", ppl, f"{protocol}; {split_description}")
        return evaluation
