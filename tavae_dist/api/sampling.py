"""The keyword arguments of the methods that generate text, and their validation."""

import secrets
from dataclasses import replace
from typing import TypedDict

from tavae_dist.api.validation import validate_integer, validate_number
from tavae_dist.config.decoder import MAX_NGRAM_SIZE, MAX_STRENGTH
from tavae_dist.errors import InputError
from tavae_dist.generation.codec import SubwordCodec, WordCodec
from tavae_dist.generation.text_generator import TextGenerator
from tavae_dist.nn.decoding import SamplingConfig

_RANDOM_SEED_BITS = 32
_MAX_TEMPERATURE = 10**6
_MAX_REPETITION_PENALTY = 10**6
# The limit on a prompt, min_tokens and max_tokens, for a decoder without a context length.
_MAX_WORD_COUNT = 1000


class Sampling(TypedDict, total=False):
    """The keyword arguments of the methods that generate text.

    Guidance and the repetition controls are applied first, then the temperature, top-k and top-p.
    A token is a word or a punctuation mark, or a subword for a pretrained decoder.
    """

    seed: int | None  # None (the default) draws a random seed, which is the result's `seed`
    temperature: float | None  # 0 is greedy decoding; None selects the method's default
    top_k: int | None  # sample only from this many of the most probable tokens
    top_p: float  # sample only from the most probable tokens with this total probability
    # The guidance strength. None is model.sampling_strength if topics are requested, and else 0.
    strength: float | None
    min_tokens: int  # of a sentence, not counting the prompt
    max_tokens: int | None  # the same; None allows for the longest training sentence
    repetition_penalty: float  # divides the probability of each token that the sentence has
    # No sequence of this many tokens occurs twice in a sentence. 0 is off, and None is
    # model.sampling_no_repeat_ngram.
    no_repeat_ngram: int | None


def resolve_sampling(
    generator: TextGenerator,
    default_temperature: float,
    has_requested_topics: bool,
    prompt_ids: tuple[int, ...] = (),
    /,
    *,
    seed: int | None = None,
    temperature: float | None = None,
    top_k: int | None = None,
    top_p: float = 1.0,
    strength: float | None = None,
    min_tokens: int = 0,
    max_tokens: int | None = None,
    repetition_penalty: float = 1.0,
    no_repeat_ngram: int | None = None,
) -> tuple[int, SamplingConfig]:
    """Validate the `Sampling` keywords, and return the seed and the decoder's configuration."""
    if temperature is None:
        temperature = default_temperature
    if not 0 < top_p <= 1:
        raise InputError(f"top_p must be above 0 and at most 1, not {top_p}.")
    if top_k is not None:
        top_k = validate_integer("top_k", top_k, 1)
    if strength is not None:
        strength = validate_number("strength", strength, 0, MAX_STRENGTH)
        if not generator.is_steerable:
            raise InputError(
                "This model has no topics and no condition input, so strength cannot be used."
            )
    if no_repeat_ngram is not None:
        no_repeat_ngram = validate_integer("no_repeat_ngram", no_repeat_ngram, 0, MAX_NGRAM_SIZE)
    if seed is None:  # not from a global generator, which the caller may have seeded
        seed = secrets.randbits(_RANDOM_SEED_BITS)
    config = SamplingConfig(
        validate_number("temperature", temperature, 0, _MAX_TEMPERATURE),
        top_k,
        top_p,
        suppress_special_tokens=True,
        strength=strength,
        prompt=prompt_ids,
        min_tokens=validate_integer("min_tokens", min_tokens, 0),
        max_tokens=None if max_tokens is None else validate_integer("max_tokens", max_tokens, 1),
        repetition_penalty=validate_number(
            "repetition_penalty", repetition_penalty, 1, _MAX_REPETITION_PENALTY
        ),
        no_repeat_ngram=no_repeat_ngram,
    )
    config = generator.apply_sampling_defaults(config, has_requested_topics)
    return validate_integer("seed", seed, 0), _fit_length_limits(config, generator.codec)


def _fit_length_limits(config: SamplingConfig, codec: WordCodec) -> SamplingConfig:
    """Reject lengths that the decoder cannot generate, and fit the default limit to its context."""
    prompt_length = len(config.prompt)
    limits = {"min_tokens": config.min_tokens, "max_tokens": config.max_tokens or 0}
    if config.max_tokens and config.min_tokens > config.max_tokens:
        raise InputError(f"min_tokens={config.min_tokens} exceeds max_tokens={config.max_tokens}.")
    if not isinstance(codec, SubwordCodec):
        for name, count in {"The prompt's token count": prompt_length, **limits}.items():
            if count > _MAX_WORD_COUNT:
                raise InputError(f"{name} must be at most {_MAX_WORD_COUNT}, not {count}.")
        return config

    available_count = codec.context_length - prompt_length
    if available_count < 1:
        raise InputError(
            f"The prompt has {prompt_length} tokens, but the model's context of "
            f"{codec.context_length} tokens must also hold a continuation. Shorten the prompt."
        )
    for name, count in limits.items():
        if count > available_count:
            prompt_clause = f" plus the prompt's {prompt_length} tokens" if prompt_length else ""
            raise InputError(
                f"{name}={count}{prompt_clause} exceeds the model's context of "
                f"{codec.context_length} tokens. Set {name} to at most {available_count}."
            )
    max_tokens = config.resolve_max_tokens(codec.decoder.max_sequence_length)
    return replace(config, max_tokens=min(max_tokens, available_count))
