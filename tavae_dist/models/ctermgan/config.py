"""The `model.*` settings of CTERM-GAN. configs/model/ctermgan.yaml documents them."""

from typing import Annotated, ClassVar, Literal

from pydantic import Field, NonNegativeFloat, NonNegativeInt, PositiveFloat, PositiveInt

from tavae_dist.config.decoder import DecoderConfig
from tavae_dist.config.epochs import EpochRule
from tavae_dist.config.schema import (
    AtLeastTwo,
    ConfigSection,
    Dropout,
    Fraction,
    Temperature,
)


class AdversarialConfig(ConfigSection):
    """The settings of the adversarial phase. Runs that differ only in these share pretraining."""

    rounds: NonNegativeInt
    generator_updates: PositiveInt
    discriminator_updates: PositiveInt
    generator_learning_rate: PositiveFloat
    discriminator_learning_rate: PositiveFloat
    beta: NonNegativeFloat
    inverse_temperature: Temperature
    fake_share: Fraction  # the loss weight of generated sentences among the semantic negatives
    syntax_weight: NonNegativeFloat
    likelihood_weight: NonNegativeFloat


class CtermganConfig(DecoderConfig, AdversarialConfig):
    epoch_rules: ClassVar = {
        "train.epochs": EpochRule(21, 10_000),
        "model.semantic_epochs": EpochRule(10, 20_000),
    }
    fields_excluded_from_pretraining_id = tuple(AdversarialConfig.model_fields)

    condition: Literal["auto", "labels", "topics", "none"]
    topics: AtLeastTwo | Literal["auto"]
    condition_layer: Literal["attention", "affine"]
    core: Literal["memory", "lstm"]
    embedding_size: PositiveInt
    slots: PositiveInt
    heads: PositiveInt
    head_size: PositiveInt
    dropout: Dropout
    discriminator_size: PositiveInt
    cooldown: Fraction  # the final fraction of a phase, in which the learning rate decays to 0
    semantic_epochs: NonNegativeInt | Literal["auto"]
    semantic_learning_rate: PositiveFloat
    min_distinct: Annotated[float, Field(ge=0, le=0.9)]
    max_copied: Annotated[float, Field(ge=0.1, le=1)]
    self_bleu_margin: Fraction

    @property
    def sweep_phase_name(self) -> str:
        return "adversarial" if self.rounds else "generator"

    @property
    def semantic_epoch_count(self) -> int:
        assert self.semantic_epochs != "auto", "define_run resolves model.semantic_epochs"
        return self.semantic_epochs
