"""The CTERM-GAN model and its losses (section 3.1).

The generator G produces a sentence for a condition. The syntax discriminator D^S classifies a
sentence as real or generated, and the semantic discriminator D^T classifies whether it matches a
condition. A condition is passed as a *mixture*: `topic_count` non-negative weights that sum to 1,
over LDA topics or over labels. `ConditionLayer` maps it to the paper's c.

The discriminators return logits, so -log D is softplus(-logit), and -log(1 - D) is softplus(logit).

Each loss method returns "loss" and its terms, as scalars whose sum over the ranks and micro-batches
is the mean over the global batch. In shapes, `batch_size` counts the local sentences.
"""

from dataclasses import dataclass
from pathlib import Path

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from tavae_dist.models.ctermgan.config import CtermganConfig
from tavae_dist.models.ctermgan.discriminators import ConvEncoder, SemanticDiscriminator
from tavae_dist.models.ctermgan.generator import Generator, RecurrentGenerator
from tavae_dist.models.ctermgan.pretrained_generator import PretrainedGenerator
from tavae_dist.nn.gumbel_softmax import GumbelSoftmaxSample
from tavae_dist.nn.rng import BatchRng
from tavae_dist.nn.token_batch import TokenBatch
from tavae_dist.topics.conditions import Conditions
from tavae_dist.training.plan import LossTerms


@dataclass(frozen=True)
class RealBatch:
    """The local training sentences x_r, with the conditions and token count of the global batch."""

    sentences: TokenBatch
    rng: BatchRng
    global_mixtures: Tensor  # (global_batch_size, topic_count)
    global_has_condition: Tensor  # (global_batch_size,): false if a sentence lacks its label
    global_token_count: int | Tensor

    @property
    def mixtures(self) -> Tensor:
        """The local sentences' mixtures, (batch_size, topic_count)."""
        return self.global_mixtures[self.rng.local_rows]

    @property
    def has_condition(self) -> Tensor:
        """The local rows of `global_has_condition`, (batch_size,)."""
        return self.global_has_condition[self.rng.local_rows]

    def reduce_losses(self, losses: Tensor) -> Tensor:
        """Return the contribution of `losses`, one for each local sentence, to the global mean."""
        return losses.sum() / self.rng.global_batch_size


class Discriminators(nn.Module):
    """D^S and, for a conditional model, D^T. One optimizer updates both."""

    def __init__(
        self, config: CtermganConfig, vocabulary_size: int, conditions: Conditions
    ) -> None:
        super().__init__()
        self.syntax = ConvEncoder(vocabulary_size, config.discriminator_size, output_size=1)
        self.semantic = None
        if config.condition != "none":
            self.semantic = SemanticDiscriminator(
                vocabulary_size, config.discriminator_size, conditions
            )


def build_generator(
    config: CtermganConfig,
    vocabulary_size: int,
    conditions: Conditions,
    max_length: int,
    language_model_directory: Path | None = None,
) -> Generator:
    if language_model_directory:
        return PretrainedGenerator(config, conditions, language_model_directory)
    return RecurrentGenerator(config, vocabulary_size, conditions, max_length)


class Ctermgan(nn.Module):
    """The generator and the discriminators, which embed the generator's tokens."""

    def __init__(self, generator: Generator, conditions: Conditions) -> None:
        super().__init__()
        self.config = generator.config
        self.generator = generator
        self.discriminators = Discriminators(self.config, generator.output.out_features, conditions)

    def compute_likelihood_loss(self, real_batch: RealBatch) -> LossTerms:
        """Return the pretraining loss of G: the negative log-likelihood per token."""
        nll = self.generator.compute_nll(real_batch.sentences, real_batch.mixtures, real_batch.rng)
        return {"loss": nll.sum() / real_batch.global_token_count}

    def compute_semantic_pretraining_loss(self, real_batch: RealBatch) -> LossTerms:
        """Return the pretraining loss of D^T, which uses only real sentences."""
        matched_loss, mismatched_loss = self._compute_real_pair_losses(real_batch)
        return {
            "loss": matched_loss + mismatched_loss,
            "matched": matched_loss,
            "mismatched": mismatched_loss,
        }

    def compute_generator_loss(
        self, real_batch: RealBatch, inverse_temperature: float | Tensor
    ) -> LossTerms:
        """Return the non-saturating loss l_G, on sentences G(c) for `real_batch`'s conditions.

            syntax   = -log D^S(G(c))
            semantic = -log D^T(G(c), c)
            loss     = syntax_weight * syntax + beta * semantic + likelihood_weight * nll

        The paper's loss has syntax_weight = 1 and likelihood_weight = 0.
        """
        config, discriminators = self.config, self.discriminators
        fake_sentences, soft_tokens = self.generate_fake_batch(real_batch, inverse_temperature)

        syntax_logits = discriminators.syntax(fake_sentences, soft_tokens)  # (batch_size, 1)
        terms = {"syntax": real_batch.reduce_losses(F.softplus(-syntax_logits))}
        loss = config.syntax_weight * terms["syntax"]

        if discriminators.semantic:
            # (batch_size,): each sentence against the condition that it was generated for
            semantic_logits = discriminators.semantic(
                fake_sentences, real_batch.mixtures, soft_tokens
            ).diagonal()
            terms["semantic"] = real_batch.reduce_losses(
                F.softplus(-semantic_logits) * real_batch.has_condition
            )
            loss = loss + config.beta * terms["semantic"]

        if config.likelihood_weight:
            terms["nll"] = self.compute_likelihood_loss(real_batch)["loss"]
            loss = loss + config.likelihood_weight * terms["nll"]
        return {"loss": loss, **terms}

    def compute_discriminator_loss(
        self, real_batch: RealBatch, inverse_temperature: float | Tensor
    ) -> LossTerms:
        """Return the loss -l_D of both discriminators, for real sentences x_r with conditions c.

            syntax   = -log D^S(x_r) - log(1 - D^S(G(c)))
            semantic = -log D^T(x_r, c) - fake_share * log(1 - D^T(G(c), c))
                       - (1 - fake_share) * log(1 - D^T(x_r, c'))
            loss     = syntax + beta * semantic

        c' is a different condition from the batch. The paper's loss has fake_share = 1.
        """
        config, discriminators = self.config, self.discriminators
        with torch.no_grad():
            fake_sentences, soft_tokens = self.generate_fake_batch(real_batch, inverse_temperature)

        syntax_fake_loss = real_batch.reduce_losses(
            F.softplus(discriminators.syntax(fake_sentences, soft_tokens))
        )
        syntax_real_loss = real_batch.reduce_losses(
            F.softplus(-discriminators.syntax(real_batch.sentences))
        )
        syntax_loss = syntax_fake_loss + syntax_real_loss
        if not discriminators.semantic:
            return {"loss": syntax_loss, "syntax": syntax_loss}

        pair_logits = discriminators.semantic(fake_sentences, real_batch.mixtures, soft_tokens)
        semantic_logits = pair_logits.diagonal().contiguous()  # for the vectorized softplus kernel
        semantic_fake_loss = real_batch.reduce_losses(
            F.softplus(semantic_logits) * real_batch.has_condition
        )
        matched_loss, mismatched_loss = self._compute_real_pair_losses(real_batch)
        semantic_loss = (
            matched_loss
            + config.fake_share * semantic_fake_loss
            + (1 - config.fake_share) * mismatched_loss
        )
        return {
            "loss": syntax_loss + config.beta * semantic_loss,
            "syntax": syntax_loss,
            "semantic": semantic_loss,
        }

    def generate_fake_batch(
        self, real_batch: RealBatch, inverse_temperature: float | Tensor
    ) -> tuple[TokenBatch, GumbelSoftmaxSample]:
        """Return G(c) for each condition of `real_batch`, and its Gumbel-softmax sample."""
        return self.generator.sample_gumbel_softmax(
            real_batch.mixtures, real_batch.rng, inverse_temperature
        )

    def _compute_real_pair_losses(self, real_batch: RealBatch) -> tuple[Tensor, Tensor]:
        """Return -log D^T(x_r, c) and -log(1 - D^T(x_r, c')).

        The second is averaged over all conditions c' of the global batch that differ from c.
        """
        assert self.discriminators.semantic
        # (batch_size, global_batch_size)
        logits = self.discriminators.semantic(real_batch.sentences, real_batch.global_mixtures)
        matched_logits = logits.diagonal(real_batch.rng.local_rows.start)
        matched_loss = F.softplus(-matched_logits) * real_batch.has_condition
        is_mismatch = (real_batch.mixtures[:, None] != real_batch.global_mixtures).any(2)
        is_mismatch = (
            is_mismatch & real_batch.has_condition[:, None] & real_batch.global_has_condition
        )
        mismatched_loss = (F.softplus(logits) * is_mismatch).sum(1) / is_mismatch.sum(1).clamp_min(
            1
        )
        return real_batch.reduce_losses(matched_loss), real_batch.reduce_losses(mismatched_loss)
