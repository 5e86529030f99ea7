"""Loading of a Hugging Face causal language model, and its LoRA adapters.

transformers and peft take seconds to import, so only the functions that need them import them.
"""

from __future__ import annotations

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, Self

import torch
from torch import Tensor, nn

from tavae_dist.errors import InputError

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel, PreTrainedTokenizerBase

# LoRA's update is multiplied by this. It lets the adapters share the learning rate of new layers.
_LORA_SCALE = 0.5
# The architectures that a CUDA graph can capture. Others may read tensors on the host, as mixtures
# of experts do.
CAPTURABLE_MODEL_TYPES = ("gpt2", "llama")


def load_language_model(directory: Path) -> PreTrainedModel:
    """Return the model in `directory`, in float32, in evaluation mode and without dropout.

    The library's dropout uses the global generator, so its noise would depend on the rank count.
    """
    from transformers import AutoConfig, AutoModelForCausalLM

    with _translate_loading_errors(directory):
        config = AutoConfig.from_pretrained(directory, trust_remote_code=False)
        for key, value in config.to_dict().items():
            if "drop" in key and isinstance(value, float):
                setattr(config, key, 0.0)
            elif value == "gelu_new":  # the same function, in one kernel instead of eight
                setattr(config, key, "gelu_pytorch_tanh")
        model_and_info: Any = AutoModelForCausalLM.from_pretrained(
            directory,
            config=config,
            dtype=torch.float32,
            use_safetensors=True,
            trust_remote_code=False,
            output_loading_info=True,
        )
    model, loading_info = model_and_info
    if missing_names := sorted(loading_info["missing_keys"]):
        raise InputError(
            f"{directory} is not a complete causal language model: it has no {missing_names[0]}."
        )
    return model


def load_tokenizer(directory: Path) -> PreTrainedTokenizerBase:
    """Return the tokenizer in `directory`. It encodes a special token's name as ordinary text."""
    from transformers import AutoTokenizer

    with _translate_loading_errors(directory):
        tokenizer = AutoTokenizer.from_pretrained(
            directory, trust_remote_code=False, split_special_tokens=True
        )
    if tokenizer.eos_token_id is None:
        raise InputError(
            f"The tokenizer in {directory} has no end-of-sequence token. Use a causal language "
            "model, such as distilbert/distilgpt2."
        )
    return tokenizer


def add_lora_adapters(model: PreTrainedModel, rank: int) -> None:
    """Freeze `model`, and add trainable adapters to each linear layer but the output layer."""
    from peft import LoraConfig, inject_adapter_in_model

    # peft annotates lora_alpha as an int, but only divides it by the rank.
    lora_alpha: Any = _LORA_SCALE * rank
    config = LoraConfig(r=rank, lora_alpha=lora_alpha, target_modules="all-linear")
    with warnings.catch_warnings():
        warnings.filterwarnings("ignore", "fan_in_fan_out")  # peft sets it for each layer type
        inject_adapter_in_model(config, model)


def merge_lora_adapters(model: nn.Module) -> None:
    """Add each adapter to its layer's weight, which makes inference faster and training invalid."""
    from peft.tuners.lora import LoraLayer

    for module in model.modules():
        if isinstance(module, LoraLayer):
            module.merge()


def list_transformer_blocks(model: nn.Module) -> list[nn.Module]:
    from transformers.modeling_layers import GradientCheckpointingLayer

    return [module for module in model.modules() if isinstance(module, GradientCheckpointingLayer)]


def build_stateless_cache(model: PreTrainedModel) -> Cache | None:
    """Return a cache that stores nothing, for teacher forcing. None if graphs are not used.

    Without a cache, transformers reads the position ids on the host to detect packed sequences.
    During CUDA graph capture it builds an explicit mask instead, which rounds differently.
    """
    from transformers import DynamicCache

    if model.config.model_type not in CAPTURABLE_MODEL_TYPES:
        return None
    cache: Any = DynamicCache(config=model.config)
    cache.update = lambda keys, values, *args, **kwargs: (keys, values)
    return cache


class KeyValueCache:
    """A model's attention cache, as an element of a `DecoderState`. It is updated in place."""

    cache: Cache | None = None  # None before the first decoding step

    def index_select(self, dim: int, rows: Tensor) -> Self:
        assert dim == 0
        assert self.cache is not None
        self.cache.reorder_cache(rows)  # type: ignore[arg-type]
        return self


@contextmanager
def _translate_loading_errors(directory: Path) -> Iterator[None]:
    """Raise `InputError` for files that transformers rejects, and hide its progress bar."""
    from transformers.utils import logging

    has_progress_bar = logging.is_progress_bar_enabled()
    logging.disable_progress_bar()
    try:
        yield
    except (OSError, ValueError) as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"Cannot load {directory} as a causal language model: {reason}") from None
    finally:
        if has_progress_bar:
            logging.enable_progress_bar()
