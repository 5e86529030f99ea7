"""The selection of the sampling temperature at validation, and the score of the current weights."""

from dataclasses import dataclass

from tavae_dist.evaluation.sample_evaluator import SampleEvaluator, TemperatureResult
from tavae_dist.models.ctermgan.config import CtermganConfig

# From 0.5 to 1.5. The middle one, which the binary search evaluates first, is 1.
_TEMPERATURES = [round(0.5 + 0.025 * index, 3) for index in range(41)]
# A selected temperature must satisfy `min_distinct` and `max_copied` by this margin. It is about
# two standard errors of a fraction that is estimated from 100 samples.
_COLLAPSE_MARGIN = 0.08
# The floor of the control score. Without it, the selection score would be 0 for all checkpoints
# whose control is at chance level.
_MIN_CONTROL_SCORE = 0.01


@dataclass(frozen=True)
class TemperatureSelection:
    result: TemperatureResult
    # The validation score, which is logged as `merit`: BLEU-4 * distinct * control ** 2. Higher is
    # better. It is None after mode collapse.
    selection_score: float | None
    warning: str | None = None


def select_temperature(
    sample_evaluator: SampleEvaluator, config: CtermganConfig
) -> TemperatureSelection:
    """Search for the lowest temperature whose samples are diverse, and return the best one tried.

    A lower temperature increases BLEU and decreases diversity, so this compares all checkpoints
    at about the same self-BLEU. A generator that repeats or copies sentences at temperature 1 has
    collapsed, even if a higher temperature would conceal that.
    """
    is_conditioned = config.condition != "none"

    def describe_collapse(result: TemperatureResult, margin: float) -> str | None:
        distinct, copied = result.metrics["distinct"], result.metrics["copied"]
        if distinct - margin < config.min_distinct:
            return f"only {distinct:.0%} of its samples were distinct (see model.min_distinct)"
        if copied + margin > config.max_copied:
            return f"{copied:.0%} of its samples were training sentences (see model.max_copied)"
        return None

    def describe_excess_self_bleu(result: TemperatureResult) -> str | None:
        excess = result.metrics["self_bleu_4"] - sample_evaluator.real_self_bleu
        if excess > config.self_bleu_margin:
            return (
                f"its self-BLEU-4 was {excess:.2f} above real text's (see model.self_bleu_margin)"
            )
        return None

    def compute_bleu_times_distinct(result: TemperatureResult) -> float:
        return result.metrics["bleu_4"] * result.metrics["distinct"]

    def compute_selection_score(result: TemperatureResult) -> float:
        control = sample_evaluator.compute_control_score(result) if is_conditioned else None
        if control is None:
            return compute_bleu_times_distinct(result)
        # Control is squared, because following the condition is the purpose of the model.
        return compute_bleu_times_distinct(result) * max(_MIN_CONTROL_SCORE, control) ** 2

    diverse_results = []
    low, high = 0, len(_TEMPERATURES) - 1
    while low <= high:
        middle = (low + high) // 2
        result = sample_evaluator.evaluate_samples(_TEMPERATURES[middle])
        if result.temperature == 1 and (failure := describe_collapse(result, margin=0)):
            break
        failure = describe_collapse(result, _COLLAPSE_MARGIN) or describe_excess_self_bleu(result)
        if failure:
            low = middle + 1
        else:
            diverse_results.append(result)
            high = middle - 1

    if not diverse_results:
        warning = (
            f"The generator collapsed: at temperature {result.temperature:g}, {failure}. "
            "Those weights were not selected."
        )
        return TemperatureSelection(sample_evaluator.add_topic_kl(result), None, warning)
    # For topics, the control score needs the topic KL, which needs additional samples. Like BLEU,
    # it improves as the temperature decreases, so it is computed only for the result with the
    # highest BLEU-4 * distinct.
    compute_score = (
        compute_selection_score if sample_evaluator.uses_labels else compute_bleu_times_distinct
    )
    best_result = sample_evaluator.add_topic_kl(max(diverse_results, key=compute_score))
    return TemperatureSelection(best_result, compute_selection_score(best_result))
