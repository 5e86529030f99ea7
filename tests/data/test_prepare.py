"""`tavae prepare`: the corpus cache, word vectors and downloads."""

import functools
import hashlib
import http.server
import json
import shutil
import subprocess
import threading
from pathlib import Path

import numpy as np
import pytest
from support import TAVAE_COMMAND, read_clinc_rows

from tavae_dist.data.corpus import Corpus
from tavae_dist.data.prepare.cache import prepare_corpus
from tavae_dist.data.prepare.locate import describe_missing_files
from tavae_dist.errors import InputError
from tavae_dist.runner.compose import compose_run


def test_shipped_corpora_have_expected_sizes_and_labels(tavae):
    coco, clinc = tavae("prepare", "data=coco"), tavae("prepare", "data=clinc150")
    assert coco["sentences"]["test"] == 10_000
    assert coco["sentences"]["train"] + coco["sentences"]["valid"] == 10_000
    assert clinc["sentences"] == {"train": 15_000, "valid": 3_000, "test": 4_500}
    reviews = tavae("prepare", "data=cr")
    assert sum(reviews["sentences"].values()) == 1524
    assert reviews["labels"] == ["negative", "positive"]
    assert (coco["labels"], len(clinc["labels"])) == ([], 10)
    assert "sentences: auto_and_commute (1500), banking" in tavae.run_text(
        "prepare", "data=clinc150"
    )
    assert isinstance(Corpus.open(Path(coco["folder"])).splits["train"].tokens.base, np.memmap)


def test_concurrent_processes_prepare_corpus_once(tmp_path):
    command = [*TAVAE_COMMAND, "prepare", "data=clinc150", f"output={tmp_path}", "--json"]
    popen_options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
    processes = [subprocess.Popen(command, **popen_options) for _ in range(5)]
    outputs, logs = zip(*(process.communicate(timeout=120) for process in processes), strict=True)
    assert len({json.loads(output)["fingerprint"] for output in outputs}) == 1
    assert "".join(logs).count("Preparing") == 1


def test_cache_is_keyed_by_content_and_rebuilds_incomplete_entry(tavae, requests_csv, tmp_path):
    original = tavae("prepare", f"data.path={requests_csv}")
    copy_path = Path(shutil.copy(requests_csv, tmp_path / "moved.csv"))
    assert tavae("prepare", f"data.path={copy_path}")["folder"] == original["folder"]

    directory = Path(original["folder"])
    (directory / "corpus.json").unlink()
    (directory / "train.tokens.npy").write_bytes(b"half")
    assert tavae("prepare", f"data.path={requests_csv}") == original
    assert len(Corpus.open(directory).splits["train"].tokens) > 1000

    copy_path.write_bytes(copy_path.read_bytes() + b"one more request,home\n")
    assert tavae("prepare", f"data.path={copy_path}")["fingerprint"] != original["fingerprint"]


def test_overlap_of_held_out_and_train_sentences_is_reported(tavae, tmp_path, caplog):
    directory = tmp_path / "corpus"
    directory.mkdir()
    lines = [text for text, _ in read_clinc_rows(every=50)]
    (directory / "train.txt").write_text("\n".join(lines[:250]), encoding="utf-8")
    (directory / "test.txt").write_text("\n".join(lines[230:]), encoding="utf-8")
    assert tavae("prepare", "data.path=corpus")["in_train"] == {"train": 0, "valid": 0, "test": 20}
    assert "20 of 70 test sentences are also in train" in caplog.text


def test_glove_vectors_are_loaded_and_validated(tavae, requests_csv, tmp_path):
    glove = tmp_path / "glove.txt"
    glove.write_text("zzz 0 0 0\nmy 1 2 3\nmy own 7 7 7\ncard 4 5 6\n")
    arguments = ("prepare", f"data.path={requests_csv}", f"data.glove={glove}")
    corpus = Corpus.open(Path(tavae(*arguments)["folder"]))
    assert corpus.vectors[corpus.vocabulary.encode(["my", "card"])].tolist() == [
        [1, 2, 3],
        [4, 5, 6],
    ]
    assert np.isfinite(corpus.vectors).sum() == 6
    assert "size 3, but model.embedding_size=256" in tavae.run_expecting_error(
        "train", *arguments[1:]
    )
    glove.write_text("my 1 2 3\ncard 4 5\n")
    assert "line 2" in tavae.run_expecting_error(*arguments)


def compute_hash_settings(path):
    """Return a git blob hash for the train file and a SHA-256 for the others, to test both."""
    if "train" not in path.name:
        return {"sha256": hashlib.sha256(path.read_bytes()).hexdigest()}
    return {"git_blob": subprocess.check_output(["git", "hash-object", path], text=True).strip()}


@pytest.fixture
def download_server(tmp_path, monkeypatch):
    """Serve a corpus over HTTP. Yield its directory and a builder of data=ptb configs for it."""
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    served_directory = tmp_path / "site"
    served_directory.mkdir()
    lines = [f"{text}\n" for text, _ in read_clinc_rows(every=50)]
    for offset, split in enumerate(("train", "valid", "test")):
        (served_directory / f"ptb.{split}.txt").write_text(
            "".join(lines[offset::3]), encoding="utf-8"
        )
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=served_directory)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        download = {
            "url": f"http://127.0.0.1:{server.server_port}",
            "files": {
                path.name: {"path": path.name, **compute_hash_settings(path)}
                for path in served_directory.iterdir()
            },
        }

        def build_config(**overrides):
            return compose_run({"data": "ptb", "data.download": download, **overrides}).data

        yield served_directory, build_config
        server.shutdown()


def test_download_is_verified_and_cached(download_server, tmp_path):
    served_directory, build_config = download_server
    cache_directory = tmp_path / "cache"
    test_path = served_directory / "ptb.test.txt"
    original_content = test_path.read_bytes()
    test_path.write_bytes(original_content + b"tampered\n")
    with pytest.raises(InputError, match="expected hash"):
        prepare_corpus(build_config(), cache_directory)
    test_path.unlink()
    with pytest.raises(InputError, match=r"404.*data\.path=DIRECTORY"):
        prepare_corpus(build_config(), cache_directory)
    assert "downloads it" in describe_missing_files(build_config(), cache_directory)

    test_path.write_bytes(original_content)
    downloaded = prepare_corpus(build_config(), cache_directory)
    assert downloaded.manifest["sentences"] == {"train": 100, "valid": 100, "test": 100}
    shutil.rmtree(served_directory)
    assert prepare_corpus(build_config(), cache_directory) == downloaded


def test_local_copy_replaces_download_and_modified_copy_is_renamed(download_server, tmp_path):
    served_directory, build_config = download_server
    cache_directory = tmp_path / "cache"
    copy_path = served_directory.rename(tmp_path / "copy")
    imported = prepare_corpus(build_config(**{"data.path": copy_path}), cache_directory)
    assert imported.name == "ptb"
    assert prepare_corpus(build_config(), cache_directory) == imported
    (copy_path / "ptb.test.txt").write_text("just this\n")
    modified = prepare_corpus(build_config(**{"data.path": copy_path}), cache_directory)
    assert modified.name == "ptb-modified"


def test_manual_download_reports_expected_files_and_reads_them(tavae, tmp_path):
    download_directory = tmp_path / "runs" / "corpora" / "downloads" / "bnc"
    assert f"train.txt, valid.txt, test.txt in {download_directory}" in tavae.run_expecting_error(
        "prepare", "data=bnc_whole"
    )
    download_directory.mkdir(parents=True)
    lines = [text for text, _ in read_clinc_rows(every=2)]
    for offset, split in enumerate(("train", "valid", "test")):
        split_lines = lines[offset::3]
        text = "".join(
            "\t".join(split_lines[start : start + 10]) + "\n"
            for start in range(0, len(split_lines), 10)
        )
        (download_directory / f"{split}.txt").write_text(text, encoding="utf-8")
    by_sentence = tavae("prepare", "data=bnc")
    by_document = tavae("prepare", "data=bnc_whole", "data.topic_min_documents=5")
    assert (by_sentence["sentences"]["train"], by_document["sentences"]["train"]) == (2500, 250)
    assert (by_document["name"], by_document["longest_sentence"]) == ("bnc_whole", 60)
