"""The settings that name a pretrained language model, by Hugging Face Hub id or by directory."""

import os
from pathlib import Path

from tavae_dist.config.overrides import Overrides
from tavae_dist.files import make_absolute

DECODER_KEY = "model.pretrained"
FLUENCY_KEY = "eval.fluency"
# For each of them, the setting that receives the hash of the model's files.
FINGERPRINT_KEYS = {key: f"{key}_fingerprint" for key in (DECODER_KEY, FLUENCY_KEY)}


def is_model_path(name: str) -> bool:
    """Return whether `name` is a path. An existing directory takes precedence over a Hub id."""
    return name.startswith(("/", ".", "~")) or os.path.isdir(name)  # noqa: PTH112


def make_model_paths_absolute(settings: Overrides) -> dict[str, object]:
    """Make the model directories in `settings` absolute, and keep Hub ids and other settings."""
    return {
        key: str(make_absolute(value))
        if key in FINGERPRINT_KEYS and isinstance(value, str) and is_model_path(value)
        else value
        for key, value in settings.items()
    }


def shorten_model_name(name: str) -> str:
    """Return a Hub id unchanged, and the base name of an absolute path."""
    return Path(name).name if Path(name).is_absolute() else name
