"""The mapping between words and integer ids."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path

from tavae_dist.errors import CorruptFileError, check_format_version
from tavae_dist.files import hash_json, read_json_object, write_json

PAD, START, END, UNKNOWN = range(4)
SPECIAL_TOKENS = ("<pad>", "<s>", "</s>", "<unk>")
FORMAT_VERSION = 1


@dataclass(frozen=True)
class Vocabulary:
    words: Sequence[str]  # by id: SPECIAL_TOKENS, then the words by descending frequency
    topic_word_ids: Sequence[int]  # the words that are the input of topic models

    def __len__(self) -> int:
        return len(self.words)

    @cached_property
    def ids(self) -> dict[str, int]:
        """The id of each word.

        Of the special tokens, only `<unk>` is included, so a literal `</s>` in a text is not END.
        """
        return {word: word_id for word_id, word in enumerate(self.words[UNKNOWN:], UNKNOWN)}

    def encode(self, words: Iterable[str]) -> list[int]:
        return [self.ids.get(word, UNKNOWN) for word in words]

    def decode(self, ids: Iterable[int]) -> str:
        return " ".join(self.words[word_id] for word_id in ids)

    def save(self, path: Path) -> None:
        document = {"format": FORMAT_VERSION, "words": self.words, "topic_ids": self.topic_word_ids}
        write_json(path, {**document, "sha256": hash_json(document)})

    @classmethod
    def load(cls, path: Path) -> "Vocabulary":
        document = read_json_object(path, "format", "words", "topic_ids")
        check_format_version(document["format"], FORMAT_VERSION, path)
        if (checksum := document.pop("sha256", None)) and checksum != hash_json(document):
            raise CorruptFileError(f"{path} is corrupt (its checksum does not match).")
        return cls(document["words"], document["topic_ids"])
