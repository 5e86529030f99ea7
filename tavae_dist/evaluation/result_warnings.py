"""The warnings of a final evaluation that all model families have in common."""

from tavae_dist.data.corpus import Corpus
from tavae_dist.evaluation.result import EvaluationResult

HIGH_PPL_ADVICE = "The model is undertrained or overfitted, or train.learning_rate is too high."
_MIN_HELD_OUT_SENTENCE_COUNT = 30
_SPLIT_TITLES = {"test": "test", "valid": "validation"}


def collect_result_warnings(
    evaluation: EvaluationResult,
    corpus: Corpus,
    high_ppl_advice: str = HIGH_PPL_ADVICE,
    uniform_perplexity: float | None = None,
) -> list[str]:
    """Return at most three warnings: a `ppl` above uniform, withheld metrics, and small splits.

    `uniform_perplexity` defaults to that of a guess over the corpus's words.
    """
    warnings = []
    uniform_perplexity = uniform_perplexity or len(corpus.vocabulary)
    for name in ("ppl", "valid_ppl"):
        if (ppl := evaluation.metrics[name]) > uniform_perplexity:
            warnings.append(
                f"{name} is {ppl:.4g}, worse than a uniform guess ({uniform_perplexity:.7g}). "
                f"{high_ppl_advice}"
            )
            break

    if withheld := evaluation.withheld_metrics:
        names = ", ".join(sorted({name for name, _ in withheld}))
        classifiers = "; ".join(sorted({classifier for _, classifier in withheld}))
        warnings.append(
            f"Withheld {names}, because a classifier is near chance on real held-out text: "
            f"{classifiers}."
        )

    small_splits = [
        f"{count} in the {title} split"
        for split_name, title in _SPLIT_TITLES.items()
        if (count := len(corpus.splits[split_name])) < _MIN_HELD_OUT_SENTENCE_COUNT
    ]
    if small_splits:
        warnings.append(f"Too few sentences for reliable metrics: {' and '.join(small_splits)}.")
    return warnings
