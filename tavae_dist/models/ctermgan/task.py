"""The training plan, validation and evaluation of CTERM-GAN."""

import math
from collections.abc import Callable
from enum import IntEnum
from functools import cached_property, partial
from pathlib import Path

import numpy as np
from torch import Tensor

from tavae_dist.config.schema import RunConfig
from tavae_dist.data.batches import TrainingBatchSampler
from tavae_dist.data.corpus import Corpus, Split
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.distributed.context import DistributedContext
from tavae_dist.evaluation.divergence import DivergenceDetector
from tavae_dist.evaluation.likelihood import (
    SPLIT_PREFIXES,
    join_protocols,
    resolve_sample_count,
    select_evaluation_split,
    select_validation_split,
)
from tavae_dist.evaluation.objective import LIKELIHOOD_SAMPLE_COUNT, ObjectiveEvaluator
from tavae_dist.evaluation.result import EvaluationJob, EvaluationResult, ProgressCallback
from tavae_dist.evaluation.result_warnings import collect_result_warnings
from tavae_dist.evaluation.sample_evaluator import SampleEvaluator
from tavae_dist.evaluation.sample_jobs import build_sample_jobs
from tavae_dist.evaluation.steering import SteeringEvaluator
from tavae_dist.generation.codec import SubwordCodec
from tavae_dist.models.ctermgan.condition_provider import ConditionProvider
from tavae_dist.models.ctermgan.config import CtermganConfig
from tavae_dist.models.ctermgan.evaluation import (
    Perplexity,
    compute_perplexities,
    compute_semantic_auc,
)
from tavae_dist.models.ctermgan.generation import CtermganTextGenerator
from tavae_dist.models.ctermgan.generator import Generator, RecurrentGenerator
from tavae_dist.models.ctermgan.model import Ctermgan, RealBatch, build_generator
from tavae_dist.models.ctermgan.pretrained_generator import PretrainedGenerator
from tavae_dist.models.ctermgan.temperature import select_temperature
from tavae_dist.nn.initialization import load_pretrained_embeddings, use_seed
from tavae_dist.nn.rng import BatchRng, derive_seed
from tavae_dist.topics.conditions import Conditions
from tavae_dist.training.batching import (
    build_token_batch,
    count_tokens,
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
    LossFunction,
    LossTerms,
    OptimizerGroup,
    Phase,
    TrainingPlan,
    Update,
    ValidationResult,
)
from tavae_dist.training.schedules import compute_exponential_growth

# The validations in each phase, unless train.validate_every is set. The adversarial phase has more,
# because the generator can collapse at any step.
_VALIDATION_COUNTS = {"generator": 4, "semantic": 4, "adversarial": 8}
# In a shorter phase, torch.compile costs more time than it saves.
_MIN_COMPILED_STEPS = 5000
_MIN_COMPILED_ROUNDS = 500
# The duration of one update, relative to a maximum-likelihood step. For time estimates.
_SEMANTIC_RELATIVE_DURATION = 0.15
_ADVERSARIAL_RELATIVE_DURATION = 1.5
# Validation omits the metrics for 2-grams, 3-grams and 5-grams.
_UNLOGGED_METRIC_SUFFIXES = ("_2", "_3", "_5")

_PhaseAndGroups = tuple[Phase, dict[str, OptimizerGroup]]


class _RngStream(IntEnum):
    """A component of each seed, which gives each phase independent batches and noise."""

    GENERATOR = 0
    SEMANTIC = 1
    ADVERSARIAL = 2


class CtermganTask:
    """CTERM-GAN's implementation of `models.family.Task`."""

    def __init__(
        self,
        config: RunConfig,
        corpus: Corpus,
        dist_context: DistributedContext,
        conditions: Conditions,
        language_model_directory: Path | None = None,
    ) -> None:
        self.config = config
        self.corpus = corpus
        self.dist_context = dist_context
        model_config = config.model.downcast(CtermganConfig)
        with use_seed(config.seed):
            generator = build_generator(
                model_config,
                len(corpus.vocabulary),
                conditions,
                corpus.max_sentence_length,
                language_model_directory,
            )
            self.model = Ctermgan(generator, conditions)
        self.condition_provider = ConditionProvider(corpus, conditions)
        self.text_generator = CtermganTextGenerator(
            generator, corpus.vocabulary, Tokenizer.from_settings(config.data), conditions
        )
        codec = self.text_generator.codec
        self._train_sequences = codec.encode_split(corpus.splits["train"])  # the generator's tokens
        self._initialize_generator(generator)
        self.model.to(dist_context.device)
        self.batch_samplers: dict[_RngStream, TrainingBatchSampler] = {}
        for rng_stream in _RngStream:
            # The discriminators need a representative distribution of lengths in each batch.
            group_by_length = rng_stream == _RngStream.GENERATOR
            self.batch_samplers[rng_stream] = TrainingBatchSampler(
                self._train_sequences,
                config.train.batch_size,
                config.seed,
                group_by_length,
                rng_stream,
                config.train.drop_last,
            )
        self._steps_per_epoch = self.batch_samplers[_RngStream.GENERATOR].steps_per_epoch
        self._batch_size = self.batch_samplers[_RngStream.GENERATOR].batch_size
        self._divergence_detector = DivergenceDetector(
            corpus,
            "ppl_conditional",
            self._compute_conditional_perplexity,
            codec.compute_uniform_perplexity(corpus.splits["valid"]),
        )
        # Outside of validation, the weights may be from either phase that trains the generator.
        self._learning_rate_keys = "train.learning_rate"
        if model_config.rounds:
            self._learning_rate_keys += " or model.generator_learning_rate"

    def _initialize_generator(self, generator: Generator) -> None:
        if isinstance(generator, RecurrentGenerator):
            load_pretrained_embeddings(generator.embedding, self.corpus)
            return
        codec, sequences = self.text_generator.codec, self._train_sequences
        assert isinstance(generator, PretrainedGenerator)
        assert isinstance(codec, SubwordCodec)
        mixtures = None
        if generator.topic_count:
            mixtures = self.condition_provider.get_mixtures("train", np.arange(len(sequences)))
        codec.fit_decoder(sequences, mixtures, self.text_generator.topic_names)
        if generator.candidate_sampler:
            generator.candidate_sampler.sort_by_frequency(sequences.tokens)

    def build_plan(self) -> TrainingPlan:
        """Return up to three phases (section 4), each with new optimizers.

        1. "generator" pretrains G by maximum likelihood.
        2. "semantic" pretrains D^T on real sentences.
        3. "adversarial" alternates between updates of G and updates of D^S and D^T.

        In each update, the trainer calls `load_batch` on the host, and then `compute_losses` on
        the device.
        """
        phases_with_groups = [self._build_generator_phase()]
        if self.model.discriminators.semantic and self.model.config.semantic_epochs:
            phases_with_groups.append(self._build_semantic_phase())
        if self.model.config.rounds:
            phases_with_groups.append(self._build_adversarial_phase())
        return TrainingPlan(
            model=self.model,
            inference_model=self.model.generator,
            optimizer_groups={
                name: group for _, groups in phases_with_groups for name, group in groups.items()
            },
            phases=[phase for phase, _ in phases_with_groups],
            micro_batch_count=self.config.train.accumulation,
        )

    def _build_generator_phase(self) -> _PhaseAndGroups:
        train_config = self.config.train
        step_count = self._limit_step_count(
            "generator", train_config.epoch_count * self._steps_per_epoch
        )
        optimizer_group = self._build_generator_group(train_config.learning_rate, step_count)

        def compute_losses(batch: DeviceBatch) -> LossTerms:
            return self.model.compute_likelihood_loss(self._build_real_batch(batch))

        is_compiled = step_count >= _MIN_COMPILED_STEPS
        update = Update(
            "likelihood",
            partial(self._load_batch, _RngStream.GENERATOR),
            wrap_with_precision_and_fusion(
                compute_losses, train_config, self.dist_context, is_compiled
            ),
        )
        phase = Phase(
            name="generator",
            step_count=step_count,
            updates=[update],
            batch_size=self._batch_size,
            validate=partial(self._validate_generator, "train.learning_rate"),
            validate_every=self._get_validation_interval("generator", step_count),
            is_cached_pretraining=True,
            can_evaluate_objective_at=lambda completed_step_count: True,
        )
        return phase, {"likelihood": optimizer_group}

    def _build_semantic_phase(self) -> _PhaseAndGroups:
        train_config, model_config = self.config.train, self.model.config
        step_count = self._limit_step_count(
            "semantic", model_config.semantic_epoch_count * self._steps_per_epoch
        )
        discriminator = self.model.discriminators.semantic
        assert discriminator
        optimizer_group = build_adam_group(
            discriminator, model_config.semantic_learning_rate, train_config
        )

        def compute_losses(batch: DeviceBatch) -> LossTerms:
            return self.model.compute_semantic_pretraining_loss(self._build_real_batch(batch))

        update = Update(
            "semantic",
            partial(self._load_batch, _RngStream.SEMANTIC),
            wrap_with_precision_and_fusion(
                compute_losses, train_config, self.dist_context, should_compile=False
            ),
        )
        phase = Phase(
            name="semantic",
            step_count=step_count,
            updates=[update],
            batch_size=self._batch_size,
            validate=lambda: ValidationResult(self._compute_semantic_auc("valid")),
            validate_every=self._get_validation_interval("semantic", step_count),
            is_cached_pretraining=True,
            relative_step_duration=_SEMANTIC_RELATIVE_DURATION,
        )
        return phase, {"semantic": optimizer_group}

    def _build_adversarial_phase(self) -> _PhaseAndGroups:
        """Build the phase whose steps are *rounds* of several updates, each on a new batch."""
        model, train_config, model_config = self.model, self.config.train, self.model.config
        round_count = self._limit_step_count("adversarial", model_config.rounds)
        optimizer_groups = {
            "generator": self._build_generator_group(
                model_config.generator_learning_rate, round_count
            ),
            "discriminators": build_adam_group(
                model.discriminators, model_config.discriminator_learning_rate, train_config
            ),
        }
        update_order = ["generator"] * model_config.generator_updates
        update_order += ["discriminators"] * model_config.discriminator_updates

        def get_inverse_temperature(step: int) -> float:
            """Return 1 / T of eq. 4, which grows exponentially from 1 to its configured value."""
            return compute_exponential_growth(step, round_count, model_config.inverse_temperature)

        def load_batch(update_index: int, step: int, micro_batch_index: int) -> HostBatch:
            batch = self._load_batch(
                _RngStream.ADVERSARIAL, step, micro_batch_index, update_index, len(update_order)
            )
            inverse_temperature = np.array(get_inverse_temperature(step))
            return HostBatch(
                {**batch.arrays, "inverse_temperature": inverse_temperature}, batch.seed
            )

        def build_loss_function(
            compute_model_loss: Callable[[RealBatch, float | Tensor], LossTerms],
        ) -> LossFunction:
            def compute_losses(batch: DeviceBatch) -> LossTerms:
                real_batch = self._build_real_batch(batch)
                inverse_temperature = batch.tensors["inverse_temperature"]
                if self.dist_context.pads_batches:
                    return compute_model_loss(real_batch, inverse_temperature)
                # A float permits the sparse Gumbel-softmax. Its shapes depend on the temperature,
                # so a CUDA graph cannot use it.
                return compute_model_loss(real_batch, float(inverse_temperature))

            is_compiled = round_count >= _MIN_COMPILED_ROUNDS
            return wrap_with_precision_and_fusion(
                compute_losses, train_config, self.dist_context, is_compiled
            )

        # The updates of a group use the same function object, so that they share CUDA graphs.
        loss_functions = {
            "generator": build_loss_function(model.compute_generator_loss),
            "discriminators": build_loss_function(model.compute_discriminator_loss),
        }
        updates = [
            Update(group_name, partial(load_batch, update_index), loss_functions[group_name])
            for update_index, group_name in enumerate(update_order)
        ]
        phase = Phase(
            name="adversarial",
            step_count=round_count,
            updates=updates,
            batch_size=self._batch_size,
            validate=partial(self._validate_generator, "model.generator_learning_rate"),
            validate_every=self._get_validation_interval("adversarial", round_count),
            get_schedule_values=lambda step: {"inverse_temperature": get_inverse_temperature(step)},
            can_evaluate_objective_at=lambda completed_step_count: True,
            relative_step_duration=_ADVERSARIAL_RELATIVE_DURATION * len(updates),
        )
        return phase, optimizer_groups

    def _limit_step_count(self, phase_name: str, step_count: int) -> int:
        return limit_step_count(
            phase_name, step_count, self.config.train, self.corpus.splits["train"]
        )

    def _get_validation_interval(self, phase_name: str, step_count: int) -> int:
        default_interval = math.ceil(step_count / _VALIDATION_COUNTS[phase_name])
        return self.config.train.validate_every or default_interval

    def _build_generator_group(self, learning_rate: float, step_count: int) -> OptimizerGroup:
        """Return an optimizer for G whose learning rate decays as `model.cooldown` specifies."""
        model = self.model
        return build_adam_group(
            model.generator, learning_rate, self.config.train, step_count, model.config.cooldown
        )

    def _load_batch(
        self,
        rng_stream: _RngStream,
        step: int,
        micro_batch_index: int,
        update_index: int = 0,
        updates_per_step: int = 1,
    ) -> HostBatch:
        """Return the local sentences of one update, with the conditions of its global batch."""
        split = self._train_sequences
        global_indices = self.batch_samplers[rng_stream](step * updates_per_step + update_index)
        local_indices = global_indices[self._get_local_rows(micro_batch_index)]
        if rng_stream == _RngStream.ADVERSARIAL and self.dist_context.pads_batches:
            # Pad to `max_sequence_length`, as generated batches are, so that each optimizer group
            # needs only one CUDA graph.
            sequence_length = self.model.generator.max_sequence_length
        else:
            sequence_length = select_sequence_length(split, global_indices, self.dist_context)
            if self.text_generator.is_pretrained:  # stay within the model's context
                sequence_length = min(sequence_length, self.model.generator.max_sequence_length)
        mixtures = self.condition_provider.get_mixtures("train", global_indices)
        arrays = {
            **load_token_arrays(split, local_indices, sequence_length),
            "mixtures": mixtures.astype(np.float32),
            "has_condition": self.condition_provider.has_condition("train", global_indices),
            "token_count": np.array(count_tokens(split, global_indices).sum()),
        }
        return HostBatch(arrays, derive_seed((self.config.seed, rng_stream, step, update_index)))

    def _build_real_batch(self, batch: DeviceBatch) -> RealBatch:
        dist_context, tensors = self.dist_context, batch.tensors
        rng = BatchRng(
            self._batch_size,
            batch.torch_rng,
            dist_context.device,
            self._get_local_rows(batch.micro_batch_index),
            use_padded_layout=dist_context.pads_batches,
        )
        return RealBatch(
            sentences=build_token_batch(tensors, dist_context),
            rng=rng,
            global_mixtures=tensors["mixtures"],
            global_has_condition=tensors["has_condition"],
            global_token_count=tensors["token_count"],
        )

    def _get_local_rows(self, micro_batch_index: int) -> slice:
        """Return this rank's slice of the global batch for `micro_batch_index`."""
        return self.dist_context.get_local_rows(
            self._batch_size, micro_batch_index, self.config.train.accumulation
        )

    def _validate_generator(self, learning_rate_key: str) -> ValidationResult:
        """Select and store the sampling temperature, and compute the selection score.

        Diverged or collapsed weights get no score. `learning_rate_key` is this phase's setting.
        """
        token_count = self.text_generator.codec.token_count
        split = select_validation_split(self.corpus, self.config.train, token_count)
        perplexity = self._compute_conditional_perplexity(split)
        divergence = self._divergence_detector.describe_divergence(perplexity, learning_rate_key)
        metrics = {"ppl_conditional": perplexity}
        selection = self.dist_context.run_on_rank_zero_and_broadcast(
            lambda: select_temperature(self._validation_evaluator, self.model.config)
        )
        self.model.generator.temperature.fill_(selection.result.temperature)
        metrics["temperature"] = selection.result.temperature
        for name, value in selection.result.metrics.items():
            if not name.endswith(_UNLOGGED_METRIC_SUFFIXES):
                metrics[name] = value
        if divergence or selection.selection_score is None:
            warning = divergence or selection.warning
            return ValidationResult(metrics, self.generate_preview(), warning=warning)
        metrics["merit"] = selection.selection_score
        return ValidationResult(metrics, self.generate_preview(), score=-selection.selection_score)

    @cached_property
    def _validation_evaluator(self) -> SampleEvaluator:
        conditions = self.condition_provider.conditions
        sample_count = self.config.train.validation_samples
        return SampleEvaluator(self.text_generator, self.corpus, conditions, "valid", sample_count)

    def evaluate(self, on_progress: ProgressCallback) -> EvaluationResult:
        evaluation = EvaluationResult()
        for split_name, prefix in SPLIT_PREFIXES.items():
            split, split_description = select_evaluation_split(split_name, self.corpus, self.config)
            prior_mixture_count = resolve_sample_count(split, self.corpus, self.config)
            perplexities = self._compute_perplexities(
                split, prior_mixture_count, partial(on_progress, split_name)
            )
            for name, (value, protocol) in perplexities.items():
                evaluation.add_metric(
                    prefix + name, value, join_protocols(protocol, split, split_description)
                )
            for name, value in self._compute_semantic_auc(split_name).items():
                protocol = f"matched against mismatched {split_name} pairs, at the end of training"
                evaluation.add_metric(prefix + name, value, protocol)
        self._divergence_detector.raise_if_diverged(
            evaluation.metrics["valid_ppl_conditional"], self._learning_rate_keys
        )

        conditions = self.condition_provider.conditions
        if conditions.coherence:  # model.topics=auto
            scores = ", ".join(
                f"{topic_count}: {c_v:.3f}" for topic_count, c_v in conditions.coherence.items()
            )
            evaluation.add_metric(
                "lda_topics", conditions.topic_count, f"the best by C_v of {scores}"
            )

        sample_evaluator = SampleEvaluator(
            self.text_generator, self.corpus, conditions, "test", self.config.eval.sentences
        )
        jobs: list[EvaluationJob] = [
            *build_sample_jobs(sample_evaluator, self.dist_context.device),
            SteeringEvaluator(sample_evaluator, self.dist_context.device),
        ]
        evaluation.run_jobs(jobs, self.dist_context, on_progress)
        evaluation.details["warnings"] = collect_result_warnings(
            evaluation, self.corpus, uniform_perplexity=self._divergence_detector.uniform_perplexity
        )
        return evaluation

    def evaluate_objective(self) -> EvaluationResult:
        uses_labels = self.condition_provider.uses_labels
        evaluator = ObjectiveEvaluator(
            self.text_generator, self.corpus, self.config.objective, uses_labels
        )
        perplexities = self._compute_perplexities(
            evaluator.validation_subset, LIKELIHOOD_SAMPLE_COUNT
        )
        self._divergence_detector.raise_if_diverged(
            perplexities["ppl_conditional"].value, self._learning_rate_keys
        )
        ppl = perplexities["ppl"].value
        return self.dist_context.run_on_rank_zero_and_broadcast(lambda: evaluator(ppl))

    def generate_preview(self) -> dict[str, list[str]]:
        return self.text_generator.generate_preview(self.config.seed)

    def _compute_perplexities(
        self,
        split: Split,
        prior_mixture_count: int,
        on_progress: Callable[[float], None] = lambda fraction: None,
    ) -> dict[str, Perplexity]:
        return compute_perplexities(
            self.text_generator,
            self.condition_provider,
            split,
            self.dist_context,
            prior_mixture_count,
            on_progress,
        )

    def _compute_conditional_perplexity(self, split: Split) -> float:
        perplexities = self._compute_perplexities(split, prior_mixture_count=0)
        return float(perplexities["ppl_conditional"].value)

    def _compute_semantic_auc(self, split_name: str) -> dict[str, float]:
        """Return the AUC of D^T, or an empty dict if the model has none or does not train it."""
        discriminator = self.model.discriminators.semantic
        is_trained = self.model.config.semantic_epochs or self.model.config.rounds
        if not (discriminator and is_trained):
            return {}
        return compute_semantic_auc(
            discriminator, self.text_generator, self.condition_provider, split_name
        )
