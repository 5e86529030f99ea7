"""Recognition of the reports and CSV files of releases that wrote no checksum.

A file is recognized by its fixed text and its structure. Not every edit can be detected.
"""

import base64
import csv
import io
import re
from pathlib import Path

_RESULTS_HEADER = "id,model,data,recipe,changes,seed,status,fingerprint,metric,value,sd,n,protocol"
_REPORT_HEADER = (
    "section,table,row,corpus,column,mean,sd,n,text,remark,quoted,comparable,caveat,runs,protocol"
)
_METRICLESS_ROW_LENGTH = 8  # in the file of `tavae results`, for a run without metrics
_LEGEND = "over seeds, with their number n. Figures are for the test split, from the weights chosen"
# The first bytes, and the alternatives for the last bytes, of each page.
_PAGE_BOUNDARIES = {
    "report.html": (b'<!doctype html>\n<html lang="en">\n', (b"</body>\n</html>\n",)),
    "report.md": (b"# Results\n\nA cell is the mean", (b" |\n", b"are all on validation.\n")),
    "report.tex": (b"% pdflatex handles Latin scripts. For others,", (b"\\end{document}\n",)),
}
# A report's files were written together, so one that is this much newer than another was edited.
_MAX_WRITE_SECONDS = 60


def is_legacy_file(path: Path, content: bytes) -> bool:
    """Return whether an earlier release wrote `content`, which was read from `path`."""
    if _is_csv(content, _RESULTS_HEADER):
        return True
    if path.name == "report.csv":
        return _is_csv(content, _REPORT_HEADER) and not _was_modified_later(path, path.parent)
    if path.name in _PAGE_BOUNDARIES:
        return _is_page(path.name, content) and not _was_modified_later(path, path.parent)
    if path.parent.name == "figures" and re.fullmatch(r"\d+\.(svg|pdf)", path.name):
        return _is_figure(path, content)
    return False


def _is_csv(content: bytes, header: str) -> bool:
    """Return whether `content` has `header`, and rows in the exact form that was written."""
    if not content.startswith(f"{header}\r\n".encode("utf-8-sig")):
        return False
    try:
        text = content.decode("utf-8-sig")
        columns, *rows = csv.reader(io.StringIO(text, newline=""))
        for row in rows:
            if header == _RESULTS_HEADER and len(row) == _METRICLESS_ROW_LENGTH:
                continue
            cells = dict(zip(columns, row, strict=True))
            for name in ("mean", "value", "sd", "n"):
                float(cells.get(name) or 0)
    except (ValueError, csv.Error):
        return False
    buffer = io.StringIO()
    csv.writer(buffer).writerows([columns, *rows])
    return buffer.getvalue() == text


def _is_page(name: str, content: bytes) -> bool:
    prefix, suffixes = _PAGE_BOUNDARIES[name]
    return content.startswith(prefix) and content.endswith(suffixes) and _LEGEND.encode() in content


def _is_figure(path: Path, content: bytes) -> bool:
    """Return whether a page of the report embeds the SVG file, or includes the PDF file."""
    report_directory = path.parents[1]
    if path.suffix == ".svg":
        page_name, reference = "report.html", b'base64,%s"' % base64.b64encode(content)
    elif b"/Producer (Matplotlib" in content and b"/CreationDate" not in content:
        page_name, reference = "report.tex", f"{{figures/{path.name}}}".encode()
    else:
        return False
    page_file = report_directory / page_name
    page = page_file.read_bytes() if page_file.is_file() else b""
    return (
        reference in page
        and _LEGEND.encode() in page
        and not _was_modified_later(path, report_directory)
    )


def _was_modified_later(path: Path, report_directory: Path) -> bool:
    files = [path, *(report_directory / name for name in ("report.csv", *_PAGE_BOUNDARIES))]
    times = [file.stat().st_mtime for file in files if file.is_file()]
    return times[0] - min(times) > _MAX_WRITE_SECONDS
