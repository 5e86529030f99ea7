"""The tables of a study: metrics, corpus statistics, topics, latent traversals and runs."""

from collections.abc import Iterator
from dataclasses import replace

from tavae_dist.config.schema import TableConfig
from tavae_dist.report.cells import build_metric_cell, format_metric_title
from tavae_dist.report.collect import CorpusInfo, LoadedRun, LoadedStudy
from tavae_dist.report.document import Cell, Column, PublishedValue, Row, Table
from tavae_dist.report.published import Paper, compute_corpus_statistics
from tavae_dist.storage.run_warnings import collapse_repeated_warnings

_MAX_COLUMN_COUNT = 8
_MAX_TOPIC_COUNT = 10
_STATISTIC_TITLES = {
    "train": "Train",
    "valid": "Validation",
    "test": "Test",
    "total": "Total",
    "length": "Words per sentence",
    "vocabulary": "Vocabulary",
    "topic_vocabulary": "Topic vocabulary",
}


def build_metric_tables(
    study: LoadedStudy, table_name: str, table_config: TableConfig, corpora: list[CorpusInfo]
) -> Iterator[Table]:
    """Yield the table that `table_config` defines, with the paper's values and baseline rows.

    Columns without data are omitted. A table with over `_MAX_COLUMN_COUNT` columns is split
    between corpora into several tables.
    """
    paper, config = Paper(study.record), study.record.config

    def build_cell(row_name: str, corpus: CorpusInfo, metric: str) -> Cell:
        is_trained = row_name in config.configurations
        published = paper.find_value(table_name, row_name, corpus, metric, is_trained)
        if not is_trained:
            return Cell(published=published)
        cell = build_metric_cell(study.groups.get((row_name, corpus.label)), metric)
        return replace(cell, published=published)

    column_groups: list[list[tuple[CorpusInfo, str]]] = [[]]
    for corpus in corpora:
        columns = [
            (corpus, metric)
            for metric in table_config.metrics
            if any(_has_run_data(build_cell(name, corpus, metric)) for name in table_config.rows)
        ]
        if len(column_groups[-1]) + len(columns) > _MAX_COLUMN_COUNT:
            column_groups.append([])
        column_groups[-1] += columns

    baseline_names = [
        name for name in paper.get_row_names(table_name) if name not in config.configurations
    ]
    for index, columns in enumerate(filter(None, column_groups)):
        rows = []
        for row_name in [*table_config.rows, *baseline_names]:
            cells = [build_cell(row_name, corpus, metric) for corpus, metric in columns]
            is_trained = row_name in config.configurations
            # A row that the study's own tables list is shown even if it was not submitted.
            is_expected = (
                is_trained
                and bool(config.tables)
                and not config.is_excluded(row_name, study.record.settings)
            )
            if is_expected or any(_has_run_data(cell) or cell.published for cell in cells):
                rows.append(Row(study.get_label(row_name) if is_trained else row_name, cells))
        notes = [table_config.note] if index == 0 else []
        if len({cell.eval_sentences for row in rows for cell in row.cells} - {None}) > 1:
            notes.append("These runs differ in eval.sentences, which affects self-BLEU.")
        if len({cell.is_pretrained for row in rows for cell in row.cells} - {None}) > 1:
            notes.append(
                "Perplexity and fluency are not comparable between pretrained and word-level "
                "decoders."
            )
        yield Table(
            table_config.title if index == 0 else f"{table_config.title}, continued",
            [
                Column(format_metric_title(metric), corpus.label, metric)
                for corpus, metric in columns
            ],
            rows,
            note=" ".join(notes).strip(),
            label_header="Model",
        )


def _has_run_data(cell: Cell) -> bool:
    """Return whether `cell` has a measured value or reports unfinished runs."""
    return bool(cell.seed_count) or cell.has_warning


def build_corpus_table(study: LoadedStudy) -> Table:
    def build_cell(measured: float, published: float | None) -> Cell:
        format_spec = ",.0f" if isinstance(measured, int) else ".1f"
        text = format(measured, format_spec)
        if not published:
            return Cell(text)
        return Cell(text, published=PublishedValue(format(published, format_spec), is_metric=False))

    paper = Paper(study.record)
    rows = []
    for corpus in study.corpora:
        if corpus.run_record:
            measured = compute_corpus_statistics(corpus.run_record)
            published = paper.get_corpus_statistics(corpus)
            cells = [build_cell(measured[key], published.get(key)) for key in _STATISTIC_TITLES]
            rows.append(Row(corpus.label, cells))
    columns = [Column(title) for title in _STATISTIC_TITLES.values()]
    note = (
        "Split sizes are document counts. In a corpus without document boundaries, each sentence "
        "is one document."
    )
    return Table("Corpora", columns, rows, note, label_header="Corpus")


def build_topic_tables(study: LoadedStudy, corpus: CorpusInfo) -> Iterator[Table]:
    """Yield the topics of each showcase configuration's lowest finished seed, then the paper's."""
    for label, runs in study.select_showcase_runs(corpus):
        run = runs[0]
        topics = run.result.get("topics", [])[:_MAX_TOPIC_COUNT]
        if not topics or run.record["config"]["model"].get("condition") == "none":
            continue
        texts_by_column = {"Top words": [" ".join(topic["words"]) for topic in topics]}
        if any(topic.get("label") and not topic["name"] for topic in topics):
            texts_by_column["Matched label"] = [topic["label"] or "" for topic in topics]
        if "samples" in topics[0]:
            texts_by_column["Samples"] = [
                "\n".join(f"• {sample}" for sample in topic["samples"]) for topic in topics
            ]
        rows = [
            Row(
                f"{topic['id']} {topic['name'] or ''}".strip(),
                [Cell(texts[index]) for texts in texts_by_column.values()],
            )
            for index, topic in enumerate(topics)
        ]
        yield Table(
            f"Topics on {corpus.label}: {label}",
            [Column(title) for title in texts_by_column],
            rows,
            note=f"The first {len(topics)} topics of run {run.record['id']}, with no selection.",
            label_header="Topic",
            wraps_text=True,
            warnings={run.record["id"]: run.result["warnings"]},
        )
    if published_topics := Paper(study.record).get_topics(corpus):
        yield Table(
            f"Topics on {corpus.source}: the paper's Table 7",
            [Column("Top words")],
            [Row(str(number), [Cell(words)]) for number, words in enumerate(published_topics, 1)],
            note="Not comparable: the paper's authors selected these 9 of 50 topics.",
            label_header="Topic",
            wraps_text=True,
        )


def build_traversal_tables(study: LoadedStudy, corpus: CorpusInfo) -> Iterator[Table]:
    """Yield the latent interpolations and traversals of the showcase models that have topics.

    They correspond to Tables 8 and 12 to 14 of the TA-VAE paper.
    """
    for label, runs in study.select_showcase_runs(corpus):
        run = runs[0]
        if "topics" not in run.result:
            continue
        for traversal in run.result.get("journeys", ()):
            yield Table(
                f"{traversal['title']} ({label}, on {corpus.label})",
                [Column("Sentence")],
                [Row(position, [Cell(sentence)]) for position, sentence in traversal["rows"]],
                note=(
                    f"Greedy decoding by run {run.record['id']}, starting from randomly sampled "
                    "test sentences."
                ),
                label_header="Step",
                wraps_text=True,
                warnings={run.record["id"]: run.result["warnings"]},
            )


def build_run_table(study: LoadedStudy) -> Table:
    """Return the table of run directories, to whose rows the metric cells link."""
    rows = []
    for (configuration, corpus_label), group in study.groups.items():
        runs_cell = Cell(
            "\n".join(_describe_run(seed, run) for seed, run in group.runs_by_seed.items()),
            has_warning=len(group.finished_runs) < len(group.runs_by_seed),
        )
        rows.append(
            Row(study.get_label(configuration), [Cell(corpus_label), runs_cell], group.anchor)
        )
    columns = [Column("Corpus"), Column("Run directories")]
    return Table("Runs", columns, rows, label_header="Model", wraps_text=True)


def _describe_run(seed: int, run: LoadedRun) -> str:
    sentences = [f"seed {seed}: {run.directory.path.name}, {run.state.status}."]
    if run.state.error:
        sentences.append(run.state.error)
    if run.result:
        sentences += collapse_repeated_warnings(run.result["warnings"])
    return " ".join(sentences)
