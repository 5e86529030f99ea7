"""The `model.*` settings of the LDA baseline."""

from pydantic import PositiveInt

from tavae_dist.config.schema import AtLeastTwo, ModelConfig


class LdaConfig(ModelConfig):
    uses_trainer = False

    topics: AtLeastTwo
    passes: PositiveInt
