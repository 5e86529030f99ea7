"""The JSON documents in run and sweep directories. Their keys are part of the stored format."""

from typing import Any, NotRequired, TypedDict

ConfigTree = dict[str, Any]  # a config as JSON, nested by section
Settings = dict[str, Any]  # config values by dotted key, such as "model.topics"


class JobRecord(TypedDict):
    """job.json: the SLURM job that was last submitted."""

    id: str
    log: str  # the path of the job's log file


class StateDetails(TypedDict, total=False):
    """The optional keys of state.json. `RunState` defines them."""

    step: int
    steps: int | None
    error: str | None
    trained_at: float | None


class StateRecord(StateDetails):
    """state.json: the status and progress that the run or sweep last wrote."""

    status: str


class CorpusStatistics(TypedDict):
    documents: dict[str, int]  # the document count by split
    sentences: dict[str, int]  # the sentence count by split
    words: dict[str, int]  # the word count by split
    vocabulary: int  # the vocabulary size
    topic_vocabulary: int  # the size of the topic model's vocabulary


class RunRecord(TypedDict):
    """run.json: the definition of a run."""

    id: str  # the hash of the config, the seed and `fingerprint`
    variant: str  # the hash of the config alone, which is equal for all seeds and corpora
    data: str  # the corpus name
    fingerprint: str  # the hash of the prepared corpus
    text_fingerprint: NotRequired[str]  # the hash of its texts, for a pretrained decoder
    pretrained_revision: NotRequired[str]  # the Hub commit of model.pretrained, if it has one
    longest_sentence: int  # the maximum sentence length in the corpus
    statistics: CorpusStatistics
    corpus: str  # the prepared corpus's directory, relative to the run directory
    changes: Settings  # the settings that differ from the recipe
    config: ConfigTree


class TopicRecord(TypedDict):
    id: int
    words: list[str]  # the topic's top words
    name: str | None
    label: NotRequired[str | None]  # the corpus label that the topic was matched with
    samples: NotRequired[list[str]]  # sentences generated for the topic


class TraversalRecord(TypedDict):
    """Sentences decoded along a path in latent space."""

    title: str
    rows: list[list[str]]  # pairs of a position on the path and its decoded sentence


class RunResult(TypedDict):
    """A run's result.json."""

    steps: int  # the number of training steps
    best_step: int  # the step of the weights selected on the validation split
    warnings: list[str]
    metrics: dict[str, float]
    protocols: dict[str, str]  # a description of how each metric was computed, by metric name
    eval: dict[str, int | str]  # the eval.* settings that the metrics were computed with
    topics: NotRequired[list[TopicRecord]]
    curve: NotRequired[list[dict[str, float]]]  # the metrics at each sampling temperature
    journeys: NotRequired[list[TraversalRecord]]  # latent interpolations and traversals


class RungRecord(TypedDict):
    """An entry of rungs.json: the sweep objective and its factors at one step."""

    step: int
    metrics: dict[str, float]
    protocols: dict[str, str]


class ProvenanceRecord(TypedDict):
    """An entry of provenance.json: the environment in which a run was started or resumed."""

    started: str  # the start time
    from_step: int
    command: list[str]
    version: str  # the version of tavae-dist
    source_hash: str
    python: str
    torch: str
    host: str
    slurm_job: str | None
    device: str
    threads: int
    strategy: str
    zero: int | None  # the DeepSpeed ZeRO stage
    ranks: int  # the world size


class MetricSummary(TypedDict):
    """One metric, aggregated over seeds."""

    mean: float
    sd: float | None  # the sample standard deviation; None for one seed
    n: int  # the number of seeds


class TuneSettings(TypedDict):
    """The tune.* settings, with `trials` resolved. `TuneConfig` defines them."""

    search: str
    trials: int
    rungs: int
    reduction: int
    seed: int
    seeds: int
    parallel: int | None
    gpus: float


class SearchDimension(TypedDict, total=False):
    """The values of one searched setting: either `choices`, or a range with all the other keys."""

    choices: list[Any]
    low: float
    high: float
    log: bool  # whether the range has a logarithmic scale
    points: int  # the number of values in a grid search
    whole: bool  # whether the setting is an integer


class SweepRecord(TypedDict):
    """sweep.json: the definition of a sweep."""

    id: str
    name: str
    tune: TuneSettings
    search: dict[str, SearchDimension]  # the search space, by dotted key
    corpora: dict[str, Settings]  # the fixed settings, by corpus name
    own_values: Settings  # the recipe's values of the searched settings
    seed: int  # the training seed of the search runs
    ranks: int  # the world size of each run
    device: str
    strategy: str
    command: NotRequired[Settings]  # the overrides of the last `tavae tune`
    code: NotRequired[str]  # the name of the sweep's code snapshot


class RetrainedRuns(TypedDict):
    """The runs that retrained a best trial on one corpus with new seeds."""

    run_dirs: list[str]  # the directory names of the finished runs
    faults: list[str]  # `TrialRun.fault` of each run that has one
    metrics: dict[str, MetricSummary]
    protocols: dict[str, str]


class BestTrial(TypedDict):
    """The trial with the highest objective on one corpus, or on all corpora together."""

    corpora: list[str]
    trial: int  # `Trial.number`
    settings: Settings
    objective: float  # the objective in the search
    config: str  # the name of the YAML file with the trial's settings
    retrained_objective: float | None  # the objective with new seeds
    retrained: dict[str, RetrainedRuns]  # by corpus name


class SweepResult(TypedDict):
    """A sweep's result.json."""

    tune: TuneSettings
    trials: int  # the trial count
    runs: dict[str, int]  # the run count by status
    best: list[BestTrial]
