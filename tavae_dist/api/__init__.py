"""The Python API for trained models: `tavae_dist.load(run)` returns a `Model`."""

from tavae_dist.api.examples import Example, Examples
from tavae_dist.api.model import Inference, Model, load
from tavae_dist.api.sampling import Sampling
from tavae_dist.generation.samples import Samples, SampleStream
from tavae_dist.generation.text_generator import Topic

__all__ = [
    "Example",
    "Examples",
    "Inference",
    "Model",
    "SampleStream",
    "Samples",
    "Sampling",
    "Topic",
    "load",
]
