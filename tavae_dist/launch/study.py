"""Expansion of a study into runs: one for each corpus, configuration and seed."""

import logging
from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

from tavae_dist.config.compose import compose_study, pop_cluster_config, reject_file_only_keys
from tavae_dist.config.identity import affects_run_id
from tavae_dist.config.literals import parse_names
from tavae_dist.config.overrides import Overrides, flatten_config, specifies_corpus
from tavae_dist.config.schema import LocalClusterConfig, RunConfig, SlurmClusterConfig, StudyConfig
from tavae_dist.data.prepare.cache import PreparedCorpus
from tavae_dist.data.prepare.locate import describe_missing_files
from tavae_dist.errors import InputError
from tavae_dist.runner.compose import compose_run, filter_applicable_overrides
from tavae_dist.runner.define import define_run
from tavae_dist.runner.run import Run
from tavae_dist.storage.study_record import StudyEntry, StudyRecord

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Study:
    """The distinct runs that a study's tables need, and the cluster to execute them on."""

    record: StudyRecord
    cluster: LocalClusterConfig | SlurmClusterConfig
    runs: list[Run]


class _RunRequest(NamedTuple):
    """A run whose overrides are validated, and whose corpus is not yet prepared."""

    configuration_name: str
    overrides: Overrides
    config: RunConfig  # composed with the first seed


def expand_study(overrides: Overrides, dry_run: bool = False) -> Study:
    """Define the runs of the study that `overrides` name.

    The settings of all runs are validated before any corpus is prepared or any run is stored.
    With `dry_run`, no pretrained model is downloaded or stored.
    """
    run_overrides = dict(overrides)
    if "study" not in run_overrides:
        raise InputError("study= is missing. Name a study, as in `tavae submit study=tavae_all`.")
    study_name = str(run_overrides.pop("study"))
    file_only_names = StudyConfig.model_fields.keys() - {"data", "seeds"}
    reject_file_only_keys(run_overrides, file_only_names, f"configs/study/{study_name}.yaml")
    study_overrides = {"seeds": run_overrides.pop("seeds")} if "seeds" in run_overrides else {}
    study_config = compose_study(study_name, study_overrides)
    cluster = pop_cluster_config(run_overrides)
    selected_names = _select_configuration_names(study_config, run_overrides.pop("only", None))

    requests, absent_corpora = _build_run_requests(study_config, run_overrides, selected_names)
    if not requests:
        raise InputError(
            f"study={study_name} has no selected run on an available corpus. "
            "Check data= and only=, or download a corpus with `tavae prepare`."
        )

    prepared_corpora: dict[str, PreparedCorpus] = {}
    runs_by_id: dict[str, Run] = {}
    entries = []
    for request in requests:
        run = define_run(request.overrides, prepared_corpora, dry_run)
        run = runs_by_id.setdefault(run.record["id"], run)  # configurations can be identical
        entries.append(
            StudyEntry.from_run(
                run.record, run.directory, request.configuration_name, request.config.data.name
            )
        )
    settings = {key: str(value) for key, value in run_overrides.items() if affects_run_id(key)}
    record = StudyRecord(study_name, settings, study_config, entries, absent_corpora)
    return Study(record, cluster, list(runs_by_id.values()))


def _select_configuration_names(study_config: StudyConfig, only: object) -> set[str]:
    """Resolve `only`, a list of configurations and tables. None selects all."""
    choices = {name: [name] for name in study_config.configurations}
    choices |= {name: table.rows for name, table in study_config.tables.items()}
    names = list(choices) if only is None else parse_names("only", only)
    if unknown_names := set(names) - choices.keys():
        raise InputError(f"Unknown only={min(unknown_names)}. Choose from: {', '.join(choices)}.")
    return {configuration_name for name in names for configuration_name in choices[name]}


def _build_run_requests(
    study_config: StudyConfig, user_overrides: Overrides, selected_names: set[str]
) -> tuple[list[_RunRequest], dict[str, str]]:
    """Return the requests, and instructions for obtaining each corpus that was skipped.

    A corpus of the study is skipped if its files are missing. A corpus that the user specified is
    not, so that preparing it downloads it or reports the error.
    """
    user_specified_corpus = specifies_corpus(user_overrides)
    if "data" in user_overrides:
        corpus_names = parse_names("data", user_overrides["data"])
    else:
        corpus_names = [] if user_specified_corpus else study_config.data
    overrides_by_corpus: list[Overrides] = [
        {**user_overrides, "data": corpus_name} for corpus_name in corpus_names
    ] or [user_overrides]
    requests = []
    absent_corpora = {}
    for corpus_overrides in overrides_by_corpus:
        for name, overrides in expand_configurations(
            study_config, corpus_overrides, selected_names
        ):
            config = compose_run(overrides)
            if not user_specified_corpus and (
                instructions := describe_missing_files(config.data, config.corpus_cache)
            ):
                corpus_name = str(corpus_overrides["data"])
                absent_corpora[corpus_name] = instructions
                log.warning("Skipping data=%s. %s", corpus_name, instructions)
                break
            for seed in range(config.seed, config.seed + study_config.seeds):
                requests.append(_RunRequest(name, {**overrides, "seed": seed}, config))
    return requests, absent_corpora


def expand_configurations(
    study_config: StudyConfig, user_overrides: Overrides, selected_names: set[str]
) -> Iterator[tuple[str, Overrides]]:
    """Yield the name and overrides of each selected configuration, on `user_overrides["data"]`.

    In increasing precedence, the overrides come from the study's `corpus_settings` (only with the
    study's recipe), its `settings`, `user_overrides` and the configuration.
    """
    corpus_name = str(user_overrides.get("data"))
    study_settings = flatten_config(study_config.settings)
    common_overrides = {**study_settings, **user_overrides}
    configurations = {
        name: flatten_config(settings) for name, settings in study_config.configurations.items()
    }
    model_by_configuration = {
        name: {**common_overrides, **settings}.get("model", "tavae")
        for name, settings in configurations.items()
    }
    overrides_by_model = {
        model: filter_applicable_overrides(common_overrides, model)
        for model in set(model_by_configuration.values())
    }
    # A key that no model of the study accepts is kept, so that composing the run reports it.
    invalid_overrides = {
        key: value
        for key, value in user_overrides.items()
        if not any(key in applicable for applicable in overrides_by_model.values())
    }
    for name in study_config.select_configurations(corpus_name):
        if name not in selected_names or study_config.is_excluded(name, user_overrides):
            continue
        settings = {key: value for key, value in configurations[name].items() if key != "label"}
        overrides = overrides_by_model[model_by_configuration[name]] | invalid_overrides | settings
        if overrides.get("recipe") == study_settings.get("recipe"):
            corpus_settings = flatten_config(study_config.corpus_settings.get(corpus_name, {}))
            overrides = corpus_settings | overrides
        yield name, overrides
