"""The format-independent data model of a report. All strings in it are unescaped plain text."""

from dataclasses import dataclass, field
from functools import cached_property

from tavae_dist.storage.run_warnings import WarningNotes, WarningsByRun

LEGEND = (
    "Each cell shows the mean ± standard deviation over n seeds. Metrics are computed on the test "
    "split, with the weights selected on the validation split. A value in square brackets is "
    "quoted from the paper. A superscript = marks it as comparable: the corpus, settings and "
    "protocol are the same. A superscript letter marks it as not comparable, and refers to the "
    "reason below the table. W1, W2 and so on refer to warnings of the cell's runs, which are "
    "also below the table."
)


@dataclass(frozen=True)
class PublishedValue:
    """A value quoted from a paper."""

    text: str
    caveat: str | None = None  # why the value is not comparable with the measured one
    is_metric: bool = True  # False for a corpus statistic, to which comparability does not apply

    @property
    def is_comparable(self) -> bool | None:
        return not self.caveat if self.is_metric else None


@dataclass(frozen=True)
class Cell:
    text: str = ""
    annotation: str = ""  # secondary text, such as "n=2, 1 failed"
    published: PublishedValue | None = None
    mean: float | None = None
    std: float | None = None
    seed_count: int | None = None
    run_names: tuple[str, ...] = ()  # the directory names of the runs that the value comes from
    link_anchor: str | None = None  # the `Row.anchor` of the row that lists those runs
    protocols: tuple[str, ...] = ()
    has_warning: bool = False  # whether to highlight the cell, as for a failed or missing run
    warnings: WarningsByRun = field(default_factory=dict)  # from the result.json of its runs
    eval_sentences: int | str | None = None  # the runs' eval.sentences, if they generated samples
    is_pretrained: bool | None = None  # whether the runs have a pretrained decoder


@dataclass(frozen=True)
class Row:
    label: str
    cells: list[Cell]
    anchor: str | None = None  # the row's HTML id


@dataclass(frozen=True)
class Column:
    title: str
    corpus: str = ""
    metric: str = ""


@dataclass(frozen=True)
class Table:
    title: str
    columns: list[Column]
    rows: list[Row]
    note: str = ""
    label_header: str = ""  # the header of the first column, which holds the row labels
    wraps_text: bool = False  # whether the cells are left-aligned text that may wrap
    warnings: WarningsByRun = field(default_factory=dict)  # those that apply to every cell

    @cached_property
    def warning_notes(self) -> WarningNotes:
        """The warnings of the table and its cells, numbered in order of first appearance."""
        notes = WarningNotes()
        notes.add_runs(self.warnings)
        for row in self.rows:
            for cell in row.cells:
                notes.add_runs(cell.warnings)
        return notes

    def format_markers(self, warnings: WarningsByRun) -> str:
        """Return the markers, such as "W1 W3", of the `warnings` of this table or of a cell."""
        return self.warning_notes.add_runs(warnings)

    @property
    def footnote_letters(self) -> dict[str, str]:
        """The footnote letter of each distinct caveat, in order of first appearance."""
        values = (cell.published for row in self.rows for cell in row.cells)
        caveats = dict.fromkeys(value.caveat for value in values if value and value.caveat)
        return {caveat: chr(ord("a") + index) for index, caveat in enumerate(caveats)}

    def get_superscript(self, value: PublishedValue) -> str:
        if value.caveat:
            return self.footnote_letters[value.caveat]
        return "=" if value.is_metric else ""

    @property
    def corpus_spans(self) -> list[tuple[str, int]]:
        """The upper header row: each corpus label with the number of columns that it spans."""
        labels = [column.corpus for column in self.columns]
        return [(label, labels.count(label)) for label in dict.fromkeys(labels) if label]

    @property
    def protocol_lines(self) -> list[str]:
        """The distinct protocols of the cells, each prefixed with its corpus and metric."""
        return list(
            dict.fromkeys(
                f"{column.corpus or row.label}, {column.metric}: {protocol}"
                for index, column in enumerate(self.columns)
                for row in self.rows
                for protocol in row.cells[index].protocols
            )
        )


@dataclass(frozen=True)
class Figure:
    title: str
    note: str
    svg: bytes
    pdf: bytes


@dataclass(frozen=True)
class Section:
    title: str
    paragraphs: list[str]
    blocks: list[Table | Figure]
