"""Loading of an output directory's runs, grouped by study, configuration and corpus."""

import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from tavae_dist.config.identity import affects_run_id
from tavae_dist.config.schema import StudyConfig, TableConfig
from tavae_dist.errors import InputError
from tavae_dist.models.registry import FAMILIES
from tavae_dist.storage.base_directory import RunState
from tavae_dist.storage.records import RunRecord, RunResult
from tavae_dist.storage.run_directory import RunDirectory
from tavae_dist.storage.study_record import StudyEntry, StudyRecord
from tavae_dist.storage.sweep_directory import SweepDirectory

log = logging.getLogger(__name__)

# The metrics of each table, by title, for a study that defines no tables.
_DEFAULT_TABLE_METRICS = {
    "Likelihood": ["ppl", "ppl_reconstruction", "kl_s", "kl_t"],
    "Control": ["steering", "label_accuracy", "topic_recovery", "topic_kl", "topic_kl_shuffled"],
    "Fluency": ["fluency", "real_fluency", "distinct_2", "real_distinct_2"],
    "Topics": ["npmi", "c_v", "topic_diversity", "topic_entropy", "latent_accuracy"],
    "Samples": ["bleu_4", "self_bleu_4", "bleu_f1_4", "novelty", "distinct", "copied"],
    "Rewriting": ["reconstruction_chrf", "shuffled_chrf", "transfer_accuracy", "transfer_chrf"],
}


@dataclass(frozen=True)
class LoadedRun:
    """A run in any state, including the report-only statuses "missing" and "unreadable"."""

    directory: RunDirectory
    state: RunState
    record: RunRecord | None = None  # None if the run is missing or unreadable
    result: RunResult | None = None  # None unless the status is "done"


@dataclass(frozen=True)
class FinishedRun:
    directory: RunDirectory
    record: RunRecord
    result: RunResult


@dataclass(frozen=True)
class CorpusInfo:
    """A prepared corpus that a study has runs on."""

    label: str  # `name`, with a fingerprint prefix if several corpora have that name
    name: str  # `StudyEntry.data`
    source: str | None  # `StudyEntry.source`
    run_record: RunRecord | None  # the record of one run on the corpus; None if none is readable


@dataclass(frozen=True)
class SeedGroup:
    """The runs of one configuration on one corpus."""

    anchor: str  # the HTML id of the group's row in the table of runs
    runs_by_seed: dict[int, LoadedRun]

    @property
    def finished_runs(self) -> list[FinishedRun]:
        return [
            FinishedRun(run.directory, run.record, run.result)
            for run in self.runs_by_seed.values()
            if run.record and run.result
        ]


@dataclass(frozen=True)
class LoadedStudy:
    """A study with its runs. It becomes one section of the report."""

    record: StudyRecord
    corpora: list[CorpusInfo]
    groups: dict[tuple[str, str], SeedGroup]  # by configuration name and corpus label

    def get_label(self, configuration: str) -> str:
        return str(self.record.config.configurations[configuration].get("label", configuration))

    def select_showcase_runs(self, corpus: CorpusInfo) -> list[tuple[str, list[FinishedRun]]]:
        """Return the label and finished runs of each configuration that gets curves and examples.

        Those are the configurations in the study's `showcase` key, or all if it is empty. Of
        configurations that resolve to the same runs, only the first is returned.
        """
        config = self.record.config
        selected: dict[Path, tuple[str, list[FinishedRun]]] = {}
        for configuration in config.showcase or config.configurations:
            group = self.groups.get((configuration, corpus.label))
            if group and (runs := group.finished_runs):
                selected.setdefault(runs[0].directory.path, (self.get_label(configuration), runs))
        return list(selected.values())


def load_studies(
    output_directory: Path, resolve_state: Callable[[RunDirectory], RunState]
) -> list[LoadedStudy]:
    """Return the stored studies, then one study per model family for the runs outside them.

    A sweep's search runs are excluded unless a study lists them, because the sweep has its own
    section. The retraining runs of its best trials are included.
    """
    study_records = StudyRecord.load_all(output_directory)
    study_run_names = {entry.folder for record in study_records for entry in record.entries}
    search_run_names = {
        run.folder
        for sweep in SweepDirectory.list_all(output_directory)
        for trial in sweep.read_trials()
        for run in trial.runs
        if run.seed is None
    }
    excluded_names = search_run_names - study_run_names
    runs_by_name = {
        directory.path.name: _load_run(directory, resolve_state)
        for directory in RunDirectory.list_all(output_directory)
        if directory.path.name not in excluded_names
    }
    for name in study_run_names - runs_by_name.keys():
        runs_by_name[name] = LoadedRun(RunDirectory(output_directory / name), RunState("missing"))
    study_records += _build_family_studies(
        run for name, run in runs_by_name.items() if name not in study_run_names
    )
    return [
        _group_runs(record, runs_by_name, anchor_prefix=f"s{number}")
        for number, record in enumerate(study_records, 1)
    ]


def select_table_configs(config: StudyConfig, source: str | None) -> dict[str, TableConfig]:
    """Return the study's tables for the corpus `source`, or the default tables if it has none."""
    if config.tables:
        return config.select_tables(source)
    rows = list(config.configurations)
    return {
        title: TableConfig(title=title, rows=rows, metrics=metrics)
        for title, metrics in _DEFAULT_TABLE_METRICS.items()
    }


def _load_run(
    directory: RunDirectory, resolve_state: Callable[[RunDirectory], RunState]
) -> LoadedRun:
    try:
        state = resolve_state(directory)
        result = directory.read_result() if state.status == "done" else None
        return LoadedRun(directory, state, directory.read_record(), result)
    except InputError as error:
        log.warning("Skipping an unreadable run: %s", error)
        return LoadedRun(directory, RunState("unreadable", error=str(error)))


def _build_family_studies(runs: Iterable[LoadedRun]) -> Iterator[StudyRecord]:
    """Yield one study per model family, with a configuration for each variant among `runs`."""
    readable_runs = [(run.directory, run.record) for run in runs if run.record]
    variants_by_label = defaultdict(set)
    for _, record in readable_runs:
        variants_by_label[_format_configuration_label(record)].add(record["variant"])

    entries_by_family = defaultdict(list)
    for directory, record in readable_runs:
        label = _format_configuration_label(record)
        if len(variants_by_label[label]) > 1:  # the recipe was edited between these runs
            label += f" @{record['variant'][:4]}"
        family = record["config"]["model"]["family"]
        entries_by_family[family].append(StudyEntry.from_run(record, directory, label, None))

    for family, entries in entries_by_family.items():
        labels = sorted(entry.configuration for entry in entries)
        config = StudyConfig(
            title=f"{FAMILIES[family].title}: runs outside any study",
            data=[""],  # a placeholder, because the list must not be empty
            seeds=1,
            settings={},
            configurations={label: {} for label in labels},
        )
        yield StudyRecord(family, {}, config, entries, {})


def _format_configuration_label(record: RunRecord) -> str:
    """Return the model, the recipe and the overrides, as in "tavae, quick model.topics=4"."""
    config, changes = record["config"], sorted(record["changes"].items())
    overrides = [f"{key}={value}" for key, value in changes if affects_run_id(key)]
    return " ".join([f"{config['model']['name']}, {config['recipe']}", *overrides])


def _group_runs(
    record: StudyRecord, runs_by_name: dict[str, LoadedRun], anchor_prefix: str
) -> LoadedStudy:
    source_indices = {source: index for index, source in enumerate(record.config.data)}

    def get_sort_key(entry: StudyEntry) -> tuple[int, str, int]:
        # Corpora that the study config does not list come last.
        return source_indices.get(str(entry.source), len(source_indices)), entry.data, entry.seed

    entries = sorted(record.entries, key=get_sort_key)
    names_by_fingerprint = {entry.fingerprint: entry.data for entry in entries}
    corpus_counts_by_name = Counter(names_by_fingerprint.values())
    corpora: dict[str, CorpusInfo] = {}  # by fingerprint
    groups: dict[tuple[str, str], SeedGroup] = {}
    for entry in entries:
        run = runs_by_name[entry.folder]
        corpus = corpora.get(entry.fingerprint)
        if corpus:
            label = corpus.label
        elif corpus_counts_by_name[entry.data] > 1:
            label = f"{entry.data}@{entry.fingerprint[:4]}"
        else:
            label = entry.data
        if corpus is None or corpus.run_record is None:
            corpora[entry.fingerprint] = CorpusInfo(label, entry.data, entry.source, run.record)
        group_key = (entry.configuration, label)
        if group_key not in groups:
            groups[group_key] = SeedGroup(f"{anchor_prefix}-runs-{len(groups) + 1}", {})
        groups[group_key].runs_by_seed[entry.seed] = run
    return LoadedStudy(record, list(corpora.values()), groups)
