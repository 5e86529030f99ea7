"""`tavae augment`, which writes the result of `Model.augment` to a file.

Imports inside functions are slow ones; see the package's docstring.
"""

from argparse import ArgumentParser, Namespace
from typing import TypedDict

from tavae_dist.cli.command import Command
from tavae_dist.cli.model_arguments import add_model_arguments, get_positional_arguments, load_model
from tavae_dist.cli.sampling import log_drawn_seed
from tavae_dist.cli.sampling_arguments import add_sampling_arguments, get_sampling_options
from tavae_dist.files import make_absolute


class AugmentResult(TypedDict):
    file: str
    seed: int
    count: int  # the examples in the file
    missing_counts: dict[str, int]  # by label, for each label with fewer than -n examples
    failed: bool  # whether there is such a label


class AugmentCommand(Command[AugmentResult]):
    """Generate new examples for every label, and write them as `text,label` CSV or JSON Lines.

    No example equals another or a training sentence, ignoring case and punctuation. If a label
    gets fewer than -n, the file is still written, and the exit code is 1.

    tavae augment 3f9c -n 40 --to more.csv
    tavae augment 3f9c --to more.jsonl --strength 5 --no-repeat-ngram 2 --seed 1
    """

    name = "augment"
    summary = "write new examples for every label to a file"

    def add_arguments(self, parser: ArgumentParser) -> None:
        add_model_arguments(parser)
        parser.add_argument(
            "-n", type=int, default=10, help="the number of examples per label (default: 10)"
        )
        parser.add_argument(
            "--to", type=make_absolute, required=True, metavar="FILE", help="a .csv or .jsonl file"
        )
        parser.add_argument("--force", action="store_true", help="overwrite FILE if it exists")
        parser.add_argument(
            "--encoder",
            default="auto",
            metavar="MODEL",
            help="the sentence encoder that checks each example against its label's real examples: "
            "a Hub id, a directory or none (default: all-MiniLM-L6-v2, which is downloaded, for a "
            "pretrained decoder or with --examples, and otherwise none)",
        )
        parser.add_argument(
            "--examples",
            type=make_absolute,
            metavar="FILE",
            help="those real examples, with labels (default: the run's training sentences)",
        )
        add_sampling_arguments(parser, default_temperature="the model's sampling temperature")

    def run(self, args: Namespace) -> AugmentResult:
        from tavae_dist.api.examples import check_examples_path

        get_positional_arguments(args, expected_count=0)
        check_examples_path(args.to, args.force)
        real_examples = None
        if args.examples:
            from tavae_dist.cli.input_file import read_labeled_file

            real_examples = read_labeled_file(args.examples)
        encoder = None if args.encoder == "none" else args.encoder
        examples = load_model(args).augment(
            args.n, encoder=encoder, examples=real_examples, **get_sampling_options(args)
        )
        log_drawn_seed(examples.seed, args)
        examples.save(args.to, args.force)
        return {
            "file": str(args.to),
            "seed": examples.seed,
            "count": len(examples),
            "missing_counts": examples.missing_counts,
            "failed": bool(examples.missing_counts),
        }

    def render(self, result: AugmentResult) -> str:
        summary = f"Wrote {result['count']} examples to {result['file']}"
        if missing_count := sum(result["missing_counts"].values()):
            summary += f", {missing_count} fewer than requested"
        return summary
