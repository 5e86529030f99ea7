"""The `model.*` settings of TA-VAE. configs/model/tavae.yaml documents them."""

from typing import Annotated, ClassVar, Literal, Self

from pydantic import (
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationInfo,
    field_validator,
)

from tavae_dist.config.decoder import DecoderConfig
from tavae_dist.config.epochs import EpochRule
from tavae_dist.config.schema import (
    AtLeastTwo,
    Dropout,
    Fraction,
    FractionBelowOne,
    Temperature,
)
from tavae_dist.topics.guide import Guide, GuideSettings
from tavae_dist.topics.sentence_encoder import DEFAULT_ENCODER


class TavaeConfig(DecoderConfig):
    epoch_rules: ClassVar = {"train.epochs": EpochRule(8, 50_000)}

    embedding_size: PositiveInt
    hidden_size: PositiveInt
    topic_hidden_size: PositiveInt
    latent_size: NonNegativeInt
    topics: NonNegativeInt | Literal["auto"]
    flow_depth: NonNegativeInt
    dropout: Dropout
    posterior_uses_z_s: bool
    lambda_s: NonNegativeFloat
    lambda_t: NonNegativeFloat
    lambda_bow: NonNegativeFloat
    lambda_d: NonNegativeFloat
    lambda_info: NonNegativeFloat
    kl_cycles: NonNegativeInt
    kl_ramp: Annotated[float, Field(gt=0, le=1)]
    discriminator_input: Literal["reconstruction", "prior"]
    temperature: Temperature
    eval_temperature: Temperature
    mmd_bandwidth: PositiveFloat

    # Extensions of the paper's model. The field defaults disable them, and recipe=tuned enables
    # them. A *guide* is a fixed mixture of topics for each training sentence, computed before
    # training, that supervises z_t.
    guide: Literal["none", "clusters", "encoder", "combined", "labels", "words"] = "none"
    seed_words: Annotated[str | None, Field(validate_default=True)] = None
    guide_encoder: str = DEFAULT_ENCODER
    lambda_guide: NonNegativeFloat = 1.0
    guide_counts: NonNegativeFloat = 0.0  # the pseudo-counts that the guide adds to q(z_t)
    guide_sharpness: PositiveFloat = 10.0
    conjugate_topics: bool = False
    topic_bias: bool = False
    free_nats: NonNegativeFloat = 0.0  # free bits: a mean KL of z_s below this is not penalized
    encoder_size: PositiveInt | None = None
    tied_embeddings: bool = False
    softmax_words: AtLeastTwo | None = None  # the candidate count of the sampled softmax
    cooldown: Fraction = 0.0  # the final fraction of steps, in which the learning rate decays to 0
    prior_proposals: FractionBelowOne = 0.0  # the fraction of importance samples from p(z_t | z_s)
    distinctive_words: bool = False
    sampling_temperature: Temperature = 1.0
    keep_last: bool = False

    @field_validator("topics")
    @classmethod
    def _validate_topics(cls, topics: int | str, info: ValidationInfo) -> int | str:
        if topics == 1:
            raise ValueError("must be 0, auto or at least 2")
        # The prior of z_t is a function of z_s, so topics require z_s.
        if topics and info.data.get("latent_size") == 0:
            raise ValueError("must be 0 if model.latent_size=0")
        return topics

    @field_validator("seed_words")
    @classmethod
    def _validate_seed_words(cls, seed_words: str | None, info: ValidationInfo) -> str | None:
        has_seed_words = bool(seed_words and seed_words.strip("; "))
        if has_seed_words != (info.data.get("guide") == "words"):
            raise ValueError("model.guide=words and model.seed_words must be set together")
        return seed_words

    @property
    def topic_count(self) -> int:
        assert self.topics != "auto", "call resolve_topics first"
        return self.topics

    @property
    def guide_settings(self) -> GuideSettings:
        return GuideSettings(
            self.guide, self.topics, self.seed_words, self.guide_encoder, self.guide_sharpness
        )

    def resolve_topics(self, guide: Guide) -> Self:
        """Return a copy in which `topics`, which may be "auto", is the topic count of `guide`."""
        return self.model_copy(update={"topics": guide.weights.shape[1]})
