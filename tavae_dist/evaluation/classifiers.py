"""Label classifiers for evaluating generated text.

They are trained on real sentences only, and do not affect the training of the evaluated model. They
depend only on the corpus, so all runs on a corpus are scored by the same classifiers.
"""

import copy
import logging
import math
from abc import ABC, abstractmethod
from collections.abc import Mapping
from contextlib import closing
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from tavae_dist.config.schema import StrategyConfig
from tavae_dist.data.bags import count_words
from tavae_dist.data.batches import (
    EVALUATION_BATCH_TOKENS,
    TrainingBatchSampler,
    build_evaluation_batches,
)
from tavae_dist.data.corpus import NO_LABEL, Corpus, IntArray, Split
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.evaluation.bag_classifier import get_or_fit_bag_classifier
from tavae_dist.evaluation.bilstm_model import BiLstmClassifierModel
from tavae_dist.evaluation.naive_bayes import compare_naive_bayes_with_chance, fit_naive_bayes
from tavae_dist.metrics.chance import (
    MAX_SENTENCE_COUNT,
    ChanceComparison,
    compare_with_chance,
    compute_balanced_accuracy,
)
from tavae_dist.nn.initialization import use_seed
from tavae_dist.nn.rng import BatchRng, derive_seed
from tavae_dist.nn.token_batch import TokenBatch
from tavae_dist.training.batching import (
    build_token_batch,
    load_token_arrays,
    select_sequence_length,
)
from tavae_dist.training.checkpoints import Checkpoint
from tavae_dist.training.plan import (
    DeviceBatch,
    HostBatch,
    LossTerms,
    OptimizerGroup,
    Phase,
    TrainingPlan,
    Update,
    ValidationResult,
)
from tavae_dist.training.step import StepExecutor

log = logging.getLogger(__name__)

_LSTM_CLASSIFIER_FILE = "judge-lstm.safetensors"  # "judge" in a file name: an evaluation classifier
# Used instead, if that file is from release 0.1.0 and is undertrained.
_RETRAINED_LSTM_CLASSIFIER_FILE = "judge-lstm-retrained.safetensors"
_MIN_TRAINING_ADJUSTED_ACCURACY = 0.75  # below this, such a file counts as undertrained
_BATCH_SIZE = 64
_EPOCH_COUNT = 10
_MIN_STEP_COUNT = 120
_MIN_STEPS_PER_LABEL = 4
_MAX_STEP_COUNT = 2000
_VALIDATION_COUNT = 10


class _Schedule(NamedTuple):
    step_count: int
    batch_size: int
    learning_rate: float
    is_for_small_corpus: bool


def _select_schedule(corpus: Corpus) -> _Schedule:
    """Return `_EPOCH_COUNT` epochs, with more and smaller batches if that is too few steps."""
    sentence_count = int(np.sum(corpus.splits["train"].labels != NO_LABEL))
    min_step_count = max(_MIN_STEP_COUNT, _MIN_STEPS_PER_LABEL * len(corpus.labels))
    is_small = _EPOCH_COUNT * (sentence_count // _BATCH_SIZE) < min(min_step_count, _MAX_STEP_COUNT)
    batch_size, learning_rate = (_BATCH_SIZE // 2, 1e-2) if is_small else (_BATCH_SIZE, 3e-3)
    step_count = max(min_step_count, _EPOCH_COUNT * (sentence_count // batch_size))
    return _Schedule(min(step_count, _MAX_STEP_COUNT), batch_size, learning_rate, is_small)


class LabelClassifier(ABC):
    name: str  # used in warnings
    description: str  # used in metric protocols

    def __init__(self, corpus: Corpus) -> None:
        self._corpus = corpus

    @abstractmethod
    def __call__(self, split: Split) -> IntArray:
        """Return the predicted label of each sentence, (sentence_count,)."""

    def compute_accuracy(self, split: Split) -> float:
        return float(np.mean(self(split) == split.labels))

    @cached_property
    def chance_comparison(self) -> ChanceComparison:
        """The comparison with chance on the validation and test sentences."""
        splits = self._corpus.splits
        return self._compare_with_chance(Split.concatenate(splits["valid"], splits["test"]))

    def _compare_with_chance(self, split: Split) -> ChanceComparison:
        subset = split.filter_labeled().subsample(MAX_SENTENCE_COUNT)
        return compare_with_chance(subset.labels, self(subset) if len(subset) else subset.labels)


class LstmClassifier(LabelClassifier):
    name = "Bi-LSTM"
    description = "a Bi-LSTM trained on the real training sentences"

    def __init__(self, corpus: Corpus, device: torch.device) -> None:
        super().__init__(corpus)
        self._device = device
        self._schedule = _select_schedule(corpus)
        metadata = self._load_or_train(_LSTM_CLASSIFIER_FILE)
        # Release 0.1.0 stored no "steps", and trained for as few as 10. Its file is still used if
        # it fits the training split, so that stored runs evaluate to the same values.
        if "steps" not in metadata and self._is_undertrained():
            log.info("The cached %s is undertrained, and is not used", _LSTM_CLASSIFIER_FILE)
            metadata = self._load_or_train(_RETRAINED_LSTM_CLASSIFIER_FILE)
        if "steps" in metadata and self._schedule.is_for_small_corpus:
            self.description += f" for {metadata['steps']} steps"

    @torch.no_grad()
    def __call__(self, split: Split) -> IntArray:
        labels = np.empty(len(split), np.int64)
        tokens_per_batch = 2 * EVALUATION_BATCH_TOKENS[self._device.type]
        for indices in build_evaluation_batches(split, tokens_per_batch):
            batch = TokenBatch.from_padded_array(split.to_padded_array(indices), self._device)
            labels[indices] = self._model(batch).argmax(1).cpu().numpy()
        return labels

    def _load_or_train(self, file_name: str) -> Mapping[str, Any]:
        """Set `_model` to the classifier in the artifact `file_name`, and return its metadata."""
        with use_seed(0):
            model = BiLstmClassifierModel(len(self._corpus.vocabulary), len(self._corpus.labels))
        self._model = model.to(self._device)
        path = self._corpus.get_or_create_artifact(file_name, self._train_and_save)
        checkpoint = Checkpoint.load(path)
        self._model.load_state_dict(checkpoint.tensors)
        return checkpoint.metadata

    def _is_undertrained(self) -> bool:
        comparison = self._compare_with_chance(self._corpus.splits["train"])
        return comparison.adjusted_accuracy < _MIN_TRAINING_ADJUSTED_ACCURACY

    def _train_and_save(self, path: Path) -> None:
        """Save the weights with the best validation score, or the last if there is none."""
        log.info("Training the Bi-LSTM label classifier for evaluation")
        valid_split = self._corpus.splits["valid"].filter_labeled()
        dist_context = DistributedContext(self._device)
        plan = self._build_training_plan(dist_context)
        (phase,) = plan.phases
        validation_interval = max(1, phase.step_count // _VALIDATION_COUNT)
        best_accuracy = -1.0
        best_state = self._model.state_dict()  # not a copy: it follows the parameters
        strategy = StrategyConfig(name="single")
        with closing(StepExecutor(plan, phase, dist_context, strategy)) as executor:
            for step in range(1, phase.step_count + 1):
                executor.train_step(step)
                if len(valid_split) and step % validation_interval == 0:
                    accuracy = self._compute_selection_score(valid_split)
                    if accuracy >= best_accuracy:
                        best_accuracy = accuracy
                        best_state = copy.deepcopy(self._model.state_dict())
        Checkpoint.from_tensors(best_state, {"steps": phase.step_count}).save(path)

    def _compute_selection_score(self, valid_split: Split) -> float:
        # On a small corpus, predicting the most frequent label can have the best plain accuracy.
        if self._schedule.is_for_small_corpus:
            return float(compute_balanced_accuracy(valid_split.labels, self(valid_split)))
        return self.compute_accuracy(valid_split)

    def _build_training_plan(self, dist_context: DistributedContext) -> TrainingPlan:
        model = self._model
        train_split = self._corpus.splits["train"].filter_labeled()
        step_count, batch_size, learning_rate, _ = self._schedule
        sampler = TrainingBatchSampler(train_split, batch_size, seed=0, group_by_length=False)

        def load_batch(step: int, micro_batch_index: int) -> HostBatch:
            indices = sampler(step)
            sequence_length = select_sequence_length(train_split, indices, dist_context)
            arrays = load_token_arrays(train_split, indices, sequence_length)
            arrays["labels"] = train_split.labels[indices].astype(np.int64)
            return HostBatch(arrays, derive_seed([step]))

        def compute_losses(batch: DeviceBatch) -> LossTerms:
            token_batch = build_token_batch(batch.tensors, dist_context)
            rng = BatchRng(len(token_batch), batch.torch_rng, dist_context.device)
            return {"loss": F.cross_entropy(model(token_batch, rng), batch.tensors["labels"])}

        optimizer = torch.optim.Adam(model.parameters(), fused=True)
        clip_norm = math.inf
        group = OptimizerGroup(model, optimizer, clip_norm, lambda step: learning_rate)
        updates = [Update("classifier", load_batch, compute_losses)]
        # `_train_and_save` runs the steps and validates, so the phase's own validation is unused.
        phase = Phase(
            "classifier", step_count, updates, batch_size, lambda: ValidationResult({}), step_count
        )
        return TrainingPlan(model, model, {"classifier": group}, [phase])


class BagOfWordsClassifier(LabelClassifier):
    name = "logistic regression"
    description = "a logistic regression on the real training sentences' bags of words"

    def __init__(self, corpus: Corpus) -> None:
        super().__init__(corpus)
        self._vocabulary_size = len(corpus.vocabulary)
        tensors = Checkpoint.load(get_or_fit_bag_classifier(corpus)).tensors
        self._weight = tensors["weight"].numpy()
        self._bias = tensors["bias"].numpy()

    def __call__(self, split: Split) -> IntArray:
        scores = count_words(split, self._vocabulary_size) @ self._weight.T + self._bias
        if len(self._bias) == 1:  # a binary regression has one score: the log-odds of label 1
            return (scores[:, 0] > 0).astype(np.int64)
        return scores.argmax(1)


class NaiveBayesClassifier(LabelClassifier):
    name = "naive Bayes"
    description = "the naive Bayes that validation also uses"

    def __init__(self, corpus: Corpus) -> None:
        super().__init__(corpus)
        self._model = fit_naive_bayes(corpus)

    def __call__(self, split: Split) -> IntArray:
        return self._model(split)

    @cached_property
    def chance_comparison(self) -> ChanceComparison:
        return compare_naive_bayes_with_chance(self._corpus)
