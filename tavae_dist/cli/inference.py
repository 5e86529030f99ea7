"""The commands that use a trained model. Each calls the `tavae_dist.Model` method of its name."""

from __future__ import annotations

from argparse import ArgumentParser, Namespace
from typing import TYPE_CHECKING, TypedDict

import tavae_dist
from tavae_dist.cli.command import Command
from tavae_dist.cli.model_arguments import (
    add_model_and_text_arguments,
    add_model_arguments,
    get_positional_arguments,
    load_model,
    read_texts,
)
from tavae_dist.cli.sampling import SamplesResult, SamplingCommand, build_samples_result
from tavae_dist.cli.sampling_arguments import (
    add_condition_arguments,
    add_sampling_arguments,
    get_sampling_options,
    parse_topic,
)
from tavae_dist.files import make_absolute

if TYPE_CHECKING:
    from tavae_dist.storage.records import TopicRecord

_PRINTED_TOPICS_PER_TEXT = 3


class TopicsResult(TypedDict):
    topics: list[TopicRecord]


class TopicsCommand(Command[TopicsResult]):
    """List the top words of each of a model's topics.

    tavae topics 3f9c --words 15
    """

    name = "topics"
    summary = "list the top words of each topic"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_model_arguments(parser)
        parser.add_argument(
            "--words",
            type=int,
            default=10,
            dest="word_count",
            metavar="N",
            help="the number of words per topic (default: 10)",
        )

    def run(self, args: Namespace) -> TopicsResult:
        get_positional_arguments(args, expected_count=0)
        topics = load_model(args).topics(args.word_count)
        return {
            "topics": [
                {"id": topic.id, "words": topic.words, "name": topic.name} for topic in topics
            ]
        }

    def render(self, result: TopicsResult) -> str:
        lines = [
            str(tavae_dist.Topic(topic["id"], topic["words"], topic["name"]))
            for topic in result["topics"]
        ]
        return "\n".join(lines) or "This model has no topics."


class GenerateCommand(SamplingCommand):
    """Generate sentences for a topic, a mixture of topics, a label or an example text.

    Without any of those options, the topics are sampled from the model's prior. Sentences
    are printed as they are generated.

    tavae generate 3f9c --topic 2 -n 5
    tavae generate 3f9c --mix 2:0.7,5:0.3
    tavae generate 3f9c --label travel --top-p 0.9
    tavae generate 3f9c --like "book me a flight to paris"
    tavae generate 3f9c --prompt "can you" --label travel --strength 5 --max-tokens 12
    """

    name = "generate"
    summary = "generate sentences, optionally for a topic or label"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_model_arguments(parser)
        add_condition_arguments(parser, required=False)
        parser.add_argument("-n", type=int, default=10, help="the sentence count (default: 10)")
        parser.add_argument("--prompt", metavar="TEXT", help="start each sentence with this text")
        add_sampling_arguments(parser, default_temperature="the model's sampling temperature")

    def run(self, args: Namespace) -> SamplesResult:
        get_positional_arguments(args, expected_count=0)
        samples = load_model(args).generate_stream(
            args.n,
            topic=args.topic,
            label=args.label,
            like=args.like,
            prompt=args.prompt,
            **get_sampling_options(args),
        )
        return build_samples_result(samples, args, args.n)


class InferredText(TypedDict):
    text: str
    topics: list[float]  # the weight of each topic
    z_s: list[float]


class InferResult(TypedDict):
    names: list[str]  # each topic's name, or its id if it has none
    texts: list[InferredText]


class InferCommand(Command[InferResult]):
    """Infer the topic weights of texts, and print the three largest.

    A text may have any length. With --json, the result has all weights and the sequence latent z_s.

    tavae infer 3f9c "book me a flight to paris" --file requests.txt
    """

    name = "infer"
    summary = "infer the topic weights of texts"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_model_and_text_arguments(parser)

    def run(self, args: Namespace) -> InferResult:
        texts = read_texts(args)
        model = load_model(args)
        inference = model.infer(texts)
        rows = zip(texts, inference.topics.tolist(), inference.z_s.tolist(), strict=True)
        return {
            "names": [topic.name or str(topic.id) for topic in model.topics(1)],
            "texts": [{"text": text, "topics": weights, "z_s": z_s} for text, weights, z_s in rows],
        }

    def render(self, result: InferResult) -> str:
        lines = []
        for row in result["texts"]:
            pairs = sorted(zip(row["topics"], result["names"], strict=True), reverse=True)
            cells = [f"{name}:{weight:.2f}" for weight, name in pairs[:_PRINTED_TOPICS_PER_TEXT]]
            lines.append("\t".join(map(_replace_separators, ("  ".join(cells), row["text"]))))
        return "\n".join(lines)


class ReconstructCommand(SamplingCommand):
    """Encode each text and decode its latents, which shows what information they retain.

    tavae reconstruct 3f9c "how much is in my savings account"
    """

    name = "reconstruct"
    summary = "encode texts and decode their latents"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_model_and_text_arguments(parser)
        add_sampling_arguments(parser)

    def run(self, args: Namespace) -> SamplesResult:
        texts = read_texts(args)
        samples = load_model(args).reconstruct(texts, **get_sampling_options(args))
        return build_samples_result(samples, args, len(samples))


class TransferCommand(SamplingCommand):
    """Rewrite texts for another topic or label.

    Each text's sequence latent z_s is decoded with the requested topic latent z_t.

    tavae transfer 3f9c "the service was terrible" --label positive
    """

    name = "transfer"
    summary = "rewrite texts for another topic or label"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_model_and_text_arguments(parser)
        add_condition_arguments(parser, required=True)
        add_sampling_arguments(parser)

    def run(self, args: Namespace) -> SamplesResult:
        texts = read_texts(args)
        samples = load_model(args).transfer(
            texts, topic=args.topic, label=args.label, like=args.like, **get_sampling_options(args)
        )
        return build_samples_result(samples, args, len(samples))


class InterpolateCommand(SamplingCommand):
    """Decode evenly spaced points on the line between the latents of two texts.

    tavae interpolate 3f9c "what is my balance" "please book a table for two"
    """

    name = "interpolate"
    summary = "interpolate between the latents of two texts"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_model_arguments(parser, "TEXT", "the two texts")
        parser.add_argument(
            "--steps",
            type=int,
            default=6,
            metavar="N",
            help="the number of points, including both endpoints (default: 6)",
        )
        add_sampling_arguments(parser)

    def run(self, args: Namespace) -> SamplesResult:
        first, second = get_positional_arguments(args, expected_count=2)
        model = load_model(args)
        samples = model.interpolate(first, second, args.steps, **get_sampling_options(args))
        return build_samples_result(samples, args, len(samples))


class TraverseCommand(SamplingCommand):
    """Decode a text's latents while varying one dimension of z_s, or moving z_t to a topic.

    z_s is the sequence latent, and z_t is the topic latent.

    tavae traverse 3f9c "what is my balance" --dimension 3
    tavae traverse 3f9c "what is my balance" --topic travel
    """

    name = "traverse"
    summary = "vary one latent dimension or topic of a text"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_model_arguments(parser, "TEXT", "the text to encode")
        direction = parser.add_mutually_exclusive_group(required=True)
        direction.add_argument(
            "--dimension", type=int, metavar="D", help="vary this dimension of z_s (zero-based)"
        )
        direction.add_argument(
            "--topic", type=parse_topic, metavar="K", help="move z_t to this topic id or name"
        )
        direction.add_argument(
            "--label", dest="topic", metavar="NAME", help="move z_t to the topic of this label"
        )
        parser.add_argument(
            "--steps", type=int, default=7, metavar="N", help="the number of points (default: 7)"
        )
        parser.add_argument(
            "--limit",
            type=float,
            default=3.0,
            help="vary the dimension from -LIMIT to LIMIT (default: 3)",
        )
        add_sampling_arguments(parser)

    def run(self, args: Namespace) -> SamplesResult:
        (text,) = get_positional_arguments(args, expected_count=1)
        samples = load_model(args).traverse(
            text,
            dimension=args.dimension,
            topic=args.topic,
            steps=args.steps,
            limit=args.limit,
            **get_sampling_options(args),
        )
        return build_samples_result(samples, args, len(samples))


class ExportResult(TypedDict):
    folder: str  # the export directory


class ExportCommand(Command[ExportResult]):
    """Copy a run's model to a standalone directory.

    The inference commands accept that directory as RUN, and so does tavae_dist.load.

    tavae export 3f9c my-model
    """

    name = "export"
    summary = "copy a model to a standalone directory"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_model_arguments(parser, "TARGET", "a new or empty directory")

    def run(self, args: Namespace) -> ExportResult:
        (target,) = get_positional_arguments(args, expected_count=1)
        export_directory = make_absolute(target)
        load_model(args).export(export_directory)
        return {"folder": str(export_directory)}

    def render(self, result: ExportResult) -> str:
        return f"Exported to {result['folder']}"


def _replace_separators(text: str) -> str:
    """Replace each tab and line break with a space, so that `text` is one field of one line."""
    return " ".join(text.splitlines()).replace("\t", " ")
