"""The training plan, validation and evaluation of TA-VAE."""

from collections.abc import Callable, Mapping
from enum import IntEnum
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from tavae_dist.config.schema import RunConfig
from tavae_dist.data.bags import count_topic_words
from tavae_dist.data.batches import TrainingBatchSampler, select_evenly_spaced
from tavae_dist.data.corpus import Corpus, FloatArray, IntArray, Split
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.evaluation.divergence import DivergenceDetector
from tavae_dist.evaluation.likelihood import (
    SPLIT_PREFIXES,
    join_protocols,
    resolve_sample_count,
    select_evaluation_split,
    select_validation_split,
    sum_over_batches,
)
from tavae_dist.evaluation.objective import LIKELIHOOD_SAMPLE_COUNT, ObjectiveEvaluator
from tavae_dist.evaluation.result import EvaluationResult, ProgressCallback
from tavae_dist.evaluation.result_warnings import HIGH_PPL_ADVICE, collect_result_warnings
from tavae_dist.generation.codec import SubwordCodec, build_codec
from tavae_dist.metrics.perplexity import (
    PER_TOKEN_PROTOCOL,
    PROTOCOLS,
    compute_perplexities_from_sums,
    sum_likelihood_terms,
)
from tavae_dist.models.tavae.config import TavaeConfig
from tavae_dist.models.tavae.evaluation import (
    build_evaluation_jobs,
    collect_quality_warnings,
    estimate_mutual_information,
)
from tavae_dist.models.tavae.generation import TavaeTextGenerator
from tavae_dist.models.tavae.likelihood import sample_importance_weights
from tavae_dist.models.tavae.model import Tavae
from tavae_dist.nn.initialization import load_pretrained_embeddings, use_seed
from tavae_dist.nn.rng import BatchRng, derive_seed
from tavae_dist.nn.token_batch import TokenBatch
from tavae_dist.nn.transfer import copy_to_device
from tavae_dist.topics.guide import Guide
from tavae_dist.training.batching import (
    build_token_batch,
    load_token_arrays,
    select_sequence_length,
)
from tavae_dist.training.builders import (
    build_adam_group,
    limit_step_count,
    wrap_with_precision_and_fusion,
)
from tavae_dist.training.plan import (
    DeviceBatch,
    HostBatch,
    LossTerms,
    Phase,
    TrainingPlan,
    Update,
    ValidationResult,
)
from tavae_dist.training.schedules import compute_cyclical_weight, is_at_full_weight

_AUXILIARY_LOSS_SENTENCE_COUNT = 64  # validation sentences for the bow and discriminator terms
_CALIBRATION_SENTENCE_COUNT = 1024  # training sentences for the batch normalization statistics
_DECODER_KEY_PREFIX = "decoder_"  # of the subword arrays of a `HostBatch`
_MIN_COMPILED_STEPS = 50_000  # in a shorter run, torch.compile costs more time than it saves


class _RngStream(IntEnum):
    """A component of each seed, which makes the noise for these purposes independent."""

    TRAINING = 0
    LIKELIHOOD = 1
    VALIDATION = 2
    CALIBRATION = 3


class TavaeTask:
    """TA-VAE's implementation of `models.family.Task`.

    `guide.weights` has a fixed topic mixture for each training sentence, which supervises z_t. It
    has no rows if `model.guide=none`.
    """

    def __init__(
        self,
        config: RunConfig,
        corpus: Corpus,
        dist_context: DistributedContext,
        guide: Guide,
        language_model_directory: Path | None = None,
    ) -> None:
        self.config = config
        self.corpus = corpus
        self.dist_context = dist_context
        self.guide = guide
        model_config = config.model.downcast(TavaeConfig).resolve_topics(guide)
        with use_seed(config.seed):
            self.model = Tavae(
                model_config,
                corpus.vocabulary,
                corpus.max_sentence_length,
                language_model_directory,
            )
        load_pretrained_embeddings(self.model.embedding, corpus)
        word_tokenizer = Tokenizer.from_settings(config.data)
        self.codec = build_codec(self.model.decoder, corpus.vocabulary, word_tokenizer)
        self._train_sequences = self.codec.encode_split(corpus.splits["train"])  # decoder tokens
        if isinstance(self.codec, SubwordCodec):
            self._fit_pretrained_decoder(self.codec)
        self.model.to(dist_context.device)
        self.text_generator = TavaeTextGenerator(self.model, self.codec, guide.names)
        self.batch_sampler = TrainingBatchSampler(
            self._train_sequences,
            config.train.batch_size,
            config.seed,
            drop_last=config.train.drop_last,
        )
        # `ppl` includes the KL terms, so it can be huge for a model that trains without them.
        self._loss_metric = "ppl_reconstruction" if self.model.encoder else "ppl"
        self._divergence_detector = DivergenceDetector(
            corpus,
            self._loss_metric,
            lambda split: self.compute_perplexities(split, sample_count=1)[self._loss_metric],
            self.codec.compute_uniform_perplexity(corpus.splits["valid"]),
        )

    def _fit_pretrained_decoder(self, codec: SubwordCodec) -> None:
        mixtures = self.guide.weights if len(self.guide.weights) else None
        codec.fit_decoder(self._train_sequences, mixtures, self.guide.names)
        if self.model.candidate_sampler:
            self.model.candidate_sampler.sort_by_frequency(self._train_sequences.tokens)
        if self.model.topics:
            self.model.topics.set_subword_map(codec.map_tokens_to_words())
            if mixtures is not None:
                bags = count_topic_words(self.corpus.splits["train"], self.corpus.vocabulary)
                self.model.topics.initialize_word_logits((bags.T @ mixtures.astype(np.float64)).T)

    def build_plan(self) -> TrainingPlan:
        """Return one phase, each step of which is one Adam update on the loss of eq. 8.

        In each step, the trainer calls `_load_batch` on the host, and then `_compute_losses` on
        the device.
        """
        train_config, model_config = self.config.train, self.model.config
        steps_per_epoch = self.batch_sampler.steps_per_epoch
        step_count = limit_step_count(
            "train",
            train_config.epoch_count * steps_per_epoch,
            train_config,
            self.corpus.splits["train"],
        )

        # Cyclical KL annealing: the weight of both KL terms rises from 0 to 1 in each cycle.
        kl_schedule_args = (step_count, model_config.kl_cycles, model_config.kl_ramp)

        def get_kl_weight(step: int) -> float:
            return compute_cyclical_weight(step, *kl_schedule_args)

        load_batch = partial(self._load_batch, get_kl_weight)
        compute_losses = wrap_with_precision_and_fusion(
            self._compute_losses,
            train_config,
            self.dist_context,
            should_compile=step_count >= _MIN_COMPILED_STEPS,
        )
        optimizer_group = build_adam_group(
            self.model, train_config.learning_rate, train_config, step_count, model_config.cooldown
        )
        phase = Phase(
            name="train",
            step_count=step_count,
            updates=[Update("tavae", load_batch, compute_losses)],
            batch_size=self.batch_sampler.batch_size,
            validate=self._validate_model,
            validate_every=train_config.validate_every or steps_per_epoch,
            get_schedule_values=lambda step: {
                "kl_weight": get_kl_weight(step),
                "temperature": model_config.temperature,
            },
            # A sweep compares runs only at steps where the KL weight is 1.
            can_evaluate_objective_at=lambda completed_step_count: is_at_full_weight(
                completed_step_count, *kl_schedule_args
            ),
        )
        return TrainingPlan(
            model=self.model,
            inference_model=self.model,
            optimizer_groups={"tavae": optimizer_group},
            phases=[phase],
            keep_last=model_config.keep_last,
            micro_batch_count=train_config.accumulation,
        )

    def _load_batch(
        self, get_kl_weight: Callable[[int], float], step: int, micro_batch_index: int
    ) -> HostBatch:
        """Return this rank's rows of one micro-batch of `step`, and the seed of their noise."""
        split = self.corpus.splits["train"]
        global_indices = self.batch_sampler(step)
        micro_batch_indices = global_indices[self._micro_batch_rows[micro_batch_index]]
        indices = micro_batch_indices[self.dist_context.get_local_rows(len(micro_batch_indices))]
        sequence_length = select_sequence_length(split, global_indices, self.dist_context)
        arrays: dict[str, NDArray[Any]] = {"kl_weight": np.array(get_kl_weight(step), np.float32)}
        if self.text_generator.is_pretrained:
            sequences = self._train_sequences
            length = select_sequence_length(sequences, global_indices, self.dist_context)
            if self.dist_context.pads_batches:  # each pair of lengths would need its own CUDA graph
                length = sequence_length = max(length, sequence_length)
            length = min(length, self.model.max_sequence_length)  # within the model's context
            arrays |= load_token_arrays(sequences, indices, length, _DECODER_KEY_PREFIX)
        arrays |= load_token_arrays(split, indices, sequence_length)
        if len(self.guide.weights):
            arrays["guide_weights"] = self.guide.weights[indices].astype(np.float64)
        global_micro_batch_index = step * len(self._micro_batch_rows) + micro_batch_index
        return HostBatch(
            arrays, derive_seed((self.config.seed, _RngStream.TRAINING, global_micro_batch_index))
        )

    def _compute_losses(self, batch: DeviceBatch) -> LossTerms:
        """Return the loss terms of a micro-batch, weighted by its fraction of the batch."""
        dist_context, tensors = self.dist_context, batch.tensors
        micro_batch_size = len(self._micro_batch_rows[batch.micro_batch_index])
        rng = BatchRng(
            micro_batch_size,
            batch.torch_rng,
            dist_context.device,
            dist_context.get_local_rows(micro_batch_size),
            dist_context.all_reduce_sum,
            use_padded_layout=dist_context.pads_batches,
        )
        sentences = build_token_batch(tensors, dist_context)
        decoder_batch = None
        if self.text_generator.is_pretrained:
            decoder_batch = build_token_batch(tensors, dist_context, _DECODER_KEY_PREFIX)
        terms = self.model(
            sentences, rng, tensors["kl_weight"], tensors.get("guide_weights"), decoder_batch
        )
        if len(self._micro_batch_rows) == 1:
            return terms
        fraction = micro_batch_size / self.batch_sampler.batch_size
        return {name: term * fraction for name, term in terms.items()}

    @cached_property
    def _micro_batch_rows(self) -> list[IntArray]:
        """The rows of the global batch in each micro-batch.

        Batch normalization and the MMD need all their sentences in one forward pass, so they treat
        each micro-batch, across all ranks, as a separate batch.
        """
        rows = np.arange(self.batch_sampler.batch_size)
        return np.array_split(rows, self.config.train.accumulation)

    def _validate_model(self) -> ValidationResult:
        """Compute the validation perplexities. The weights with the lowest `ppl` are the best."""
        if self.model.topics:
            self._calibrate_batch_norms()
        sample_count = self.config.train.validation_samples
        split = select_validation_split(
            self.corpus, self.config.train, sample_count * self.codec.token_count
        )
        metrics = self.compute_perplexities(split, sample_count)
        if not np.isfinite(list(metrics.values())).all():
            return ValidationResult(metrics)  # the trainer raises DivergedError
        warning = self._divergence_detector.describe_divergence(metrics[self._loss_metric])
        if not self.dist_context.is_rank_zero:
            return ValidationResult(metrics, score=metrics["ppl"])

        indices = select_evenly_spaced(len(split), _AUXILIARY_LOSS_SENTENCE_COUNT)
        batch, rng = self._build_unsharded_batch(split, indices, _RngStream.VALIDATION)
        terms = self.model(batch, rng, 1.0, None, self._build_decoder_batch(split, indices))
        metrics |= {name: float(terms[name]) for name in ("bow", "discriminator") if name in terms}
        return ValidationResult(metrics, self.generate_preview(), metrics["ppl"], warning)

    def _calibrate_batch_norms(self) -> None:
        split = self.corpus.splits["train"]
        indices = np.random.default_rng(0).permutation(len(split))[:_CALIBRATION_SENTENCE_COUNT]
        batch, rng = self._build_unsharded_batch(split, indices, _RngStream.CALIBRATION)
        guide_weights = None
        if len(self.guide.weights):
            guide_weights = copy_to_device(
                self.guide.weights[indices], self.dist_context.device, torch.float64
            )
        self.model.calibrate_batch_norms(batch, rng, guide_weights)

    def _build_unsharded_batch(
        self, split: Split, indices: IntArray, rng_stream: _RngStream
    ) -> tuple[TokenBatch, BatchRng]:
        """Return a batch whose rows are all on this rank, and its noise source."""
        device = self.dist_context.device
        batch = TokenBatch.from_padded_array(split.to_padded_array(indices), device)
        return batch, BatchRng(len(batch), (self.config.seed, rng_stream), device)

    def _build_decoder_batch(self, split: Split, indices: IntArray) -> TokenBatch | None:
        """Return the subwords of these sentences, or None if the decoder's tokens are words."""
        if not self.text_generator.is_pretrained:
            return None
        sequences = self.codec.encode_split(split.take(indices))
        padded_tokens = sequences.to_padded_array(np.arange(len(sequences)))
        return TokenBatch.from_padded_array(padded_tokens, self.dist_context.device)

    def evaluate(self, on_progress: ProgressCallback) -> EvaluationResult:
        evaluation = EvaluationResult()
        for split_name, prefix in SPLIT_PREFIXES.items():
            split, split_description = select_evaluation_split(split_name, self.corpus, self.config)
            sample_count = resolve_sample_count(split, self.corpus, self.config)
            metrics = self.compute_perplexities(
                split, sample_count, partial(on_progress, split_name)
            )
            for name, value in metrics.items():
                protocol = self._describe_protocol(name, sample_count)
                evaluation.add_metric(
                    prefix + name, value, join_protocols(protocol, split, split_description)
                )
        self._divergence_detector.raise_if_diverged(
            evaluation.metrics[f"valid_{self._loss_metric}"]
        )
        if self._has_full_kl_weight and self.model.encoder:
            self._divergence_detector.raise_if_kl_diverged(evaluation.metrics["valid_ppl"])
        jobs = build_evaluation_jobs(self.text_generator, self.corpus, self.config.eval.sentences)
        evaluation.run_jobs(jobs, self.dist_context, on_progress)
        evaluation.details["warnings"] = [
            *collect_result_warnings(
                evaluation,
                self.corpus,
                self._explain_high_ppl(evaluation.metrics),
                self._divergence_detector.uniform_perplexity,
            ),
            *self.guide.warnings,
            *collect_quality_warnings(evaluation, len(self.corpus.splits["train"])),
        ]
        return evaluation

    @property
    def _has_full_kl_weight(self) -> bool:
        config = self.model.config
        return config.lambda_s >= 1 and (not self.model.topics or config.lambda_t >= 1)

    def _explain_high_ppl(self, metrics: Mapping[str, float]) -> str:
        """Return the advice to give if `ppl` is worse than that of a uniform guess."""
        if metrics["ppl"] < 2 * metrics[self._loss_metric]:  # the KL terms are not the cause
            return HIGH_PPL_ADVICE
        if not self._has_full_kl_weight:
            return "That is expected if model.lambda_s or model.lambda_t is near 0."
        return "The KL terms are large: lower train.learning_rate, or train for more steps."

    def evaluate_objective(self) -> EvaluationResult:
        uses_labels = self.model.config.guide == "labels"
        evaluator = ObjectiveEvaluator(
            self.text_generator, self.corpus, self.config.objective, uses_labels
        )
        metrics = self.compute_perplexities(evaluator.validation_subset, LIKELIHOOD_SAMPLE_COUNT)
        self._divergence_detector.raise_if_diverged(metrics[self._loss_metric])
        ppl = metrics["ppl"]

        def compute_objective() -> EvaluationResult:
            if not self.model.encoder:
                return evaluator(ppl)
            mutual_information = estimate_mutual_information(
                self.text_generator, evaluator.validation_subset
            )
            return evaluator(ppl, mutual_information["s"])

        return self.dist_context.run_on_rank_zero_and_broadcast(compute_objective)

    def generate_preview(self) -> dict[str, list[str]]:
        return self.text_generator.generate_preview(self.config.seed)

    def compute_perplexities(
        self,
        split: Split,
        sample_count: int,
        on_progress: Callable[[float], None] = lambda fraction: None,
    ) -> dict[str, float]:
        """Return the perplexities and KL terms, from `sample_count` latent samples per sentence.

        All ranks must call this together.
        """

        def sum_batch_terms(batch_index: int, indices: IntArray) -> FloatArray:
            batch = TokenBatch.from_padded_array(
                split.to_padded_array(indices), self.dist_context.device
            )
            seed = (self.config.seed, _RngStream.LIKELIHOOD, batch_index)
            decoder_batch = self._build_decoder_batch(split, indices)
            terms = sample_importance_weights(self.model, batch, sample_count, seed, decoder_batch)
            return sum_likelihood_terms(**{name: x.cpu().numpy() for name, x in terms.items()})

        sums = sum_over_batches(split, self.dist_context, sum_batch_terms, on_progress)
        token_count = len(split.tokens) + len(split)  # including END
        metrics = compute_perplexities_from_sums(sums, len(split), token_count)
        if not self.model.encoder:
            return {"ppl": metrics["ppl"]}
        if not self.model.topics:
            del metrics["kl_t"]
        return metrics

    def _describe_protocol(self, metric_name: str, sample_count: int) -> str:
        """Return the stored description of how `compute_perplexities` computed a metric."""
        if not self.model.encoder:
            return f"exact, {PER_TOKEN_PROTOCOL}"
        protocol = f"{PROTOCOLS[metric_name]}; {sample_count} samples a sentence"
        prior_fraction = self.model.config.prior_proposals
        if metric_name == "ppl" and self.model.topics and prior_fraction:
            protocol += f", a share {prior_fraction:g} of them with z_t from its prior"
        return protocol
