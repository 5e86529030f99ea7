"""Rendering of a report as HTML, Markdown, LaTeX and CSV, with all text escaped for the format."""

import base64
import csv
import html
import io
import re
from collections.abc import Iterable, Iterator, Sequence
from functools import cache

import jinja2

from tavae_dist.data.readers.cells import escape_formula
from tavae_dist.report.checksum import CHECKSUM_PLACEHOLDER, append_checksum, fill_checksum
from tavae_dist.report.document import LEGEND, Figure, Section, Table
from tavae_dist.storage.run_warnings import list_distinct_warnings

FILE_EXTENSIONS = {"html": "html", "markdown": "md", "latex": "tex", "csv": "csv"}
_CSV_COLUMNS = (
    "section", "table", "row", "corpus", "column", "mean", "sd", "n", "text", "remark", "quoted",
    "comparable", "caveat", "runs", "protocol", "warnings",
)  # fmt: skip
_MARKDOWN_SYNTAX = re.compile(
    r"""
    [\\`*\[\]<>|&~$#@]              # markup, table delimiters, math and mentions
    | (?<![^\W_])_ | _(?![^\W_])    # an underscore at a word boundary, which marks emphasis
    | :(?=/|\w+:)                   # the colon of a URL scheme or an emoji shortcode
    | (?<=www)\.                    # an autolink without a scheme
    | ^[-+](?!\d)                   # a list marker
    """,
    re.VERBOSE,
)
_LATEX_ESCAPES = str.maketrans(
    {char: f"\\{char}" for char in "#$%&_{}"}
    | {char: f"{{{char}}}" for char in "[]*"}  # a preceding \\ would read these as its options
    | {char: f"{char}{{}}" for char in "-',"}  # the empty group prevents ligatures
    | {
        "\\": r"\textbackslash{}",
        "~": r"\textasciitilde{}",
        "^": r"\textasciicircum{}",
        "<": r"\textless{}",
        ">": r"\textgreater{}",
        "|": r"\textbar{}",
        "`": r"\textasciigrave{}",
        '"': r"\textquotedbl{}",
        "\n": r"\newline{}",
        "λ": r"$\lambda$",
        "β": r"$\beta$",
        "±": r"$\pm$",
        "↑": r"$\uparrow$",
        "↓": r"$\downarrow$",
    }
)


def escape_markdown(text: object) -> str:
    return _MARKDOWN_SYNTAX.sub(r"\\\g<0>", _sanitize_text(text)).replace("\n", "<br>")


def escape_latex(text: object) -> str:
    escaped = _sanitize_text(text).translate(_LATEX_ESCAPES)
    # Keep an empty group only between two characters that could form a ligature.
    return re.sub(r"(?<=[-',])\{\}(?![-',])", "", escaped)


def escape_html(text: object) -> str:
    return html.escape(_sanitize_text(text))


def escape_csv(text: str) -> str:
    """Prefix `text` with an apostrophe if a spreadsheet would evaluate it as a formula."""
    return escape_formula(_sanitize_text(text))


def _sanitize_text(text: object) -> str:
    """Normalize line endings, and replace control characters and surrogates with spaces.

    File names and error messages can contain any of them.
    """
    normalized = "\n".join(str(text).splitlines())
    return re.sub(r"[\x00-\t\v-\x1f\x7f-\x9f\ud800-\udfff]", " ", normalized)


def render_files(sections: Sequence[Section]) -> Iterator[tuple[str, bytes]]:
    """Yield the path, relative to the report directory, and the content of each file."""
    blocks = [block for section in sections for block in section.blocks]
    figures = [block for block in blocks if isinstance(block, Figure)]
    figure_paths = {figure: f"figures/{number}" for number, figure in enumerate(figures, 1)}
    for figure, path in figure_paths.items():
        yield f"{path}.svg", append_checksum(figure.svg, "svg")
        yield f"{path}.pdf", append_checksum(figure.pdf, "pdf")
    csv_rows = (
        row
        for section in sections
        for block in section.blocks
        if isinstance(block, Table)
        for row in _build_csv_rows(section, block)
    )
    yield "report.csv", render_csv(_CSV_COLUMNS, csv_rows)
    for extension, escape in (
        ("html", escape_html),
        ("md", escape_markdown),
        ("tex", escape_latex),
    ):
        environment = jinja2.Environment(
            # Jinja's default delimiters use braces, which conflict with LaTeX.
            block_start_string="<%",
            block_end_string="%>",
            variable_start_string="<<",
            variable_end_string=">>",
            comment_start_string="<#",
            comment_end_string="#>",
            loader=jinja2.PackageLoader("tavae_dist.report"),
            finalize=escape,  # applied to every value that a template prints
            undefined=jinja2.StrictUndefined,
            trim_blocks=True,
            lstrip_blocks=True,
            keep_trailing_newline=True,
        )
        environment.tests["table"] = lambda block: isinstance(block, Table)
        environment.filters["figure_path"] = lambda figure: figure_paths[figure]
        environment.filters["base64"] = lambda content: base64.b64encode(content).decode()
        file_name = f"report.{extension}"
        text = environment.get_template(file_name).render(sections=sections, legend=LEGEND)
        yield file_name, append_checksum(text.encode(), extension)


def render_csv(columns: Sequence[str], rows: Iterable[Sequence[object]]) -> bytes:
    """Return an escaped CSV file. It has one more column, with the checksum in its last row."""
    escape = cache(escape_csv)  # most texts occur in many rows
    buffer = io.StringIO()
    writer = csv.writer(buffer)
    writer.writerow([*columns, "checksum"])
    header_length = buffer.tell()
    for row in rows:
        writer.writerow([*(escape(cell) if isinstance(cell, str) else cell for cell in row), None])
    text = buffer.getvalue()
    if len(text) == header_length:
        return text.encode("utf-8-sig")
    text = text.removesuffix("\r\n") + f"{CHECKSUM_PLACEHOLDER}\r\n"
    return fill_checksum(text.encode("utf-8-sig"))  # Excel needs the BOM to detect UTF-8


def _build_csv_rows(section: Section, table: Table) -> Iterator[list[object]]:
    """Yield the values of `_CSV_COLUMNS` for each nonempty cell of `table`."""
    for row in table.rows:
        for column, cell in zip(table.columns, row.cells, strict=True):
            if not (cell.text or cell.annotation or cell.published):
                continue
            fields: dict[str, object] = {
                "section": section.title,
                "table": table.title,
                "row": row.label,
                "corpus": column.corpus,
                "column": column.metric or column.title,
                "mean": cell.mean,
                "sd": cell.std,
                "n": cell.seed_count,
                "text": "" if cell.seed_count else cell.text,
                "remark": cell.annotation,
                "runs": " ".join(cell.run_names),
                "protocol": " | ".join(cell.protocols),
                "warnings": " | ".join(list_distinct_warnings(cell.warnings or table.warnings)),
            }
            if cell.published:
                fields["quoted"] = cell.published.text
                fields["comparable"] = cell.published.is_comparable
                fields["caveat"] = cell.published.caveat
            yield [fields.get(name) for name in _CSV_COLUMNS]
