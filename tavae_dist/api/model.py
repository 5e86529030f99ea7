"""`load`, and the `Model` that it returns."""

import logging
import os
from collections.abc import Iterable
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import chain
from typing import Literal, Unpack

import numpy as np

from tavae_dist.api.example_filter import LabeledTexts, build_example_filter
from tavae_dist.api.examples import Examples
from tavae_dist.api.prompts import Prompt
from tavae_dist.api.sampling import Sampling, resolve_sampling
from tavae_dist.api.topic_resolver import TopicResolver, TopicSelector
from tavae_dist.api.training_hashes import load_training_hashes
from tavae_dist.api.validation import validate_integer
from tavae_dist.data.corpus import FloatArray, IntArray, Split
from tavae_dist.data.sentence_hashes import HashArray
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.errors import InputError
from tavae_dist.files import make_absolute
from tavae_dist.generation import latent_paths
from tavae_dist.generation.augmentation import compute_attempt_limit, select_examples
from tavae_dist.generation.samples import Samples, SampleStream
from tavae_dist.generation.text_encoder import TextEncoder
from tavae_dist.generation.text_generator import Topic, encode_one_hot, repeat_mixture
from tavae_dist.models.stored import StoredModel

log = logging.getLogger(__name__)

_MAX_SENTENCE_COUNT = 10_000_000
_MAX_EXAMPLE_COUNT = 1_000_000  # of all labels together
_MAX_PATH_STEPS = 10_000  # of an interpolation or a traversal


@dataclass(frozen=True)
class Inference:
    """The latents of a list of texts.

    For TA-VAE, both are posterior means. With a guide, the posterior of the topics first gets
    `model.guide_counts` pseudo-counts in proportion to the topic encoder's output.

    The latents of a text of more than `data.max_length` words are weighted means over its
    sentences. LDA topic weights are inferred from the whole text.
    """

    topics: FloatArray  # (text_count, topic_count); each row sums to 1
    z_s: FloatArray  # (text_count, latent_size); latent_size is 0 if the model has no z_s


def load(
    run: str | os.PathLike[str],
    output: str | os.PathLike[str] = "runs",
    device: Literal["auto", "cpu", "cuda"] = "auto",
) -> "Model":
    """Load a trained model.

    `run` is a run directory, an exported model's directory, or a prefix of the id of a run in the
    directory `output`. `device="auto"` selects a GPU if one is available.
    """
    if device not in ("auto", "cpu", "cuda"):
        raise InputError(f"device must be 'auto', 'cpu' or 'cuda', not {device!r}.")
    path_or_id = os.path.expanduser(run)  # noqa: PTH111
    return Model(StoredModel.from_name(path_or_id, make_absolute(os.fspath(output))), device)


class Model:
    """A trained model, as returned by `load`.

    TA-VAE has two latents: the sequence latent z_s, and the topic latent z_t, a vector of topic
    weights. `reconstruct`, `transfer`, `interpolate` and `traverse` require z_s. They decode
    greedily unless `temperature`, `top_k` or `top_p` is set.

    Without a `seed`, a method that samples draws a random one. The result's `seed` attribute, with
    the same other arguments, reproduces it. An invalid argument, or a method that the model does
    not support, raises `InputError`.
    """

    def __init__(self, stored_model: StoredModel, device: str) -> None:
        self._stored_model = stored_model
        self._text_generator = stored_model.load_text_generator(device)
        self._tokenizer = Tokenizer.from_settings(stored_model.metadata)
        self._text_encoder = TextEncoder(
            self._tokenizer,
            self._text_generator.vocabulary,
            stored_model.metadata.max_length,
            stored_model.metadata.longest_sentence,
            keeps_texts=self._text_generator.is_pretrained,
        )
        self._topic_resolver = TopicResolver(self._text_generator, self._text_encoder)

    def topics(self, words: int = 10) -> list[Topic]:
        """Return each topic with its top `words` words. Named topics come first."""
        return self._text_generator.get_topics(validate_integer("words", words, 1))

    def infer(self, texts: str | Iterable[str]) -> Inference:
        """Return the topic weights and the sequence latent z_s of each text, of any length."""
        documents = self._text_encoder.encode_segmented(texts)
        z_s, z_t = self._text_generator.infer_document_latents(documents)
        return Inference(topics=z_t, z_s=z_s)

    def generate(
        self,
        n: int = 10,
        *,
        topic: TopicSelector | None = None,
        label: str | None = None,
        like: str | None = None,
        prompt: str | None = None,
        **sampling: Unpack[Sampling],
    ) -> Samples:
        """Generate `n` sentences, by default at the model's sampling temperature.

        At most one condition may be set: `topic` is an id, a name, or a mapping from those to
        weights; `label` is a label that the model was trained on; `like` is a text whose inferred
        topics are used. Without a condition, the topics are sampled from the model's prior.

        With `prompt`, each sentence is that text followed by a generated continuation.
        """
        stream = self.generate_stream(
            n, topic=topic, label=label, like=like, prompt=prompt, **sampling
        )
        return Samples(stream, stream.seed)

    def generate_stream(
        self,
        n: int = 10,
        *,
        topic: TopicSelector | None = None,
        label: str | None = None,
        like: str | None = None,
        prompt: str | None = None,
        **sampling: Unpack[Sampling],
    ) -> SampleStream:
        """Return an iterator over the sentences of `generate`, which keeps one batch in memory."""
        generator = self._text_generator
        n = validate_integer("n", n, 1, _MAX_SENTENCE_COUNT)
        has_condition = any(condition is not None for condition in (topic, label, like))
        encoded_prompt = None
        if prompt is not None:
            encoded_prompt = Prompt.encode(prompt, generator.codec, self._tokenizer)
        prompt_ids = encoded_prompt.token_ids if encoded_prompt else ()
        seed, sampling_config = resolve_sampling(
            generator, generator.temperature, has_condition, prompt_ids, **sampling
        )
        mixture = (
            self._topic_resolver.resolve_mixture(topic, label, like) if has_condition else None
        )
        batches = generator.stream_sentences(n, mixture, seed, sampling_config)
        if encoded_prompt:
            encoded_prompt.warn_of_unknown_words()
        texts = (self._format_sentences(batch, encoded_prompt) for batch in batches)
        return SampleStream(chain.from_iterable(texts), seed)

    def augment(
        self,
        n: int = 10,
        *,
        encoder: str | None = "auto",
        examples: LabeledTexts | None = None,
        **sampling: Unpack[Sampling],
    ) -> Examples:
        """Generate `n` new examples for every label. The result's `save` writes them to a file.

        No example equals another or a training sentence, ignoring case and punctuation. A label
        that has fewer after 20 * n + 100 attempts keeps those, and is listed in a warning and in
        the result's `missing_counts`.

        The sentence `encoder` (a Hub id or a directory) keeps only the examples that resemble their
        label's real `examples`, (text, label) pairs that default to a run's training sentences. By
        default, it is used only with a pretrained decoder or `examples`. None disables it.
        """
        generator = self._text_generator
        labels = self._topic_resolver.get_labels()
        n = validate_integer("n", n, 1, _MAX_EXAMPLE_COUNT // len(labels))
        seed, sampling_config = resolve_sampling(generator, generator.temperature, True, **sampling)
        training_hashes = self._training_hashes
        accept = build_example_filter(self._stored_model, generator, encoder, examples)
        if accept and accept.is_reliable and sampling.get("strength") is None:
            # Guidance favors the words that a label's real examples already have.
            sampling_config = replace(sampling_config, strength=0)

        def generate_candidates(label_ids: IntArray, round_seed: int) -> list[str]:
            mixtures = encode_one_hot(label_ids, generator.topic_count)
            sentences = generator.generate_from_mixtures(mixtures, round_seed, sampling_config)
            return self._format_sentences(sentences)

        selection = select_examples(
            generate_candidates, len(labels), n, training_hashes, seed, accept
        )
        examples = Examples.from_texts(dict(zip(labels, selection, strict=True)), n, seed)
        if examples.missing_counts:
            log.warning(
                "After %d attempts each, these labels have fewer than %d new, distinct examples: "
                "%s. Raise the temperature, top_k or top_p, or lower the strength or n.",
                compute_attempt_limit(n),
                n,
                ", ".join(f"{x} ({n - count})" for x, count in examples.missing_counts.items()),
            )
        return examples

    def reconstruct(self, texts: str | Iterable[str], **sampling: Unpack[Sampling]) -> Samples:
        """Encode each text, and decode its latents.

        A text of more than `data.max_length` words is processed sentence by sentence, and the
        outputs are joined into one string.
        """
        self._require_z_s()
        documents = self._text_encoder.encode_segmented(texts)
        latents = self._text_generator.infer_latents(documents)
        return self._decode_latents(latents, sampling, documents.document_offsets)

    def transfer(
        self,
        texts: str | Iterable[str],
        *,
        topic: TopicSelector | None = None,
        label: str | None = None,
        like: str | None = None,
        **sampling: Unpack[Sampling],
    ) -> Samples:
        """Decode each text's z_s with the z_t that `topic`, `label` or `like` selects.

        Exactly one of the three must be set. They have the same meaning as in `generate`. Long
        texts are processed as in `reconstruct`.
        """
        self._require_z_s()
        documents = self._text_encoder.encode_segmented(texts)
        mixtures = repeat_mixture(
            self._topic_resolver.resolve_mixture(topic, label, like), len(documents)
        )
        z_s, _ = self._text_generator.infer_latents(documents)
        return self._decode_latents(
            (z_s, mixtures), sampling, documents.document_offsets, has_requested_topics=True
        )

    def interpolate(
        self, first: str, second: str, steps: int = 6, **sampling: Unpack[Sampling]
    ) -> Samples:
        """Decode `steps` points on the line between the latents (z_s and z_t) of two texts.

        The endpoints are the reconstructions of `first` and `second`. A text of more than
        `data.max_length` words is truncated, with a warning.
        """
        endpoints = self._infer_truncated_latents([first, second])
        steps = validate_integer("steps", steps, 2, _MAX_PATH_STEPS)
        return self._decode_latents(latent_paths.interpolate_latents(endpoints, steps), sampling)

    def traverse(
        self,
        text: str,
        *,
        dimension: int | None = None,
        topic: int | str | None = None,
        steps: int = 7,
        limit: float = 3.0,
        **sampling: Unpack[Sampling],
    ) -> Samples:
        """Decode `steps` variations of the latents of `text`.

        With `dimension`, that dimension of z_s goes from `-limit` to `limit`. With `topic`, z_t
        goes from its inferred value to that topic's one-hot vector. Set exactly one of the two.
        A text of more than `data.max_length` words is truncated, with a warning.
        """
        z_s, z_t = self._infer_truncated_latents([text])
        steps = validate_integer("steps", steps, 2, _MAX_PATH_STEPS)
        if topic is not None and dimension is None:
            topic_id = self._topic_resolver.resolve_topic_id(topic)
            path = latent_paths.interpolate_to_topic((z_s, z_t), topic_id, steps)
        elif dimension is not None and topic is None:
            if not 0 < limit <= 1000:
                raise InputError(f"limit must be above 0 and at most 1000, not {limit}.")
            dimension = validate_integer("dimension", dimension, 0, z_s.shape[1] - 1)
            values = np.linspace(-limit, limit, steps)
            path = latent_paths.traverse_dimension((z_s, z_t), dimension, values)
        else:
            raise InputError("Set either dimension or topic, but not both.")
        return self._decode_latents(path, sampling, has_requested_topics=topic is not None)

    def export(self, folder: str | os.PathLike[str]) -> None:
        """Copy the model to the new or empty directory `folder`.

        `load` and the inference commands accept that directory in place of the run.
        """
        training_hashes = None
        if self._text_generator.topic_names:
            try:
                training_hashes = self._training_hashes
            except (InputError, OSError) as error:
                log.warning("The export will support everything except augment. %s", error)
        self._stored_model.export(make_absolute(os.fspath(folder)), training_hashes)

    @cached_property
    def _training_hashes(self) -> HashArray:
        return load_training_hashes(self._stored_model)

    def _format_sentences(self, sentences: Split, prompt: Prompt | None = None) -> list[str]:
        """Return a pretrained decoder's texts unchanged, and detokenize another decoder's words."""
        lines = self._text_generator.decode_to_text(sentences)
        if sentences.texts is not None:
            return lines
        return list(map(prompt.detokenize_sample if prompt else self._tokenizer.detokenize, lines))

    def _infer_truncated_latents(self, texts: list[str]) -> latent_paths.Latents:
        """Return z_s (text_count, latent_size) and z_t (text_count, topic_count) for decoding."""
        self._require_z_s()
        return self._text_generator.infer_latents(self._text_encoder.encode_truncated(texts))

    def _decode_latents(
        self,
        latents: latent_paths.Latents,
        sampling: Sampling,
        document_offsets: IntArray | None = None,
        has_requested_topics: bool = False,
    ) -> Samples:
        """Return a text for each row of `latents`, or for each range of `document_offsets`."""
        # top_k and top_p have no effect on greedy decoding, so setting either implies sampling.
        uses_truncation = sampling.get("top_k") or sampling.get("top_p", 1) != 1
        default_temperature = self._text_generator.temperature if uses_truncation else 0
        seed, sampling_config = resolve_sampling(
            self._text_generator, default_temperature, has_requested_topics, **sampling
        )
        z_s, z_t = latents
        sentences = self._text_generator.decode_latents(z_s, z_t, seed, sampling_config)
        documents = replace(sentences, document_offsets=document_offsets).merge_into_documents()
        texts = self._format_sentences(documents)
        return Samples(texts, None if sampling_config.is_greedy else seed)

    def _require_z_s(self) -> None:
        if not self._text_generator.has_z_s:
            raise InputError(
                "This operation needs TA-VAE's z_s (the sequence latent), which "
                f"model={self._stored_model.metadata.model.name} does not have."
            )
