"""The files of a Hugging Face model that are used: its config, tokenizer and safetensors weights.

Pickled weights and Python files can execute code, so they are never downloaded or copied.
"""

import json
import re
from pathlib import Path

from safetensors import SafetensorError, safe_open

from tavae_dist.errors import InputError
from tavae_dist.files import copy_file, hash_json, hash_large_file, read_json_object

_CONFIG_FILE = "config.json"
_TOKENIZER_FILE = "tokenizer.json"
_WEIGHT_INDEX_FILE = "model.safetensors.index.json"
_FILE_NAMES = (
    _CONFIG_FILE,
    *("model.safetensors", "model*-of-*.safetensors", _WEIGHT_INDEX_FILE),
    *(_TOKENIZER_FILE, "tokenizer_config.json", "special_tokens_map.json", "added_tokens.json"),
    "chat_template.jinja",
    *("modules.json", "config_sentence_transformers.json", "sentence_*_config.json"),
)
# tokenizer.json replaces these. Ignoring them gives all copies of a model the same fingerprint.
_VOCABULARY_FILE_NAMES = (
    *("vocab.json", "merges.txt", "vocab.txt"),
    *("tokenizer.model", "spiece.model", "sentencepiece.bpe.model"),
)
# A sentence-transformers model has a subdirectory for each module, such as 1_Pooling.
_PREFIXES = ("", "[0-9]_*/")
FILE_PATTERNS = [prefix + name for prefix in _PREFIXES for name in _FILE_NAMES]
VOCABULARY_PATTERNS = [prefix + name for prefix in _PREFIXES for name in _VOCABULARY_FILE_NAMES]

# The class names of transformers' text generators. Multimodal decoders use the last suffix.
_GENERATOR_ARCHITECTURE = re.compile("CausalLM|LMHead|ConditionalGeneration")
_COMPARED_BYTES_PER_TENSOR = 2**16


def list_model_files(directory: Path) -> list[Path]:
    def find_files(patterns: list[str]) -> set[Path]:
        return {path for pattern in patterns for path in directory.glob(pattern) if path.is_file()}

    paths = find_files(FILE_PATTERNS)
    if not any(path.name == _TOKENIZER_FILE for path in paths):
        paths |= find_files(VOCABULARY_PATTERNS)
    return sorted(paths)


def compute_model_fingerprint(directory: Path) -> str:
    """Hash the relative paths and the contents of the model's files."""
    paths = list_model_files(directory)
    hashes = {path.relative_to(directory).as_posix(): hash_large_file(path) for path in paths}
    return hash_json(hashes)[:16]


def copy_model_files(source_directory: Path, target_directory: Path) -> None:
    for path in list_model_files(source_directory):
        copy_file(path, target_directory / path.relative_to(source_directory))


def check_model_files(directory: Path) -> None:
    """Raise `InputError` unless `directory` has a config, complete weights and a tokenizer."""
    paths = list_model_files(directory)
    names = {path.name for path in paths}
    if _CONFIG_FILE not in names:
        raise InputError(f"{directory} has no {_CONFIG_FILE}, so it is not a Hugging Face model.")
    if not (weight_files := _list_weight_files(directory)):
        raise InputError(
            f"{directory} has no model.safetensors. Pickled weights, such as pytorch_model.bin, "
            "are not loaded. Convert them with transformers' `save_pretrained`."
        )
    for index_file in {path.with_name(_WEIGHT_INDEX_FILE) for path in paths if "-of-" in path.name}:
        shard_names = read_json_object(index_file, "weight_map")["weight_map"].values()
        if missing_names := set(shard_names) - names:
            raise InputError(f"{directory} lacks the weights file {min(missing_names)}.")
    for path in weight_files:
        try:
            with safe_open(path, "numpy"):
                pass
        except SafetensorError as error:
            raise InputError(
                f"{path} is not a safetensors file ({error}). It may be an incomplete download, or "
                "a Git LFS pointer."
            ) from None
    if names.isdisjoint([_TOKENIZER_FILE, *_VOCABULARY_FILE_NAMES]):
        raise InputError(
            f"{directory} has no {_TOKENIZER_FILE}. Add it with the tokenizer's `save_pretrained`."
        )


def check_causal_architecture(directory: Path) -> None:
    """Raise `InputError` if the config names a model without a next-token head, such as BERT."""
    config = read_json_object(directory / _CONFIG_FILE, "model_type")
    architectures = ", ".join(config.get("architectures") or [])
    if architectures and not _GENERATOR_ARCHITECTURE.search(architectures):
        raise InputError(f"Its architecture, {architectures}, is not a causal language model.")


def have_same_weights(first_directory: Path, second_directory: Path) -> bool:
    """Return whether one model has all tensors of the other, under any names and in any shards."""
    first, second = map(_compute_tensor_keys, (first_directory, second_directory))
    return first <= second or second <= first


def _list_weight_files(directory: Path) -> list[Path]:
    return [path for path in list_model_files(directory) if path.suffix == ".safetensors"]


def _compute_tensor_keys(directory: Path) -> set[tuple[int, bytes]]:
    """Return the byte count and the first bytes of each tensor. NumPy cannot load bf16 tensors."""
    keys = set()
    for path in _list_weight_files(directory):
        with path.open("rb") as file:
            header = json.loads(file.read(int.from_bytes(file.read(8), "little")))
            header.pop("__metadata__", None)
            data_offset = file.tell()
            for start, end in (tensor["data_offsets"] for tensor in header.values()):
                file.seek(data_offset + start)
                keys.add((end - start, file.read(min(end - start, _COMPARED_BYTES_PER_TENSOR))))
    return keys
