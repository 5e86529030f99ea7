"""The `model.*` settings of the decoder that TA-VAE and CTERM-GAN have in common."""

from typing import Annotated, Literal, Self

from pydantic import Field, NonNegativeInt, PositiveFloat

from tavae_dist.config.schema import ModelConfig

MAX_STRENGTH = 100
MAX_NGRAM_SIZE = 100
# sampling_strength=auto. A longer text needs stronger guidance, and loses less fluency to it.
_MIN_AUTO_STRENGTH = 7
_AUTO_STRENGTH_PER_WORD = 0.7


class DecoderConfig(ModelConfig):
    """The settings of a model that generates text. docs/pretrained.md explains them."""

    pretrained: Annotated[str, Field(min_length=1)] | None = None  # a Hub id or a directory
    # The hash of that model's files. `define_run` sets it, so that it is part of the run id.
    pretrained_fingerprint: str | None = None
    lora_rank: NonNegativeInt = 16  # 0 trains all of the pretrained weights
    pretrained_learning_rate_scale: PositiveFloat = 0.03  # for those weights
    prefix_tokens: Annotated[int, Field(ge=0, le=32)] = 3  # the length of a topic's prefix
    sampling_strength: Annotated[float, Field(ge=0, le=MAX_STRENGTH)] | Literal["auto"] = 0.0
    sampling_no_repeat_ngram: Annotated[int, Field(ge=0, le=MAX_NGRAM_SIZE)] = 0  # 0 is off

    @property
    def default_strength(self) -> float:
        assert self.sampling_strength != "auto", "define_run resolves model.sampling_strength"
        return self.sampling_strength

    def resolve_strength(self, mean_sentence_length: float) -> Self:
        """Return a config in which `sampling_strength` is a number. The length is in words."""
        if self.sampling_strength != "auto":
            return self
        strength = max(_MIN_AUTO_STRENGTH, round(_AUTO_STRENGTH_PER_WORD * mean_sentence_length))
        return self.model_copy(update={"sampling_strength": float(min(strength, MAX_STRENGTH))})
