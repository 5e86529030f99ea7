"""Estimated hours of each study, extrapolated from the last results of the `steps` benchmark."""

from collections.abc import Sequence
from typing import NamedTuple, TypedDict

from benchmarks.harness import BenchmarkInputs, TableRows
from tavae_dist.config.compose import compose_study
from tavae_dist.config.identity import compute_pretraining_id
from tavae_dist.config.schema import RunConfig
from tavae_dist.files import read_json
from tavae_dist.launch.study import expand_configurations
from tavae_dist.models.ctermgan.config import CtermganConfig
from tavae_dist.runner.compose import compose_run


class CorpusSize(NamedTuple):
    token_count: float  # of the training split
    tokens_per_sentence: int
    vocabulary_size: int


# The sizes of the corpora that were not available for measurement are estimates.
CORPUS_SIZES = {
    "apnews": CorpusSize(16e6, 22, 22_760),
    "imdb": CorpusSize(20e6, 23, 27_764),
    "bnc": CorpusSize(18e6, 24, 22_154),
    "ptb": CorpusSize(930e3, 22, 10_000),
    "yelp15": CorpusSize(5.6e6, 76, 20_004),
    "clinc150": CorpusSize(140e3, 9, 3_000),
    "coco": CorpusSize(110e3, 12, 2_700),
    "emnlp_news": CorpusSize(7.8e6, 29, 5_230),
    "apnews_whole": CorpusSize(3.3e6, 61, 32_430),
    "bnc_whole": CorpusSize(900e3, 61, 41_496),
    "cr": CorpusSize(13e3, 11, 900),
    "mr": CorpusSize(36e3, 11, 2_500),
}
# Per token, the relational memory's matmuls cost as much as the logits of this many words.
MEMORY_COST_IN_LOGITS = 3584


class StepReport(TypedDict):
    """The keys of a `tavae bench` result that the estimates use."""

    vocab: int
    tokens_per_second: float


class StudyHours(NamedTuple):
    longest_run: float
    total_per_seed: float


def run_benchmark(inputs: BenchmarkInputs) -> TableRows:
    # In the order of `benchmarks.steps`. CTERM-GAN's two reports on COCO are not used.
    reports: list[StepReport] = read_json(inputs.output_directory / "steps.json")
    tavae_reports, ctermgan_reports = reports[:2], reports[4:]
    for study_name in ("tavae_all", "ctermgan_all"):
        study = compose_study(study_name, {})
        for corpus_name in study.data:
            requests = expand_configurations(
                study, {"data": corpus_name}, set(study.configurations)
            )
            all_configs = [compose_run(overrides) for _, overrides in requests]
            configs = [
                config
                for config in all_configs
                if config.recipe == "paper" and config.model.family != "lda"
            ]
            corpus = CORPUS_SIZES[corpus_name]
            if study_name == "tavae_all":
                hours = _estimate_tavae_hours(configs, corpus, *tavae_reports)
            else:
                hours = _estimate_ctermgan_hours(configs, corpus, *ctermgan_reports)
            yield {
                "study": study_name,
                "corpus": corpus_name,
                "runs": study.seeds * len(configs),
                "hours, longest run": hours.longest_run,
                "hours, all runs": study.seeds * hours.total_per_seed,
            }


def _estimate_tavae_hours(
    configs: Sequence[RunConfig],
    corpus: CorpusSize,
    small_vocabulary_report: StepReport,
    large_vocabulary_report: StepReport,
) -> StudyHours:
    """Assume that a token's cost is linear in the vocabulary size, through the two reports."""
    small_size, large_size = small_vocabulary_report["vocab"], large_vocabulary_report["vocab"]
    small_cost = _compute_hours_per_token(small_vocabulary_report)
    large_cost = _compute_hours_per_token(large_vocabulary_report)
    slope = (large_cost - small_cost) / (large_size - small_size)
    hours_per_token = small_cost + slope * (corpus.vocabulary_size - small_size)
    hours = [_count_training_tokens(config, corpus) * hours_per_token for config in configs]
    return StudyHours(max(hours), sum(hours))


def _estimate_ctermgan_hours(
    configs: Sequence[RunConfig],
    corpus: CorpusSize,
    pretraining_report: StepReport,
    adversarial_report: StepReport,
) -> StudyHours:
    """Add pretraining and adversarial rounds. A pretraining that runs share is counted once."""
    pretraining_cost = _scale_ctermgan_cost(pretraining_report, corpus.vocabulary_size)
    adversarial_cost = _scale_ctermgan_cost(adversarial_report, corpus.vocabulary_size)
    pretraining_hours = {}
    adversarial_hours = []
    for config in configs:
        assert isinstance(config.model, CtermganConfig)
        pretraining_id = compute_pretraining_id(config, "")
        pretraining_hours[pretraining_id] = (
            _count_training_tokens(config, corpus) * pretraining_cost
        )
        tokens_per_round = config.train.batch_size * corpus.tokens_per_sentence
        adversarial_hours.append(config.model.rounds * tokens_per_round * adversarial_cost)
    return StudyHours(
        longest_run=max(pretraining_hours.values()) + max(adversarial_hours),
        total_per_seed=sum(pretraining_hours.values()) + sum(adversarial_hours),
    )


def _scale_ctermgan_cost(report: StepReport, vocabulary_size: int) -> float:
    """Return the hours per token at `vocabulary_size`."""
    scale = (MEMORY_COST_IN_LOGITS + vocabulary_size) / (MEMORY_COST_IN_LOGITS + report["vocab"])
    return scale * _compute_hours_per_token(report)


def _compute_hours_per_token(report: StepReport) -> float:
    return 1 / report["tokens_per_second"] / 3600


def _count_training_tokens(config: RunConfig, corpus: CorpusSize) -> float:
    assert isinstance(config.train.epochs, int | float)  # recipe=paper sets a number, not "auto"
    return config.train.epochs * corpus.token_count
