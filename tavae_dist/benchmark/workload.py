"""The corpus, batches and training plan of each benchmark, equal to the reference script's.

docs/benchmarks.md lists what the two programs have in common.
"""

import random
import re
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import override

import numpy as np

from tavae_dist.benchmark.fixed_length import FixedLengthCtermgan, FixedLengthGenerator
from tavae_dist.config.schema import RunConfig
from tavae_dist.data.batches import TrainingBatchSampler
from tavae_dist.data.corpus import SPLITS, Corpus, IntArray
from tavae_dist.data.prepare.build import build_corpus
from tavae_dist.data.readers.documents import Document
from tavae_dist.data.readers.text import read_lines
from tavae_dist.data.vocabulary import Vocabulary
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.errors import InputError
from tavae_dist.models.ctermgan.task import CtermganTask
from tavae_dist.models.tavae.config import TavaeConfig
from tavae_dist.models.tavae.task import TavaeTask
from tavae_dist.runner.compose import compose_run
from tavae_dist.topics.conditions import Conditions, fit_topic_conditions
from tavae_dist.topics.guide import Guide, fit_guide
from tavae_dist.training.plan import TrainingPlan

_LDA_TOPIC_COUNT = 10
_LDA_SENTENCE_COUNT = 200  # the quality of the topics does not affect the cost of a step
_REFERENCE_TOKEN_PATTERN = re.compile(r"[\w<>'&-]+|\S")


class FixedBatchSampler(TrainingBatchSampler):
    """A sampler that returns `indices` at every step."""

    indices: IntArray  # (batch_size,), set before each step

    @override
    def __call__(self, step: int) -> IntArray:
        return self.indices


@dataclass(frozen=True)
class Workload:
    """What one benchmark trains on, and which phase of the training plan it times."""

    config: RunConfig
    corpus: Corpus
    batches: IntArray  # (step_count, batch_size) indices into the training split
    # Builds a new model, and a plan that takes all its batches from the sampler.
    build_plan: Callable[[DistributedContext, FixedBatchSampler], TrainingPlan]
    phase_name: str


def build_workload(name: str, path: Path, min_vocabulary_size: int, step_count: int) -> Workload:
    """Build the workload `name` (tavae, ctermgan-mle or ctermgan-adversarial) on a text file."""
    model_name = name.partition("-")[0]
    config = compose_run({"model": model_name, "recipe": "paper", "data.min_count": 1})
    corpus = _read_corpus(path, min_vocabulary_size, config)
    train_split = corpus.splits["train"]
    batch_size = config.train.batch_size
    batch_count = len(train_split) // batch_size
    if batch_count == 0:
        raise InputError(
            f"{path} has {len(train_split)} sentences, fewer than the batch size of {batch_size}. "
            "Use a larger file."
        )

    if name == "tavae":
        # Batches of similar lengths, selected evenly from the longest to the shortest.
        order = np.argsort(-train_split.lengths, kind="stable")
        sorted_batches = order[: batch_count * batch_size].reshape(batch_count, batch_size)
        batches = sorted_batches[select_interval_midpoints(batch_count, step_count)]
        guide = fit_guide(config.model.downcast(TavaeConfig).guide_settings, corpus, config.data, 0)
        build_plan = partial(_build_tavae_plan, config, corpus, guide)
        return Workload(config, corpus, batches, build_plan, "train")

    consecutive_batches = np.arange(batch_count * batch_size).reshape(batch_count, batch_size)
    batches = consecutive_batches[np.arange(step_count) % batch_count]
    lda_split = train_split.take(np.arange(min(len(train_split), _LDA_SENTENCE_COUNT)))
    conditions = fit_topic_conditions(lda_split, corpus.vocabulary, _LDA_TOPIC_COUNT)
    build_plan = partial(_build_ctermgan_plan, config, corpus, conditions)
    phase_name = "adversarial" if name == "ctermgan-adversarial" else "generator"
    return Workload(config, corpus, batches, build_plan, phase_name)


def select_interval_midpoints(size: int, interval_count: int) -> list[int]:
    """Divide `range(size)` into `interval_count` equal intervals, and return their midpoints."""
    return [int((index + 0.5) * size / interval_count) for index in range(interval_count)]


def _build_tavae_plan(
    config: RunConfig,
    corpus: Corpus,
    guide: Guide,
    dist_context: DistributedContext,
    batch_sampler: FixedBatchSampler,
) -> TrainingPlan:
    task = TavaeTask(config, corpus, dist_context, guide)
    task.batch_sampler = batch_sampler
    return task.build_plan()


def _build_ctermgan_plan(
    config: RunConfig,
    corpus: Corpus,
    conditions: Conditions,
    dist_context: DistributedContext,
    batch_sampler: FixedBatchSampler,
) -> TrainingPlan:
    task = CtermganTask(config, corpus, dist_context, conditions)
    task.batch_samplers = dict.fromkeys(task.batch_samplers, batch_sampler)
    generator = FixedLengthGenerator(
        task.model.config, len(corpus.vocabulary), conditions, corpus.max_sentence_length
    )
    model = FixedLengthCtermgan(generator, conditions)
    model.load_state_dict(task.model.state_dict())
    task.model = model.to(dist_context.device)
    # The first call infers the topics of the whole split, which must not be timed as a step.
    task.condition_provider.get_mixtures("train", np.arange(1))
    return task.build_plan()


def _read_corpus(path: Path, min_vocabulary_size: int, config: RunConfig) -> Corpus:
    """Read the whole file as training data, and pad the vocabulary with unused words."""
    if not path.is_file():
        raise InputError(f"{path} is not a file. Pass a text file with one sentence on each line.")
    fields = (field for line in read_lines(path) for field in line.lower().split("\t"))
    sentences = [field for field in fields if field.strip()]
    random.Random(0).shuffle(sentences)
    sentences = [" ".join(_REFERENCE_TOKEN_PATTERN.findall(text)) for text in sentences]
    documents: list[Document] = [([text], None, "train") for text in sentences]
    # With one sentence in each other split, `build_corpus` holds out no training sentences.
    documents += [([text], None, split) for text in sentences[:1] for split in SPLITS[1:]]
    corpus = build_corpus(documents, config.data.model_copy(update={"pretokenized": True}))

    words = list(corpus.vocabulary.words)
    # The reference script gives a literal "<unk>" in the text an id besides its unknown token's.
    has_literal_unknown = any("<unk>" in sentence for sentence in sentences)
    unused_word_count = max(min_vocabulary_size - len(words), int(has_literal_unknown))
    words += [f"<unused {index}>" for index in range(unused_word_count)]
    return Corpus(Vocabulary(words, corpus.vocabulary.topic_word_ids), corpus.splits, [])
