"""The types and valid ranges of the run, study and cluster settings.

The YAML files in `configs/` and `cluster/` hold the values and document each setting.

A setting that is added after a release needs a default here that preserves the earlier behavior.
Settings that equal such a default are excluded from the run id, so stored runs keep their ids.
"""

from collections.abc import Container, Mapping
from pathlib import Path
from typing import Annotated, Any, ClassVar, Literal

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    NonNegativeFloat,
    PositiveFloat,
    PositiveInt,
    SerializeAsAny,
    StrictBool,
    ValidationInfo,
    field_validator,
)

from tavae_dist.config.epochs import EpochRule
from tavae_dist.files import make_absolute

FractionBelowOne = Annotated[float, Field(ge=0, lt=1)]
Fraction = Annotated[float, Field(ge=0, le=1)]
Dropout = Annotated[float, Field(ge=0, le=0.99)]
Temperature = Annotated[float, Field(ge=1e-6, le=1e6)]
SplitFraction = Annotated[float, Field(gt=0, lt=0.5)]
Seed = Annotated[int, Field(ge=0, lt=2**32)]
AtLeastTwo = Annotated[int, Field(ge=2)]
Exponent = Annotated[float, Field(ge=0, le=10)]
CommaSeparated = BeforeValidator(
    lambda value: value if isinstance(value, list | tuple) else str(value).split(",")
)
# The layouts of a plain text file. docs/data.md defines each.
LineFormat = Literal["whole", "labelled", "documents", "paragraphs", "file"]
# The version of the rules for tokenizing and splitting. A stored run keeps its version.
PreparationVersion = Annotated[int, Field(ge=1, le=2)]
# Made absolute, because jobs and later commands may run in a different working directory.
UserPath = Annotated[Path, AfterValidator(make_absolute)]


class ConfigSection(BaseModel):
    """The base class of all configs, which are immutable and reject unknown keys."""

    model_config = ConfigDict(
        extra="forbid",
        frozen=True,
        allow_inf_nan=False,
        coerce_numbers_to_str=True,
        defer_build=True,
    )


class RemoteFile(ConfigSection):
    """A downloadable file of a corpus, with its expected hash."""

    path: str  # relative to DownloadConfig.url
    sha256: str | None = None
    git_blob: str | None = None  # the git blob hash, for a file whose SHA-256 is not known


class DownloadConfig(ConfigSection):
    """The `data.download.*` settings."""

    url: str
    folder: str | None = None  # the subdirectory of downloads/; defaults to the corpus name
    # By local file name, which determines the split and label. None requires a manual download.
    files: dict[str, RemoteFile] | None = None


class ReaderConfig(ConfigSection):
    """The `data.*` settings that determine how files are parsed into texts, labels and splits."""

    exclude: Annotated[tuple[str, ...], CommaSeparated] = ()  # glob patterns of files to skip
    encoding: str | None = None
    lines: LineFormat | Literal["auto"] = "auto"
    delimiter: Annotated[str, Field(min_length=1, pattern=r"^[^\r\n]+$")] | None = None
    quote: Literal["auto", "double", "single", "none"] = "auto"
    header: bool | None = None
    sheet: str | None = None
    text: str = "auto"  # the text column: a name, a 1-based number, or "auto"
    label: str | None = "auto"  # the label column, in the same format; None reads no labels
    split: str | None = "auto"  # the split column; None also ignores the splits in file names
    multi_label: Literal["error", "first", "combine"] = "error"


class DataConfig(ReaderConfig):
    """The `data.*` settings."""

    name: str | None
    path: UserPath | None
    shipped: bool  # whether the corpus is included in the package
    download: DownloadConfig | None
    cache: UserPath | None
    preparation_version: PreparationVersion = 1
    lowercase: bool
    pretokenized: bool
    max_length: PositiveInt
    split_long: bool = False
    min_count: PositiveInt
    max_words: Annotated[int, Field(ge=1, le=1_000_000)]  # the maximum vocabulary size
    # The fractions of the training documents that are moved to a split that the corpus lacks.
    valid_share: SplitFraction
    test_share: SplitFraction
    split_seed: Seed
    language: str = "en"
    stopwords: UserPath | None
    topic_min_documents: PositiveInt | None
    topic_drop_top: FractionBelowOne  # the most frequent fraction of words, excluded from topics
    glove: UserPath | None


class TrainConfig(ConfigSection):
    """The `train.*` settings."""

    epochs: PositiveInt | Literal["auto"]
    max_steps: PositiveInt | None
    max_tokens: PositiveInt | None = None
    batch_size: AtLeastTwo  # global; batch normalization and MMD need two or more sentences
    drop_last: bool = True
    accumulation: PositiveInt = 1  # the number of micro-batches per step
    precision: Literal["fp32", "bf16"] = "fp32"
    learning_rate: PositiveFloat
    weight_decay: NonNegativeFloat
    decoupled_decay: bool = False
    clip_norm: PositiveFloat
    validate_every: PositiveInt | None
    validation_samples: PositiveInt
    validation_logits: PositiveInt | None = None  # limits the cost of a validation, in logits
    checkpoint_every: PositiveInt
    log_every: PositiveInt

    @property
    def epoch_count(self) -> int:
        assert self.epochs != "auto", "define_run resolves train.epochs"
        return self.epochs


class EvalConfig(ConfigSection):
    """The `eval.*` settings."""

    samples: PositiveInt | Literal["auto"]  # latent or condition samples per sentence, for `ppl`
    sentences: Annotated[int, Field(ge=20, le=100_000)]  # the number of generated sentences
    max_sentences: PositiveInt | None = None  # limits the sentences of a split that `ppl` uses
    fluency: Annotated[str, Field(min_length=1)] | None = None  # a Hub id or a directory
    fluency_fingerprint: str | None = None  # the hash of that model's files; not set by the user

    @property
    def explicit_settings(self) -> dict[str, int | str]:
        """The settings that are not None."""
        return self.model_dump(exclude_none=True)


class ObjectiveConfig(ConfigSection):
    """The `objective.*` settings. A sweep maximizes a product of five factors with exponents."""

    # The fractions of the training steps at which the objective is evaluated.
    rungs: Annotated[tuple[Annotated[float, Field(gt=0, le=1)], ...], CommaSeparated] = ()
    sentences: Annotated[int, Field(ge=20, le=100_000)] = 1000
    judge: Literal["auto", "labels", "topics"] = "auto"  # the classes that `control` is scored on
    likelihood: Exponent = 1.0
    bleu: Exponent = 0.0
    diversity: Annotated[Exponent, Field(gt=0)] = 1.0
    control: Annotated[Exponent, Field(gt=0)] = 1.0
    latent: Exponent = 1.0

    @field_validator("rungs")
    @classmethod
    def _normalize_rungs(cls, rungs: tuple[float, ...]) -> tuple[float, ...]:
        """Sort and deduplicate `rungs`. Unless there is none, add a final rung at 1.0."""
        return tuple(sorted({*rungs, 1.0})) if rungs else ()

    @field_validator("bleu")
    @classmethod
    def _check_fluency_is_measured(cls, bleu: float, info: ValidationInfo) -> float:
        if not bleu and info.data.get("likelihood") == 0:
            raise ValueError(
                "objective.bleu and objective.likelihood are both 0. Set one above 0; "
                "otherwise the objective does not measure fluency"
            )
        return bleu


class StrategyConfig(ConfigSection):
    """The `strategy.*` settings, which select how training is distributed."""

    name: Literal["auto", "single", "ddp", "deepspeed"]
    zero: Annotated[int, Field(ge=0, le=3)] = 1  # the DeepSpeed ZeRO stage
    offload: bool = False
    gradient_checkpointing: bool = False  # recompute a pretrained decoder's blocks in `backward`

    @field_validator("offload")
    @classmethod
    def _reject_offload(cls, offload: bool) -> bool:
        if offload:
            raise ValueError(
                "offloading to host memory is not supported. Set strategy.offload=false. To fit a "
                "large pretrained decoder, use LoRA (model.lora_rank), "
                "strategy.gradient_checkpointing=true, or strategy.zero=3 on more ranks"
            )
        return offload

    @property
    def shards_weights(self) -> bool:
        return self.name == "deepspeed" and self.zero == 3

    def resolve_for_world_size(self, world_size: int) -> "StrategyConfig":
        """Return a config in which the name `auto` is replaced with `ddp` or `single`."""
        if self.name != "auto":
            return self
        return self.model_copy(update={"name": "ddp" if world_size > 1 else "single"})


class ModelConfig(ConfigSection):
    """The `model.*` settings. Each model family defines a subclass in its own directory."""

    name: str
    family: str

    # False for a model that is not trained by gradient descent, and so ignores `train.*`.
    uses_trainer: ClassVar[bool] = True
    # How an epoch count of `auto` is resolved, by dotted key.
    epoch_rules: ClassVar[Mapping[str, EpochRule]] = {}
    # Runs that differ only in these fields share their pretraining phases.
    fields_excluded_from_pretraining_id: ClassVar[tuple[str, ...]] = ()

    @property
    def sweep_phase_name(self) -> str:
        """The phase in which a sweep evaluates the objective. Only equal phases are comparable."""
        return "train"

    def downcast[Subclass: ModelConfig](self, subclass: type[Subclass]) -> Subclass:
        """Return this config, typed as its family's `subclass`."""
        assert isinstance(self, subclass)
        return self


ModelConfigClasses = Mapping[str, type[ModelConfig]]  # by the value of `model.family`


def _validate_model_config(value: Any, info: ValidationInfo) -> Any:
    """Validate `value` with its family's class. `info.context` must be a `ModelConfigClasses`."""
    if not isinstance(value, dict):
        return value
    assert info.context
    family = str(value.get("family"))
    if family not in info.context:
        raise ValueError(
            f"model.family={family} is unknown. Choose from: {', '.join(info.context)}"
        )
    return info.context[family].model_validate(value)


FamilyModelConfig = Annotated[SerializeAsAny[ModelConfig], BeforeValidator(_validate_model_config)]


class ModelMetadata(ConfigSection):
    """The metadata that inference needs in addition to the weights and the vocabulary."""

    run: str  # the run id
    data: str  # the corpus name
    model: FamilyModelConfig
    topic_names: list[str]
    lowercase: bool
    pretokenized: bool
    preparation_version: PreparationVersion = 1
    max_length: int
    longest_sentence: int  # the maximum sentence length in the training split


class RunConfig(ConfigSection):
    """All settings of one training run."""

    model: FamilyModelConfig
    data: DataConfig
    train: TrainConfig
    eval: EvalConfig
    objective: ObjectiveConfig = ObjectiveConfig()
    strategy: StrategyConfig
    recipe: str
    seed: Seed
    output: UserPath
    ranks: PositiveInt | None  # the world size; None is 1, or that of torchrun or srun
    device: Literal["auto", "cpu", "cuda"]

    @property
    def corpus_cache(self) -> Path:
        return self.data.cache or self.output / "corpora"


class TableConfig(ConfigSection):
    """A table of a study's report."""

    title: str
    note: str = ""
    rows: Annotated[list[str], Field(min_length=1)]  # keys of StudyConfig.configurations
    metrics: Annotated[list[str], Field(min_length=1)]
    data: list[str] | None = None  # the study's corpora that have this table; None is all
    plot: str | None = None  # the setting to plot the metrics against, or "rows"


class StudyConfig(ConfigSection):
    """A set of runs (configurations x corpora x seeds) and the tables of their report."""

    title: str = ""
    data: Annotated[list[str], Field(min_length=1)]  # corpus names
    seeds: PositiveInt  # the seed count
    settings: dict[str, object]  # overrides for every run
    corpus_settings: dict[str, dict[str, object]] = {}  # overrides by corpus name
    # Overrides by configuration name.
    configurations: Annotated[dict[str, dict[str, object]], Field(min_length=1)]
    tables: dict[str, TableConfig] = {}
    showcase: list[str] = []  # the configurations whose curves, topics and samples are reported
    quotes: Literal["tavae", "ctermgan"] | None = None  # the paper whose results the report cites

    @field_validator("tables", "showcase")
    @classmethod
    def _check_configuration_names(cls, value: Any, info: ValidationInfo) -> Any:
        if isinstance(value, list):
            names = value
        else:
            names = [row for table in value.values() for row in table.rows]
        # `configurations` is absent from `info.data` if it failed its own validation.
        if unknown_names := set(names) - set(info.data.get("configurations", names)):
            raise ValueError(f"{min(unknown_names)} is not among the configurations")
        return value

    def select_tables(self, corpus: str | None) -> dict[str, TableConfig]:
        """Return the tables for `corpus`, or all tables if the study does not list `corpus`."""
        return {
            name: table
            for name, table in self.tables.items()
            if table.data is None or corpus in table.data or corpus not in self.data
        }

    def is_excluded(self, configuration: str, override_keys: Container[str]) -> bool:
        """Return whether both `configuration` and the user's overrides set the recipe.

        With recipe=quick, such a configuration would either train slowly with its own recipe, or
        be reported under the name of a recipe that it did not use.
        """
        return "recipe" in override_keys and "recipe" in self.configurations[configuration]

    def select_configurations(self, corpus: str | None) -> list[str]:
        """Return the configurations that are in a table for `corpus`, or in no table at all."""
        all_rows = {row for table in self.tables.values() for row in table.rows}
        corpus_rows = {row for table in self.select_tables(corpus).values() for row in table.rows}
        return [name for name in self.configurations if name in corpus_rows or name not in all_rows]


class LocalClusterConfig(ConfigSection):
    """The `cluster.*` settings for running jobs on this machine."""

    kind: Literal["local"]
    parallel: PositiveInt  # the number of concurrent jobs, each with `runs_per_gpu` runs
    runs_per_gpu: PositiveInt = 1


class SlurmClusterConfig(ConfigSection):
    """The `cluster.*` settings for submitting jobs to SLURM."""

    kind: Literal["slurm"]
    partition: str | None
    account: str | None
    qos: str | None
    # The job time limit. The signal to save a checkpoint arrives up to 150 s before it expires.
    minutes: Annotated[int, Field(ge=5)]
    nodes: PositiveInt
    gpus_per_rank: Annotated[int, Field(ge=0, le=1)]
    gpu_type: str | None = None
    runs_per_gpu: PositiveInt = 1
    cpus_per_rank: PositiveInt
    memory: str | None
    memory_per: Literal["node", "cpu", "gpu"] = "node"
    array_limit: PositiveInt
    # Shell commands that run at the start of each job.
    setup: Annotated[
        list[str], BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
    ]
    sbatch: dict[str, StrictBool | str]  # extra sbatch options; true is a flag without a value
