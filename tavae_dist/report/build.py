"""Assembly of the report's sections, and the entry point that writes its files."""

from collections import Counter
from collections.abc import Callable
from pathlib import Path
from typing import TypedDict

from tavae_dist.errors import InputError
from tavae_dist.report import figures, tables
from tavae_dist.report.collect import LoadedStudy, load_studies, select_table_configs
from tavae_dist.report.destination import write_files
from tavae_dist.report.document import Figure, Section, Table
from tavae_dist.report.formats import FILE_EXTENSIONS, render_files
from tavae_dist.report.sweeps import build_sweep_section
from tavae_dist.storage.base_directory import RunOrSweepDirectory, RunState
from tavae_dist.storage.sweep_directory import SweepDirectory


class ReportSummary(TypedDict):
    """The output of `tavae report --json`."""

    files: dict[str, str]  # the file path by format name
    runs: dict[str, int]  # the run count by status
    sweeps: int
    tables: int
    figures: int


def write_report(
    output_directory: Path,
    report_directory: Path,
    resolve_state: Callable[[RunOrSweepDirectory], RunState],
    force: bool = False,
) -> ReportSummary:
    """Write the report on the runs and sweeps in `output_directory` to `report_directory`.

    Only with `force` does it overwrite a file that the user wrote or edited.
    """
    studies = load_studies(output_directory, resolve_state)
    sweeps = SweepDirectory.list_all(output_directory)
    if not (studies or sweeps):
        raise InputError(
            f"{output_directory} has no runs. Run `tavae train`, or set output= to the directory "
            "that contains your runs."
        )
    sections = [build_sweep_section(sweep, resolve_state(sweep)) for sweep in sweeps]
    sections += [_build_study_section(study) for study in studies]
    write_files({report_directory / name: data for name, data in render_files(sections)}, force)
    blocks = [block for section in sections for block in section.blocks]
    return {
        "files": {
            format_name: str(report_directory / f"report.{extension}")
            for format_name, extension in FILE_EXTENSIONS.items()
        },
        "runs": dict(_count_runs_by_status(studies)),
        "sweeps": len(sweeps),
        "tables": sum(isinstance(block, Table) for block in blocks),
        "figures": sum(isinstance(block, Figure) for block in blocks),
    }


def _build_study_section(study: LoadedStudy) -> Section:
    config = study.record.config
    blocks: list[Table | Figure] = [tables.build_corpus_table(study)]
    for table_name, table_config in select_table_configs(config, None).items():
        corpora = [
            corpus
            for corpus in study.corpora
            if table_name in select_table_configs(config, corpus.source)
        ]
        blocks += tables.build_metric_tables(study, table_name, table_config, corpora)
        if table_config.plot:
            blocks += figures.plot_ablation(study, table_config, corpora)
    for corpus in study.corpora:
        blocks += figures.plot_learning_curves(study, corpus)
        blocks += figures.plot_quality_against_diversity(study, corpus)
        blocks += tables.build_topic_tables(study, corpus)
        blocks += tables.build_traversal_tables(study, corpus)
    blocks.append(tables.build_run_table(study))
    return Section(config.title or study.record.name, _build_introduction(study), blocks)


def _build_introduction(study: LoadedStudy) -> list[str]:
    record = study.record
    run_counts = _count_runs_by_status([study])
    counts_text = ", ".join(f"{count} {status}" for status, count in run_counts.items())
    paragraphs = [f"Runs: {counts_text}."]
    if record.settings:
        overrides = " ".join(f"{key}={value}" for key, value in record.settings.items())
        paragraphs.append(f"The study {record.name} was submitted with the overrides: {overrides}")
    sources_with_runs = {corpus.source for corpus in study.corpora}
    missing_sources = [
        source for source in record.config.data if source and source not in sources_with_runs
    ]
    if missing_sources:
        paragraphs.append(f"The study has no runs on {', '.join(missing_sources)}.")
    for source in missing_sources:
        if source in record.missing_corpora:
            paragraphs.append(f"{source}: {record.missing_corpora[source]}")
    return paragraphs


def _count_runs_by_status(studies: list[LoadedStudy]) -> Counter[str]:
    """Count each run directory once, even if several configurations or studies refer to it."""
    status_by_path = {
        run.directory.path: run.state.status
        for study in studies
        for group in study.groups.values()
        for run in group.runs_by_seed.values()
    }
    return Counter(status_by_path.values())
