"""A prepared (tokenized and split) corpus, and its storage format."""

import hashlib
import logging
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import pairwise
from pathlib import Path
from typing import Any, NotRequired, TypedDict

import numpy as np
from filelock import FileLock, Timeout
from numpy.typing import NDArray

from tavae_dist.data.vocabulary import END, PAD, START, UNKNOWN, Vocabulary
from tavae_dist.errors import CorruptFileError, check_format_version
from tavae_dist.files import copy_file, hash_json, read_json_object, write_json
from tavae_dist.integrity import find_corruption, hash_npy, map_npy, write_npy

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
MANIFEST_FILE = "corpus.json"
VOCABULARY_FILE = "vocabulary.json"
SPLITS = ("train", "valid", "test")
NO_LABEL = -1  # the label id of an unlabeled sentence

IntArray = NDArray[np.signedinteger[Any]]
FloatArray = NDArray[np.float64]
TextArray = NDArray[np.object_]  # of str


class CorpusManifest(TypedDict):
    """corpus.json: the statistics of a prepared corpus. The counts are keyed by split name."""

    format: int
    fingerprint: str  # a hash of the arrays, the vocabulary and the label names
    array_hashes: NotRequired[dict[str, str]]  # the SHA-256 of each array's data, by file stem
    sentences: dict[str, int]  # the sentence count
    documents: dict[str, int]  # the document count
    words: dict[str, int]  # the token count
    truncated: dict[str, int]  # the number of sentences truncated to data.max_length
    truncated_words: NotRequired[dict[str, int]]  # the number of words that this removed
    in_train: dict[str, int]  # the number of held-out sentences that also occur in train
    unknown_share: dict[str, float]  # the fraction of tokens that are <unk>
    longest: dict[str, int]  # the maximum sentence length
    longest_sentence: int  # the maximum sentence length in train
    vocabulary: int  # the vocabulary size, including the special tokens
    topic_vocabulary: int  # the number of topic words
    labels: list[str]  # the label names, by label id
    label_counts: list[int]  # the number of training sentences, by label id
    language: str | None  # the language code of the stop words
    vector_size: int | None  # the dimension of the pretrained word vectors, if any


@dataclass(frozen=True)
class Split:
    """A sequence of tokenized sentences, stored as one flat array with offsets."""

    tokens: IntArray  # (token_count,) word ids of all sentences, without START and END
    offsets: IntArray  # (sentence_count + 1,); sentence i is tokens[offsets[i]:offsets[i + 1]]
    labels: IntArray  # (sentence_count,) label ids, or NO_LABEL
    truncated_count: int = 0  # sentences that were truncated to data.max_length
    truncated_word_count: int = 0  # the words that this removed
    train_overlap_count: int = 0  # held-out sentences that also occur in the training split
    # (document_count + 1,) offsets into the sentences. None if each sentence is a document.
    document_offsets: IntArray | None = None
    # (sentence_count,) each sentence with its case and punctuation. Only the corpus and the samples
    # of a pretrained decoder have it.
    texts: TextArray | None = None

    @classmethod
    def from_sentences(
        cls, sentences: Sequence[IntArray], labels: IntArray | None = None
    ) -> "Split":
        """Build a split from word id arrays of shape (length,) and `labels` (sentence_count,)."""
        tokens = np.concatenate([np.empty(0, np.int64), *sentences])
        offsets = np.cumsum([0, *map(len, sentences)])
        return cls(tokens, offsets, np.full(len(sentences), NO_LABEL) if labels is None else labels)

    @classmethod
    def concatenate(cls, first: "Split", second: "Split") -> "Split":
        """Return the sentences of both splits, with their texts if both have texts."""
        texts = None
        if first.texts is not None and second.texts is not None:
            texts = np.concatenate([first.texts, second.texts])
        return cls(
            np.concatenate([first.tokens, second.tokens]),
            np.concatenate([first.offsets, first.offsets[-1] + second.offsets[1:]]),
            np.concatenate([first.labels, second.labels]),
            texts=texts,
        )

    def __len__(self) -> int:
        return len(self.labels)

    @property
    def lengths(self) -> IntArray:
        """The token count of each sentence, of shape (sentence_count,)."""
        return np.diff(self.offsets)

    @property
    def document_count(self) -> int:
        return len(self) if self.document_offsets is None else len(self.document_offsets) - 1

    @property
    def unknown_fraction(self) -> float:
        return float(np.mean(self.tokens == UNKNOWN))

    def get_sentence(self, index: int) -> IntArray:
        """Return the word ids of one sentence, of shape (length,)."""
        return self.tokens[self.offsets[index] : self.offsets[index + 1]]

    def take(self, indices: IntArray) -> "Split":
        """Return the sentences at `indices` (selected_count,), without document boundaries."""
        starts = self.offsets[indices]
        lengths = self.offsets[indices + 1] - starts
        offsets = np.concatenate([[0], lengths.cumsum()])
        token_indices = np.repeat(starts - offsets[:-1], lengths) + np.arange(offsets[-1])
        texts = None if self.texts is None else self.texts[indices]
        tokens = self.tokens[token_indices].astype(np.int64)
        return Split(tokens, offsets, self.labels[indices], texts=texts)

    def merge_into_documents(self, join_texts: bool = True) -> "Split":
        """Return a split in which the sentences of each document are joined into one sequence.

        A caller that uses only the word ids passes `join_texts=False`, to skip joining `texts`.
        """
        if self.document_offsets is None:
            return self
        texts = None
        if join_texts and self.texts is not None:
            bounds = pairwise(self.document_offsets.tolist())
            texts = np.array([" ".join(self.texts[start:end]) for start, end in bounds], object)
        return Split(
            self.tokens,
            self.offsets[self.document_offsets],
            self.labels[self.document_offsets[:-1]],
            texts=texts,
        )

    def filter_labeled(self) -> "Split":
        return self.take(np.flatnonzero(self.labels != NO_LABEL))

    def resample(self, sentence_count: int) -> "Split":
        """Return exactly `sentence_count` random sentences, with the same seed in every run.

        Sentences are repeated only if `sentence_count` exceeds the size of the split.
        """
        permutation = np.random.default_rng(0).permutation(len(self))
        return self.take(np.resize(permutation, sentence_count))

    def subsample(self, max_sentence_count: int) -> "Split":
        """Return at most `max_sentence_count` random sentences, without repetition."""
        return self.resample(min(max_sentence_count, len(self)))

    def make_unknowns_distinct(self, id_offset: int = 0) -> "Split":
        """Replace each UNKNOWN with a unique negative id, so that no n-gram match includes one.

        The ids start at `-1 - id_offset`, which lets two splits use disjoint ranges.
        """
        unique_ids = -1 - id_offset - np.arange(len(self.tokens))
        return replace(self, tokens=np.where(self.tokens == UNKNOWN, unique_ids, self.tokens))

    def to_padded_array(self, indices: IntArray, sequence_length: int | None = None) -> IntArray:
        """Return the sentences at `indices` as an array (batch_size, sequence_length + 1).

        Each row is START, the word ids, END and then PAD. `sequence_length` is the number of
        predicted positions. It defaults to the maximum sentence length plus one for END.
        """
        starts = self.offsets[indices][:, None]
        lengths = self.offsets[1:][indices][:, None] - starts
        min_sequence_length = int(lengths.max()) + 1
        if sequence_length is None:
            sequence_length = min_sequence_length
        elif sequence_length < min_sequence_length:
            raise ValueError(
                f"sequence_length={sequence_length}, but the longest sentence needs "
                f"{min_sequence_length}."
            )
        positions = np.arange(sequence_length)
        rows = np.full((len(starts), sequence_length + 1), START, np.int64)
        rows[:, 1:] = np.where(positions == lengths, END, PAD)
        is_word = positions < lengths
        rows[:, 1:][is_word] = self.tokens[(starts + positions)[is_word]]
        return rows


@dataclass(frozen=True)
class Corpus:
    """The train, valid and test splits of a corpus, with their vocabulary and label names."""

    vocabulary: Vocabulary
    splits: dict[str, Split]
    labels: list[str]  # the label names, by label id
    # (vocabulary_size, embedding_size) pretrained word vectors. The row of a missing word is NaN.
    vectors: NDArray[np.float32] | None = None
    directory: Path | None = None  # holds the stored corpus and its artifacts
    language: str | None = None  # the language code of the stop words
    text_fingerprint: str | None = None  # the hash of the splits' `texts`, if they were loaded

    @property
    def max_sentence_length(self) -> int:
        """The maximum sentence length in the training split, in tokens."""
        return int(self.splits["train"].lengths.max())

    @property
    def has_categorical_labels(self) -> bool:
        """Whether the labels are classes rather than row ids.

        That requires two or more labels, with a mean of two or more training sentences each.
        """
        labeled_count = int(np.sum(self.splits["train"].labels != NO_LABEL))
        return len(self.labels) >= 2 and labeled_count >= 2 * len(self.labels)

    def drop_unseen_labels(self) -> "Corpus":
        """Remove the labels that train lacks, which a model cannot be conditioned on.

        Their held-out sentences become unlabeled, and the remaining labels are renumbered.
        """
        seen_ids = np.setdiff1d(self.splits["train"].labels, [NO_LABEL])
        # The extra last element maps NO_LABEL, which is index -1, to itself.
        new_ids = np.full(len(self.labels) + 1, NO_LABEL)
        new_ids[seen_ids] = np.arange(len(seen_ids))
        splits = {
            name: replace(split, labels=new_ids[split.labels])
            for name, split in self.splits.items()
        }
        return replace(self, splits=splits, labels=[self.labels[index] for index in seen_ids])

    def save(self, directory: Path) -> None:
        arrays = self._collect_arrays()
        manifest = self._build_manifest(arrays)
        _delete_other_corpus(directory, manifest["fingerprint"])
        for name, array in arrays.items():
            write_npy(directory / f"{name}.npy", array)
        self.vocabulary.save(directory / VOCABULARY_FILE)
        # The manifest is written last, so its presence means that all other files are complete.
        write_json(directory / MANIFEST_FILE, manifest)

    def _collect_arrays(self) -> dict[str, NDArray[Any]]:
        """Return the arrays to store, keyed by file stem."""
        arrays: dict[str, NDArray[Any]] = {}
        for name, split in self.splits.items():
            arrays[f"{name}.tokens"] = split.tokens
            arrays[f"{name}.offsets"] = split.offsets
            arrays[f"{name}.labels"] = split.labels
            if split.document_offsets is not None:
                arrays[f"{name}.documents"] = split.document_offsets
        if self.vectors is not None:
            arrays["vectors"] = self.vectors
        return arrays

    def _build_manifest(self, arrays: dict[str, NDArray[Any]]) -> CorpusManifest:
        array_hashes = {name: hashlib.sha256(array).hexdigest() for name, array in arrays.items()}
        train_labels = self.splits["train"].labels
        label_counts = np.bincount(train_labels[train_labels >= 0], minlength=len(self.labels))
        splits = self.splits.items()
        return {
            "format": FORMAT_VERSION,
            "fingerprint": _compute_fingerprint(array_hashes, self.vocabulary, self.labels),
            "array_hashes": array_hashes,
            "sentences": {name: len(split) for name, split in splits},
            "documents": {name: split.document_count for name, split in splits},
            "words": {name: len(split.tokens) for name, split in splits},
            "truncated": {name: split.truncated_count for name, split in splits},
            "truncated_words": {name: split.truncated_word_count for name, split in splits},
            "in_train": {name: split.train_overlap_count for name, split in splits},
            "unknown_share": {name: split.unknown_fraction for name, split in splits},
            "longest": {name: int(split.lengths.max()) for name, split in splits},
            "longest_sentence": self.max_sentence_length,
            "vocabulary": len(self.vocabulary),
            "topic_vocabulary": len(self.vocabulary.topic_word_ids),
            "labels": self.labels,
            "label_counts": label_counts.tolist(),
            "language": self.language,
            "vector_size": None if self.vectors is None else self.vectors.shape[1],
        }

    @classmethod
    def open(cls, directory: Path) -> "Corpus":
        """Verify and open the corpus in `directory`. Its arrays are memory-mapped and read-only."""
        manifest = verify_corpus(directory)
        array_names = _list_array_names(manifest)

        def load_array(name: str) -> NDArray[Any]:
            return np.asarray(map_npy(directory / f"{name}.npy"))

        has_documents = "train.documents" in array_names
        splits = {
            name: Split(
                tokens=load_array(f"{name}.tokens"),
                offsets=load_array(f"{name}.offsets"),
                labels=load_array(f"{name}.labels"),
                truncated_count=manifest["truncated"][name],
                train_overlap_count=manifest["in_train"][name],
                document_offsets=load_array(f"{name}.documents") if has_documents else None,
            )
            for name in SPLITS
        }
        vectors = load_array("vectors") if manifest["vector_size"] else None
        vocabulary = Vocabulary.load(directory / VOCABULARY_FILE)
        return cls(vocabulary, splits, manifest["labels"], vectors, directory)

    @classmethod
    def open_for_training(cls, directory: Path) -> "Corpus":
        """Open a prepared corpus as runs use it: without labels that the training split lacks."""
        return cls.open(directory).drop_unseen_labels()

    def get_or_create_artifact(self, name: str, write_artifact: Callable[[Path], None]) -> Path:
        """Return the path of the file `name`, derived from this corpus and cached beside it.

        If it is missing, or is a corrupt .npz or .safetensors file, `write_artifact(path)`
        creates it. A file lock ensures that only one of several concurrent processes does so.
        """
        assert self.directory
        path = self.directory / name
        if find_corruption(path):
            lock = FileLock(self.directory / f".{name}.lock")
            try:
                acquired_lock = lock.acquire(blocking=False)
            except Timeout:
                log.info("Waiting for another process to fit %s", name)
                acquired_lock = lock.acquire()
            with acquired_lock:
                if error := find_corruption(path):
                    if path.exists():
                        log.warning("%s Fitting it again.", error)
                    write_artifact(path)
        return path


def read_manifest(directory: Path) -> CorpusManifest:
    path = directory / MANIFEST_FILE
    manifest: CorpusManifest = read_json_object(path, "format", "fingerprint")
    check_format_version(manifest["format"], FORMAT_VERSION, directory)
    return manifest


def verify_corpus(directory: Path) -> CorpusManifest:
    """Return the corpus's manifest. Raise `CorruptFileError` if a file is missing or corrupt."""
    manifest = read_manifest(directory)
    array_hashes = {}
    for name in _list_array_names(manifest):
        path = directory / f"{name}.npy"
        array_hashes[name] = hash_npy(path)
        if array_hashes[name] != manifest.get("array_hashes", array_hashes).get(name):
            raise CorruptFileError(f"{path} is corrupt (its checksum does not match).")
    vocabulary = Vocabulary.load(directory / VOCABULARY_FILE)
    # This also covers a corpus without `array_hashes`, but cannot identify the file.
    fingerprint = _compute_fingerprint(array_hashes, vocabulary, manifest["labels"])
    if fingerprint != manifest["fingerprint"]:
        raise CorruptFileError(f"{directory} is corrupt (its files do not match its fingerprint).")
    return manifest


def copy_corpus(source_directory: Path, target_directory: Path) -> None:
    """Copy a prepared corpus, without its artifacts."""
    manifest = read_manifest(source_directory)
    _delete_other_corpus(target_directory, manifest["fingerprint"])
    array_files = [f"{name}.npy" for name in _list_array_names(manifest)]
    for file_name in (*array_files, VOCABULARY_FILE, MANIFEST_FILE):
        copy_file(source_directory / file_name, target_directory / file_name)


def _list_array_names(manifest: CorpusManifest) -> list[str]:
    kinds = ["tokens", "offsets", "labels"]
    if manifest["documents"] != manifest["sentences"]:
        kinds.append("documents")
    names = [f"{split_name}.{kind}" for split_name in SPLITS for kind in kinds]
    return [*names, "vectors"] if manifest["vector_size"] else names


def _compute_fingerprint(
    array_hashes: dict[str, str], vocabulary: Vocabulary, labels: list[str]
) -> str:
    return hash_json([array_hashes, vocabulary.words, vocabulary.topic_word_ids, labels])[:16]


def _delete_other_corpus(directory: Path, fingerprint: str) -> None:
    """Delete the manifest and artifacts in `directory`, unless they belong to `fingerprint`."""
    with suppress(CorruptFileError):
        if read_manifest(directory)["fingerprint"] == fingerprint:
            return
    for pattern in (MANIFEST_FILE, "*.npz", "*.safetensors", "encoder-*.npy"):
        for path in directory.glob(pattern):
            path.unlink(missing_ok=True)
