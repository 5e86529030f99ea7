"""A complete, minimal model family: one config class, task, text generator and registry entry."""

from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from pydantic import PositiveInt
from support import assert_same_model, list_checkpoint_steps
from torch import nn

from tavae_dist.config.schema import ModelConfig
from tavae_dist.data.batches import TrainingBatchSampler
from tavae_dist.data.vocabulary import Vocabulary
from tavae_dist.errors import InputError
from tavae_dist.evaluation.result import EvaluationResult
from tavae_dist.generation.text_generator import TextGenerator, concatenate_batches, stream_batches
from tavae_dist.models.family import ModelFamily
from tavae_dist.models.registry import FAMILIES
from tavae_dist.nn.decoding import decode_sequences
from tavae_dist.nn.initialization import use_seed
from tavae_dist.nn.token_batch import TokenBatch
from tavae_dist.training.batching import (
    build_token_batch,
    count_tokens,
    load_token_arrays,
    select_sequence_length,
)
from tavae_dist.training.builders import build_adam_group
from tavae_dist.training.checkpoints import load_for_inference
from tavae_dist.training.plan import HostBatch, Phase, TrainingPlan, Update, ValidationResult


class BigramConfig(ModelConfig):
    embedding_size: PositiveInt


class Bigram(nn.Module):
    """Predicts each token from the previous token."""

    def __init__(self, config, vocabulary_size):
        super().__init__()
        self.embedding = nn.Embedding(vocabulary_size, config.embedding_size)
        self.output = nn.Linear(config.embedding_size, vocabulary_size)

    def forward(self, token_ids):
        return self.output(self.embedding(token_ids))

    def sum_nll(self, batch):
        logits = self(batch.remove_padding(batch.tokens[:, :-1]))
        return batch.mask_padding(F.cross_entropy(logits, batch.targets, reduction="none")).sum()


class BigramTextGenerator(TextGenerator):
    is_steerable = False

    def __init__(self, model, vocabulary, max_sentence_length):
        self.model = model
        self.vocabulary = vocabulary
        self.max_sequence_length = max_sentence_length + 1
        self.topic_count = 0
        self.topic_names = []

    def get_top_word_ids(self, word_count):
        return np.empty((0, word_count), np.int64)

    def infer_mixtures(self, split):
        return np.empty((len(split), 0))

    def generate_from_prior(self, sentence_count, seed, sampling_config):
        def decode_step(token_ids, state):
            return self.model(token_ids), state

        def generate_batch(rows, rng):
            return decode_sequences(
                decode_step, (), rng, self.max_sequence_length, sampling_config
            )[0]

        device = self.model.output.weight.device
        return concatenate_batches(
            stream_batches(
                sentence_count, seed, device, self.codec, generate_batch, sampling_config
            )
        )

    def generate_from_mixtures(self, mixtures, seed, sampling_config):
        return self.generate_from_prior(len(mixtures), seed, sampling_config)


class BigramTask:
    def __init__(self, config, corpus, dist_context):
        self.config = config
        self.corpus = corpus
        self.dist_context = dist_context
        with use_seed(config.seed):
            self.model = Bigram(config.model, len(corpus.vocabulary)).to(dist_context.device)
        self.batch_sampler = TrainingBatchSampler(
            corpus.splits["train"], config.train.batch_size, config.seed
        )

    def build_plan(self):
        train_config = self.config.train
        phase = Phase(
            name="train",
            step_count=train_config.epoch_count * self.batch_sampler.steps_per_epoch,
            updates=[Update("bigram", self.load_batch, self.compute_losses)],
            batch_size=self.batch_sampler.batch_size,
            validate=self.validate_model,
            validate_every=self.batch_sampler.steps_per_epoch,
        )
        return TrainingPlan(
            model=self.model,
            inference_model=self.model,
            optimizer_groups={
                "bigram": build_adam_group(self.model, train_config.learning_rate, train_config)
            },
            phases=[phase],
            micro_batch_count=train_config.accumulation,
        )

    def load_batch(self, step, micro_batch_index):
        split, global_indices = self.corpus.splits["train"], self.batch_sampler(step)
        local_rows = self.dist_context.get_local_rows(
            len(global_indices), micro_batch_index, self.config.train.accumulation
        )
        sequence_length = select_sequence_length(split, global_indices, self.dist_context)
        arrays = load_token_arrays(split, global_indices[local_rows], sequence_length)
        arrays["global_token_count"] = np.array(count_tokens(split, global_indices).sum())
        return HostBatch(arrays, seed=step)

    def compute_losses(self, batch):
        nll = self.model.sum_nll(build_token_batch(batch.tensors, self.dist_context))
        return {"loss": nll / batch.tensors["global_token_count"]}

    @torch.no_grad()
    def compute_perplexity(self, split_name):
        split = self.corpus.splits[split_name]
        tokens = split.to_padded_array(np.arange(len(split)))
        batch = TokenBatch.from_padded_array(tokens, self.dist_context.device)
        return float((self.model.sum_nll(batch) / batch.lengths.sum()).exp())

    def validate_model(self):
        perplexity = self.compute_perplexity("valid")
        return ValidationResult({"ppl": perplexity}, score=perplexity)

    def evaluate(self, on_progress):
        result = EvaluationResult()
        result.add_metric("ppl", self.compute_perplexity("test"), "exact, on the test split")
        return result

    def evaluate_objective(self):
        raise InputError("model=bigram has no sweep objective.")

    def generate_preview(self):
        text_generator = BigramTextGenerator(
            self.model, self.corpus.vocabulary, self.corpus.max_sentence_length
        )
        return text_generator.generate_preview(self.config.seed)


class BigramFamily(ModelFamily):
    title = "Bigram model"
    config_class = BigramConfig

    def build_task(self, config, corpus, directory, dist_context):
        return BigramTask(config, corpus, dist_context)

    def load_text_generator(self, directory, metadata, device):
        vocabulary = Vocabulary.load(directory.vocabulary_file)
        build_model = partial(Bigram, metadata.model, len(vocabulary))
        model = load_for_inference(build_model, directory.weights_file, device)
        return BigramTextGenerator(model, vocabulary, metadata.longest_sentence)


@pytest.fixture
def train_command(tavae, requests_csv, monkeypatch):
    """Register the family, write its configs, and return the command that trains it."""
    monkeypatch.setitem(FAMILIES, "bigram", BigramFamily())
    config_files = {
        "model/bigram.yaml": "name: bigram\nfamily: bigram\nembedding_size: 8\n",
        "recipe/bigram/paper.yaml": "# @package _global_\ntrain: {epochs: 3, learning_rate: 0.1}\n",
    }
    for name, content in config_files.items():
        path = Path("configs", name)
        path.parent.mkdir(parents=True)
        path.write_text(content)
    return ["train", "model=bigram", f"data.path={requests_csv}", "device=cpu"]


def test_registered_family_trains_generates_exports_and_is_reported(
    tavae, train_command, requests_csv
):
    result = tavae(*train_command)
    uniform_perplexity = tavae("prepare", f"data.path={requests_csv}")["vocabulary"]
    assert 1 < result["metrics"]["ppl"] < uniform_perplexity / 3

    samples = tavae("generate", result["id"], "-n", 5, "--seed=0")["samples"]
    assert len(set(samples)) > 1
    tavae("export", result["id"], "exported")
    assert tavae("generate", "exported", "-n", 5, "--seed=0")["samples"] == samples

    assert [run["model"] for run in tavae("results")["runs"]] == ["bigram"]
    assert "Bigram model" in Path(tavae("report")["files"]["markdown"]).read_text()


def test_registered_family_resumes_exactly(tavae, train_command):
    expected = tavae(*train_command, "output=uninterrupted")
    run_directory = Path(tavae(*train_command, "train.checkpoint_every=10")["run_dir"])
    earlier_step, _ = list_checkpoint_steps(run_directory)
    max(run_directory.glob("checkpoints/*")).unlink()
    (run_directory / "result.json").unlink()

    resumed = tavae("resume", run_directory)
    assert resumed["resumed_from_step"] == earlier_step
    assert_same_model(resumed, expected, exact=True)


def test_registered_family_validates_its_own_settings(tavae, train_command):
    error = tavae.run_expecting_error(*train_command, "model.embeding_size=4")
    assert "Did you mean model.embedding_size?" in error
