"""The training files and held-out rows of the pretrained decoder's benchmarks."""

import csv
import random
from collections import defaultdict
from pathlib import Path

from tavae_dist.data.prepare.locate import SHIPPED_DIRECTORY

Row = tuple[str, str]  # a text and its label

AG_NEWS_LABELS = {"1": "world", "2": "sports", "3": "business", "4": "science_and_technology"}
AG_NEWS_GENERATOR_ROW_COUNT = 4000
YELP_GENERATOR_ROW_COUNT = 12_000
EXAMPLES_PER_INTENT = 10


def write_rows(path: Path, rows: list[Row]) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="", encoding="utf-8") as file:
        csv.writer(file).writerows([("text", "label"), *rows])
    return path


def read_rows(path: Path, label_column: str = "label") -> list[Row]:
    with path.open(newline="", encoding="utf-8") as file:
        return [(row["text"], row[label_column]) for row in csv.DictReader(file)]


def split_ag_news(path: Path) -> tuple[list[Row], list[Row]]:
    """Return the descriptions for the generator, and the others, for the classifier."""
    with path.open(newline="", encoding="utf-8") as file:
        # The file has a backslash in place of each line break.
        rows = [
            (" ".join(description.replace("\\", " ").split()), AG_NEWS_LABELS[label])
            for label, _, description in csv.reader(file)
        ]
    return _shuffle_and_split(rows, AG_NEWS_GENERATOR_ROW_COUNT)


def split_yelp(directory: Path) -> tuple[list[Row], list[Row]]:
    """Return the sentences for the generator, and the others."""
    rows = [
        (line, label)
        for suffix, label in enumerate(("negative", "positive"))
        for line in (directory / f"sentiment.dev.{suffix}").read_text("utf-8").splitlines()
    ]
    return _shuffle_and_split(rows, YELP_GENERATOR_ROW_COUNT)


def read_intents(split_name: str) -> list[Row]:
    return read_rows(SHIPPED_DIRECTORY / "clinc150" / f"{split_name}.csv", "intent")


def sample_intents(split_name: str, count: int, seed: int) -> list[Row]:
    """Return `count` random requests for each of CLINC150's intents."""
    rows_by_intent = defaultdict(list)
    for row in read_intents(split_name):
        rows_by_intent[row[1]].append(row)
    rng = random.Random(seed)
    return [row for _, rows in sorted(rows_by_intent.items()) for row in rng.sample(rows, count)]


def _shuffle_and_split(rows: list[Row], first_count: int) -> tuple[list[Row], list[Row]]:
    rows = list(dict(rows).items())  # without duplicate texts
    random.Random(0).shuffle(rows)
    return rows[:first_count], rows[first_count:]
