"""The description of a prepared corpus that `tavae prepare` and `tavae train` print."""

from __future__ import annotations

from collections import defaultdict
from typing import TYPE_CHECKING

from tavae_dist.cli.tables import format_table

if TYPE_CHECKING:
    from tavae_dist.data.corpus import CorpusManifest
    from tavae_dist.data.readers.summary import FileGroup, ReadingSummary

_MAX_PRINTED_LABELS = 20
_MAX_PRINTED_NAMES = 8
_MAX_PRINTED_LENGTH = 90  # characters


def format_reading_summary(summary: ReadingSummary, manifest: CorpusManifest) -> str:
    """Describe how the files were parsed, the labels, and the first texts."""
    lines = [format_files(summary), _format_label_counts(manifest), "First texts:"]
    for example in summary["examples"]:
        label = f"[{example['label']}] " if example["label"] else ""
        ellipsis = "..." if len(example["text"]) > _MAX_PRINTED_LENGTH else ""
        lines.append(f"  {label}{example['text'][:_MAX_PRINTED_LENGTH]}{ellipsis}")
    return "\n".join(lines)


def format_files(summary: ReadingSummary) -> str:
    """Describe the files that were read and those that were skipped."""
    lines = [
        line for group in summary["groups"][:_MAX_PRINTED_NAMES] for line in _format_group(group)
    ]
    if omitted_groups := summary["groups"][_MAX_PRINTED_NAMES:]:
        lines.append(f"Read {sum(group['file_count'] for group in omitted_groups)} more files")
    names_by_reason = defaultdict(list)
    for name, reason in summary["skipped_files"].items():
        names_by_reason[reason].append(name)
    for reason, names in names_by_reason.items():
        lines.append(f"Skipped ({reason}): {_format_truncated_list(names, len(names))}")
    return "\n".join(lines)


def _format_group(group: FileGroup) -> list[str]:
    """Describe the format and the columns of files that were parsed in the same way."""
    details = [group["format"], group.get("encoding")]
    if "header" in group and not group["format"].startswith(("JSON", "Parquet")):
        details.append("with a header" if group["header"] else "no header")
    lines = [f"Read {group['text_count']:,} texts: {', '.join(filter(None, details))}"]
    if group["files"]:
        lines.append(f"  Files: {_format_truncated_list(group['files'], group['file_count'])}")
    if "text_column" in group:
        columns = [
            f"data.{role}={group.get(f'{role}_column')}"
            for role in ("text", "label", "split")
            if f"{role}_column" in group
        ]
        if unused_names := group["unused_columns"]:
            columns.append(f"(unused: {_format_truncated_list(unused_names, len(unused_names))})")
        lines.append(f"  Columns: {' '.join(columns)}")
    return lines


def format_statistics(manifest: CorpusManifest) -> str:
    """Return a table with a row for each split, and the sizes of the vocabularies."""
    rows = [
        {
            "split": split,
            "documents": manifest["documents"][split],
            "sentences": sentence_count,
            "words": manifest["words"][split],
            "mean length": manifest["words"][split] / sentence_count,
            "longest": manifest["longest"][split],
            "words dropped": manifest["truncated_words"][split],
            "also in train": manifest["in_train"][split],
            "<unk> %": 100 * manifest["unknown_share"][split],
        }
        for split, sentence_count in manifest["sentences"].items()
    ]
    vocabulary = (
        f"{manifest['vocabulary']} words, of which {manifest['topic_vocabulary']} are topic words"
    )
    if manifest["language"]:
        vocabulary += f", without the stop words of {manifest['language']!r}"
    return f"{format_table(rows, list(rows[0]))}\n\n{vocabulary}"


def _format_label_counts(manifest: CorpusManifest) -> str:
    """List the most frequent labels with their numbers of training sentences."""
    labels, counts = manifest["labels"], manifest["label_counts"]
    if not labels:
        return "No labels"
    pairs = sorted(zip(labels, counts, strict=True), key=lambda pair: -pair[1])
    items = [f"{label} ({count})" for label, count in pairs[:_MAX_PRINTED_LABELS]]
    if len(labels) > _MAX_PRINTED_LABELS:
        items.append("...")
    if unlabeled_count := manifest["sentences"]["train"] - sum(counts):
        items.append(f"and {unlabeled_count} without a label")
    return f"{len(labels)} labels, with their training sentences: {', '.join(items)}"


def _format_truncated_list(names: list[str], total_count: int) -> str:
    printed_names = names[:_MAX_PRINTED_NAMES]
    omitted_count = total_count - len(printed_names)
    return ", ".join(printed_names) + (f" and {omitted_count:,} more" if omitted_count else "")
