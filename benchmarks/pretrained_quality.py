"""The control and fluency of recipe=pretrained, by judges that take no part in training.

python -m benchmarks.pretrained_quality ag_news test.csv
python -m benchmarks.pretrained_quality yelp DIRECTORY_OF_sentiment.dev.0_AND_1
python -m benchmarks.pretrained_quality augment

Each trains its run, unless the output directory has it, and downloads its judges.
"""

import argparse
import math
import statistics
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path

from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline
from sklearn.svm import LinearSVC
from transformers import pipeline

import tavae_dist
from benchmarks.harness import MINIMAL_EVALUATION, TableRows, print_table, run_tavae
from benchmarks.pretrained_corpora import (
    EXAMPLES_PER_INTENT,
    Row,
    read_intents,
    sample_intents,
    split_ag_news,
    split_yelp,
    write_rows,
)
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.distributed.devices import configure_cpu_runtime, select_inference_device
from tavae_dist.evaluation.fluency import FluencyScorer
from tavae_dist.storage.language_models import LanguageModelStore

FLUENCY_MODEL = "openai-community/gpt2"
SENTIMENT_MODEL = "distilbert/distilbert-base-uncased-finetuned-sst-2-english"
AG_NEWS_SAMPLES_PER_LABEL = 100
YELP_SAMPLES_PER_PROMPT = 25  # for each sentiment
YELP_PROMPTS = (
    *("the service was", "the food", "the staff", "my order", "the pizza is"),
    *("i thought the room", "we came here for lunch and", "the prices", "this place", "overall ,"),
)
AUGMENTED_COUNT = 40  # for each intent


def train_with_labels(corpus_path: Path, output_directory: Path) -> tavae_dist.Model:
    overrides = [f"data.path={corpus_path}", f"output={output_directory}", *MINIMAL_EVALUATION]
    result = run_tavae("train", "recipe=pretrained", "model.guide=labels", *overrides)
    return tavae_dist.load(result["run_dir"])


def build_text_scorer(output_directory: Path) -> Callable[[list[str]], dict[str, float]]:
    """Return a function that computes the GPT-2 perplexity and distinct-2 of texts."""
    directory = LanguageModelStore(output_directory).fetch("judge", FLUENCY_MODEL).directory
    scorer = FluencyScorer(directory, select_inference_device("auto"))
    tokenizer = Tokenizer(lowercase=True, pretokenized=False)

    def score_texts(texts: list[str]) -> dict[str, float]:
        nll_sum, token_count = scorer.sum_nll(texts)
        bigrams = [bigram for text in texts for bigram in pairwise(tokenizer(text))]
        return {
            "GPT-2 perplexity": math.exp(nll_sum / token_count),
            "distinct-2": len(set(bigrams)) / len(bigrams),
            "words": len(bigrams) / len(texts) + 1,
        }

    return score_texts


def measure_ag_news(args: argparse.Namespace) -> TableRows:
    generator_rows, judge_rows = split_ag_news(args.path)
    model = train_with_labels(write_rows(args.output / "ag_news.csv", generator_rows), args.output)
    vectorizer = TfidfVectorizer(sublinear_tf=True)
    judge = make_pipeline(vectorizer, LogisticRegression(alpha=0.1, max_iter=1000))
    judge.fit(*zip(*judge_rows, strict=True))
    score_texts = build_text_scorer(args.output)

    def score_rows(name: str, rows: list[Row]) -> dict[str, object]:
        texts, labels = map(list, zip(*rows, strict=True))
        write_rows(args.output / f"ag_news, {name}.csv", rows)
        return {"text": name, "accuracy": judge.score(texts, labels), **score_texts(texts)}

    yield score_rows("real", generator_rows[: AG_NEWS_SAMPLES_PER_LABEL * len(judge.classes_)])
    for strength in args.strengths:
        rows = [
            (text, label)
            for seed, label in enumerate(judge.classes_)
            for text in model.generate(
                AG_NEWS_SAMPLES_PER_LABEL, label=label, strength=strength, seed=seed + 4 * args.seed
            )
        ]
        yield score_rows(describe_strength(strength), rows)


def measure_yelp_prompts(args: argparse.Namespace) -> TableRows:
    generator_rows, other_rows = split_yelp(args.path)
    model = train_with_labels(write_rows(args.output / "yelp.csv", generator_rows), args.output)
    directory = LanguageModelStore(args.output).fetch("judge", SENTIMENT_MODEL).directory
    judge = pipeline("text-classification", str(directory), batch_size=16)
    score_texts = build_text_scorer(args.output)
    detokenize = Tokenizer(lowercase=True, pretokenized=False).detokenize

    def score_rows(name: str, rows: list[Row]) -> dict[str, object]:
        write_rows(args.output / f"yelp, {name}.csv", rows)
        texts = [detokenize(text) for text, _ in rows]
        accuracy = statistics.mean(
            prediction["label"].lower() == label
            for prediction, (_, label) in zip(judge(texts), rows, strict=True)
        )
        return {"text": name, "accuracy": accuracy, **score_texts(texts)}

    yield score_rows("real", other_rows[: 2 * YELP_SAMPLES_PER_PROMPT * len(YELP_PROMPTS)])
    for strength in args.strengths:
        rows = [
            (text, label)
            for seed, prompt in enumerate(YELP_PROMPTS)
            for label in ("negative", "positive")
            for text in model.generate(
                YELP_SAMPLES_PER_PROMPT, label=label, prompt=prompt, strength=strength, seed=seed
            )
        ]
        yield score_rows(describe_strength(strength), rows)


def measure_augmentation(args: argparse.Namespace) -> TableRows:
    """The run's validation and test files are small samples of CLINC150's validation split."""
    real_rows = sample_intents("train", EXAMPLES_PER_INTENT, args.seed)
    corpus_directory = args.output / f"intents_{args.seed}"
    write_rows(corpus_directory / "train.csv", real_rows)
    for seed, name in enumerate(("valid", "test")):
        write_rows(corpus_directory / f"{name}.csv", sample_intents("valid", 1, seed))
    model = train_with_labels(corpus_directory, args.output)
    new_rows = [(example.text, example.label) for example in model.augment(AUGMENTED_COUNT, seed=0)]
    write_rows(args.output / f"intents_{args.seed}, augmented.csv", new_rows)

    yield from score_augmentation(real_rows, new_rows)


def score_augmentation(real_rows: list[Row], new_rows: list[Row]) -> TableRows:
    """Compare linear SVMs on CLINC150's test split. A weight of 4 balances real and new rows."""
    test_texts, test_labels = zip(*read_intents("test"), strict=True)

    def compute_accuracy(rows: list[Row], max_ngram: int) -> float:
        vectorizer = TfidfVectorizer(ngram_range=(1, max_ngram), sublinear_tf=True)
        classifier = make_pipeline(vectorizer, LinearSVC(random_state=0))
        return 100 * classifier.fit(*zip(*rows, strict=True)).score(test_texts, test_labels)

    for features, max_ngram in (("words", 1), ("words and bigrams", 2)):
        for weight in (1, AUGMENTED_COUNT // EXAMPLES_PER_INTENT):
            real_accuracy = compute_accuracy(real_rows * weight, max_ngram)
            augmented_accuracy = compute_accuracy(real_rows * weight + new_rows, max_ngram)
            yield {
                "features": features,
                "weight of real rows": weight,
                "real": real_accuracy,
                "augmented": augmented_accuracy,
                "gain": augmented_accuracy - real_accuracy,
            }


def describe_strength(strength: float | None) -> str:
    return "default" if strength is None else f"strength {strength:g}"


def main() -> None:
    benchmarks = {
        "ag_news": measure_ag_news,
        "yelp": measure_yelp_prompts,
        "augment": measure_augmentation,
    }
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("name", choices=benchmarks)
    parser.add_argument("path", type=Path, nargs="?", help="the corpus, for ag_news and yelp")
    parser.add_argument("--strengths", type=float, nargs="+", default=[None])
    parser.add_argument(
        "--seed", type=int, default=0, help="for ag_news's samples and augment's real examples"
    )
    parser.add_argument("--output", type=Path, default=Path("runs/benchmarks"))
    args = parser.parse_args()
    if args.name != "augment" and not args.path:
        parser.error(f"{args.name} needs the path of its corpus")
    configure_cpu_runtime()
    print_table(list(benchmarks[args.name](args)))


if __name__ == "__main__":
    main()
