"""A mock of the Hugging Face Hub, and model directories that can be stored but not loaded."""

import json
import shutil
from types import SimpleNamespace

import numpy as np
from safetensors.numpy import save_file

UNUSED_FILES = ("pytorch_model.bin", "modeling_custom.py", "README.md", "onnx/config.json")


def write_mock_model(directory, seed=0, architecture="GPT2LMHeadModel"):
    (directory / "onnx").mkdir(parents=True, exist_ok=True)
    config = {"model_type": "gpt2", "architectures": [architecture]}
    (directory / "config.json").write_text(json.dumps(config))
    for name in ("tokenizer.json", "vocab.json", *UNUSED_FILES):
        (directory / name).write_text("{}")
    weights = {"weight": np.random.default_rng(seed).random((40, 8)), "bias": np.zeros(8)}
    save_file(weights, directory / "model.safetensors")
    return directory


class MockHub:
    """Replaces downloads. Cache lookups run huggingface_hub's own code, on an empty cache."""

    def __init__(self, directory, monkeypatch):
        # Imported here, because conftest.py sets variables that huggingface_hub reads on import.
        from huggingface_hub import errors, snapshot_download, utils

        self.cache_directory = directory / "cache"
        self.requests = []  # the (repo_id, revision) of each download
        self.error = None  # if it is set, each download raises it
        self._directory = directory
        self._latest_revisions = {}

        def download(repo_id, revision, allow_patterns, local_files_only=False):
            options = {"revision": revision, "allow_patterns": allow_patterns}
            if not local_files_only:
                self.requests.append((repo_id, revision))
                if self.error:
                    raise self.error
                if repo_id not in self._latest_revisions:
                    raise self.build_http_error(errors.RepositoryNotFoundError)
                commit = revision or self._latest_revisions[repo_id]
                source = directory / commit
                repository = self.cache_directory / f"models--{repo_id.replace('/', '--')}"
                names = [str(path.relative_to(source)) for path in source.rglob("*.*")]
                for name in utils.filter_repo_objects(names, allow_patterns=allow_patterns):
                    target = repository / "snapshots" / commit / name
                    target.parent.mkdir(parents=True, exist_ok=True)
                    shutil.copy(source / name, target)
                if not revision:
                    (repository / "refs").mkdir(exist_ok=True)
                    (repository / "refs" / "main").write_text(commit)
            return snapshot_download(
                repo_id, cache_dir=self.cache_directory, local_files_only=True, **options
            )

        monkeypatch.setattr("tavae_dist.storage.hub.snapshot_download", download)

    def publish(self, repo_id, seed=0):
        """Make the mock model with `seed` the latest revision of `repo_id`, and return its hash."""
        revision = self._latest_revisions[repo_id] = f"{seed:040x}"
        write_mock_model(self._directory / revision, seed)
        return revision

    def clear_cache(self):
        shutil.rmtree(self.cache_directory)

    @staticmethod
    def build_http_error(error_class):
        return error_class("mock error", response=SimpleNamespace(headers={}, request=None))
