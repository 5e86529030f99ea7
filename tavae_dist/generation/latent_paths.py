"""Paths through TA-VAE's latent space (appendix A.4.3 of the paper)."""

import numpy as np

from tavae_dist.data.corpus import FloatArray
from tavae_dist.generation.text_generator import encode_one_hot

# z_s (point_count, latent_size) and z_t (point_count, topic_count)
Latents = tuple[FloatArray, FloatArray]


def interpolate_latents(endpoints: Latents, point_count: int) -> Latents:
    """Return `point_count` evenly spaced points between the two `endpoints`, including both."""
    z_s, z_t = endpoints
    return np.linspace(z_s[0], z_s[1], point_count), np.linspace(z_t[0], z_t[1], point_count)


def traverse_dimension(start: Latents, dimension: int, values: FloatArray) -> Latents:
    """Return copies of the single point `start`, with `z_s[dimension]` set to each of `values`."""
    z_s, z_t = (np.repeat(z, len(values), 0) for z in start)
    z_s[:, dimension] = values
    return z_s, z_t


def interpolate_to_topic(start: Latents, topic_id: int, point_count: int) -> Latents:
    """Return `point_count` points from the single point `start` to a one-hot z_t. z_s is fixed."""
    z_s, z_t = start
    target_z_t = encode_one_hot(topic_id, z_t.shape[1])
    return interpolate_latents((z_s.repeat(2, 0), np.vstack([z_t, target_z_t])), point_count)
