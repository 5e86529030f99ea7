"""Inference of splits and labels from the file names in a corpus directory."""

import pytest

from tavae_dist.config.schema import ReaderConfig
from tavae_dist.data.readers.sources import find_sources
from tavae_dist.errors import InputError


def infer_splits_and_labels(directory, names):
    """Create the empty files `names`, and return the split and label of each that is data."""
    for name in names:
        (directory / name).parent.mkdir(parents=True, exist_ok=True)
        (directory / name).touch()
    sources = find_sources(directory, ReaderConfig(), {})
    return {
        source.path.relative_to(directory).as_posix(): (source.split, source.label)
        for source in sources
    }


@pytest.mark.parametrize(
    "expected",
    [
        {"ptb.train.txt": ("train", None), "ptb.valid.txt": ("valid", None)},
        {"Train.csv": ("train", None), "dev.csv": ("valid", None), "test.csv": ("test", None)},
        {"image_coco.txt": ("train", None), "test_coco.txt": ("test", None)},
        {"val.txt": ("train", None), "test.txt": ("test", None)},
        {"part-0001.txt": ("train", None), "part-0002.txt": ("train", None)},
        {"a/soil test.txt": ("train", "a"), "b/notes.txt": ("train", "b")},
        {"billing.txt": ("train", "billing"), "license.txt": ("train", "license")},
        {"sci-fi.txt": ("train", "sci-fi"), "contest.txt": ("train", "contest")},
        {
            "TrainData.txt": ("train", None),
            "eval.txt": ("valid", None),
            "test1.txt": ("test", None),
        },
        {"test_results/train.txt": ("train", None), "test_results/testset.txt": ("test", None)},
        {"train-00-of-02.jsonl": ("train", None), "train-01-of-02.jsonl": ("train", None)},
        {"cr15.neg": ("train", "neg"), "cr15.pos": ("train", "pos")},
        {"sentiment.dev.0": ("train", "0"), "sentiment.dev.1": ("train", "1")},
        {"m_a.txt": ("train", "a"), "m_b.txt": ("train", "b"), "m_a_test.txt": ("test", "a")},
        {"train/a.txt": ("train", "a"), "train/b.txt": ("train", "b"), "val/b.txt": ("valid", "b")},
        {"a/1.txt": ("train", "a"), "a/2.txt": ("train", "a"), "b/1.txt": ("train", "b")},
    ],
    ids=lambda expected: next(iter(expected)),
)
def test_file_names_determine_splits_and_labels(expected, tmp_path):
    assert infer_splits_and_labels(tmp_path, [*expected, "README.md", ".DS_Store"]) == expected


@pytest.mark.parametrize(
    ("names", "message"),
    [
        ([], "no data files"),
        (["car.txt", "plane.txt", "test.txt"], "test.txt, read as test, has none"),
        (["design.txt", "sales.txt", "web_dev.txt"], "web_dev.txt, read as valid, has none"),
        (["train.txt", "test.txt", "all.txt"], "all.txt specifies no split"),
        (["notes.txt", "rows.csv"], "mixes file formats"),
    ],
)
def test_ambiguous_directory_is_rejected(names, message, tmp_path):
    with pytest.raises(InputError, match=message):
        infer_splits_and_labels(tmp_path, names)
