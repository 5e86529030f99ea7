"""The model families, keyed by the value of `model.family`."""

from tavae_dist.config.schema import ModelConfig
from tavae_dist.models.ctermgan.family import CtermganFamily
from tavae_dist.models.family import ModelFamily
from tavae_dist.models.lda.family import LdaFamily
from tavae_dist.models.tavae.family import TavaeFamily

FAMILIES: dict[str, ModelFamily] = {
    "tavae": TavaeFamily(),
    "ctermgan": CtermganFamily(),
    "lda": LdaFamily(),
}


def get_config_classes() -> dict[str, type[ModelConfig]]:
    return {name: family.config_class for name, family in FAMILIES.items()}
