"""The n-gram overlap of generated sentences with their source sentences, computed by sacrebleu."""

from collections.abc import Sequence


def compute_overlap(outputs: Sequence[str], sources: Sequence[str]) -> dict[str, tuple[float, str]]:
    """Return corpus-level "bleu" and "chrf" in [0, 1], each with its protocol.

    `outputs` and `sources` are paired sentences, with tokens separated by spaces.
    """
    from sacrebleu import BLEU, CHRF  # slow to import

    metrics = {"bleu": BLEU(tokenize="none", force=True), "chrf": CHRF()}
    return {
        name: (
            metric.corpus_score(outputs, [sources]).score / 100,
            f"sacrebleu's corpus {name} / 100, {metric.get_signature()}",
        )
        for name, metric in metrics.items()
    }
