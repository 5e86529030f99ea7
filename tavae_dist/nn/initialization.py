"""Seeded model construction and pretrained word embeddings."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch

from tavae_dist.data.corpus import Corpus


@contextmanager
def use_seed(seed: int) -> Iterator[None]:
    """Seed the global CPU generator in this context, and restore its state afterwards.

    Models are built on the CPU in this context, so their initial weights are the same for all
    devices.
    """
    with torch.random.fork_rng(devices=[]):
        torch.default_generator.manual_seed(seed)
        yield


def load_pretrained_embeddings(embedding: torch.nn.Embedding, corpus: Corpus) -> None:
    """Copy `corpus.vectors`, if there are any, into `embedding`.

    A word without a pretrained vector (a row of NaN) keeps its random one, rescaled to the standard
    deviation of the pretrained vectors.
    """
    if corpus.vectors is None:
        return
    vectors = torch.tensor(corpus.vectors)
    weight = embedding.weight.detach()
    is_missing = vectors.isnan()
    scale = vectors[~is_missing].std(correction=0) / weight.std()
    weight.copy_(torch.where(is_missing, weight * scale, vectors))
