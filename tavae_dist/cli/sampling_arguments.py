"""The arguments that control generated text: its topics, and the selection of its tokens."""

from __future__ import annotations

from argparse import ArgumentParser, ArgumentTypeError, Namespace
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from tavae_dist.api import Sampling


def add_condition_arguments(parser: ArgumentParser, required: bool) -> None:
    condition = parser.add_mutually_exclusive_group(required=required)
    condition.add_argument("--topic", type=parse_topic, metavar="K", help="a topic's id or name")
    condition.add_argument(
        "--mix",
        type=_parse_mixture,
        dest="topic",
        metavar="K:W,K:W",
        help="a mixture of topic ids or names K with weights W",
    )
    condition.add_argument("--label", metavar="NAME", help="a label that the model was trained on")
    condition.add_argument(
        "--like", metavar="TEXT", help="use the topics or label inferred from this text"
    )


def add_sampling_arguments(
    parser: ArgumentParser, default_temperature: str = "0, unless --top-k or --top-p is set"
) -> None:
    parser.add_argument(
        "--seed", type=int, help="the random seed (default: a new one, which is printed on stderr)"
    )
    parser.add_argument(
        "--temperature",
        type=float,
        metavar="T",
        help=f"the softmax temperature; 0 is greedy decoding (default: {default_temperature})",
    )
    parser.add_argument(
        "--top-k", type=int, metavar="K", help="sample only from the K most probable tokens"
    )
    parser.add_argument(
        "--top-p",
        type=float,
        default=1.0,
        metavar="P",
        help="sample only from the most probable tokens with total probability P (default: 1)",
    )
    parser.add_argument(
        "--strength",
        type=float,
        metavar="S",
        help="the guidance strength: a higher one follows the topics more closely, and is less "
        "fluent (default: model.sampling_strength if topics are requested, and otherwise 0)",
    )
    parser.add_argument(
        "--min-tokens",
        type=int,
        default=0,
        metavar="N",
        help="generate at least N tokens for each sentence: words, or a pretrained decoder's "
        "subwords",
    )
    parser.add_argument(
        "--max-tokens",
        type=int,
        metavar="N",
        help="stop a sentence after N generated tokens (default: the longest training sentence's "
        "length, plus 1, plus --min-tokens)",
    )
    parser.add_argument(
        "--repetition-penalty",
        type=float,
        default=1.0,
        metavar="R",
        help="divide the probability of each token that the sentence already has by R (default: 1)",
    )
    parser.add_argument(
        "--no-repeat-ngram",
        type=int,
        metavar="N",
        help="allow no sequence of N tokens twice in a sentence; 0 is off "
        "(default: model.sampling_no_repeat_ngram)",
    )


def get_sampling_options(args: Namespace) -> Sampling:
    return {
        "seed": args.seed,
        "temperature": args.temperature,
        "top_k": args.top_k,
        "top_p": args.top_p,
        "strength": args.strength,
        "min_tokens": args.min_tokens,
        "max_tokens": args.max_tokens,
        "repetition_penalty": args.repetition_penalty,
        "no_repeat_ngram": args.no_repeat_ngram,
    }


def parse_topic(text: str) -> int | str:
    """Return an integer as a topic id, and any other text as a topic name."""
    return int(text) if text.strip().removeprefix("-").isdecimal() else text


def _parse_mixture(text: str) -> dict[str, float]:
    try:
        pairs = [item.rsplit(":", 1) for item in text.split(",")]
        mixture = {topic.strip(): float(weight) for topic, weight in pairs}
    except ValueError:
        raise ArgumentTypeError(
            f"expected topic:weight pairs such as 0:0.7,3:0.3, but got {text!r}"
        ) from None
    if len(mixture) < len(pairs):
        raise ArgumentTypeError(f"{text!r} lists a topic more than once")
    return mixture
