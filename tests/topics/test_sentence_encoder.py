"""The input and the cache of sentence embeddings."""

import shutil
import sys
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import pytest
from corruption import zero_file_range
from mock_hub import write_mock_model
from support import write_csv

from tavae_dist.data.corpus import Corpus
from tavae_dist.errors import InputError
from tavae_dist.integrity import read_npz
from tavae_dist.models.registry import FAMILIES
from tavae_dist.runner.define import define_run
from tavae_dist.storage.language_models import LanguageModelStore
from tavae_dist.topics.sentence_encoder import compute_encoder_embeddings


@pytest.fixture
def encoded_texts(monkeypatch):
    """Mock sentence-transformers, and return the list that receives the texts of each call."""
    calls = []

    def encode(texts, **options):
        calls.append(texts)
        return np.random.default_rng(0).random((len(texts), 4), np.float32)

    def load(directory, device, local_files_only):
        assert Path(directory).parent.name == "language_models"
        return SimpleNamespace(encode=encode)

    module = SimpleNamespace(SentenceTransformer=load)
    monkeypatch.setitem(sys.modules, "sentence_transformers", module)
    return calls


@pytest.fixture
def corpus(tavae, requests_csv):
    return Corpus.open(Path(tavae("prepare", f"data.path={requests_csv}")["folder"]))


def test_corrupt_cache_is_rebuilt_and_npy_cache_is_converted(corpus, tmp_path, encoded_texts):
    arguments = corpus, str(write_mock_model(tmp_path / "encoder")), LanguageModelStore(tmp_path)
    expected = compute_encoder_embeddings(*arguments)
    (path,) = corpus.directory.glob("encoder-*.npz")

    zero_file_range(path)
    np.testing.assert_array_equal(compute_encoder_embeddings(*arguments), expected)
    assert len(encoded_texts) == 2

    np.save(path.with_suffix(".npy"), read_npz(path, "components")[0])
    path.unlink()
    np.testing.assert_array_equal(compute_encoder_embeddings(*arguments), expected)
    assert len(encoded_texts) == 2


def test_encoder_is_stored_at_submission_and_encodes_texts_if_present(
    tmp_path, monkeypatch, encoded_texts
):
    monkeypatch.chdir(tmp_path)
    rows = [(f"Order {index} is LATE!",) for index in range(60)]
    settings = {
        "data.path": write_csv(tmp_path / "orders.csv", [("text",), *rows]),
        "data.min_count": 1,
        "data.topic_min_documents": 1,
        "model.guide": "encoder",
        "model.guide_encoder": "encoder",
    }
    write_mock_model(tmp_path / "encoder")
    write_mock_model(tmp_path / "decoder", seed=1)
    runs = define_run(settings), define_run(settings | {"model.pretrained": "decoder"})
    assert runs[0].record["config"]["model"]["guide_encoder"] == "encoder"  # part of the run id

    shutil.rmtree(tmp_path / "encoder")
    for run in runs:
        FAMILIES["tavae"].ensure_fitted_files(run.config, run.open_corpus(), run.directory)
    words, texts = encoded_texts
    assert words[0].endswith(" is late !") and texts[0].endswith(" is LATE!")
    assert len(list(runs[0].corpus_directory.glob("guide-*.npz"))) == 2

    shutil.rmtree(tmp_path / "runs" / "language_models")
    define_run(settings | {"seed": 5})  # the embeddings are cached
    define_run(settings | {"model.topics": 0, "model.guide_encoder": "./missing"})
    assert not (tmp_path / "runs" / "language_models").exists()
    with pytest.raises(InputError, match=r"Cannot use model\.guide_encoder=\./missing"):
        define_run(settings | {"model.guide_encoder": "./missing"})
