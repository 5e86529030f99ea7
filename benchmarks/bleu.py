"""BLEU and self-BLEU of orders 2 to 5, against the fast-bleu package, which must be installed."""

from fast_bleu import BLEU, SelfBLEU

from benchmarks.harness import BenchmarkInputs, TableRows, time_call
from tavae_dist.data.readers.text import read_lines
from tavae_dist.evaluation.score_files import IncrementalVocabulary
from tavae_dist.metrics.bleu import ORDERS, compute_bleu_scores

NGRAM_WEIGHTS = {order: [1 / order] * order for order in ORDERS}
MAX_FAST_BLEU_SENTENCES = 5000  # its time is quadratic in the sentence count


def compute_scores(samples: list[list[str]], references: list[list[str]]) -> list[float]:
    """Return BLEU of each order, followed by self-BLEU of each order."""
    vocabulary = IncrementalVocabulary()
    scores = compute_bleu_scores(vocabulary(samples), vocabulary(references))
    return [scores[f"{name}_{order}"] for name in ("bleu", "self_bleu") for order in ORDERS]


def compute_fast_bleu_scores(samples: list[list[str]], references: list[list[str]]) -> list[float]:
    bleu = BLEU(references, NGRAM_WEIGHTS).get_score(samples)
    self_bleu = SelfBLEU(samples, NGRAM_WEIGHTS).get_score()
    return [sum(scores[order]) / len(samples) for scores in (bleu, self_bleu) for order in ORDERS]


def run_benchmark(inputs: BenchmarkInputs) -> TableRows:
    sentences = [line.split() for line in read_lines(inputs.ptb_file)]
    for sentence_count in (1250, 5000, 20000):
        samples = sentences[:sentence_count]
        references = sentences[sentence_count : 2 * sentence_count]
        seconds, scores = min(time_call(compute_scores, samples, references) for _ in range(3))
        row: dict[str, object] = {"sentences": sentence_count, "seconds": seconds}
        if sentence_count <= MAX_FAST_BLEU_SENTENCES:
            fast_bleu_seconds, expected_scores = min(
                time_call(compute_fast_bleu_scores, samples, references) for _ in range(2)
            )
            max_difference = max(
                abs(score - expected)
                for score, expected in zip(scores, expected_scores, strict=True)
            )
            row |= {"ratio": fast_bleu_seconds / seconds, "difference": f"{max_difference:.0e}"}
        yield row
