"""A user's prompt: its conversion to decoder tokens, and its restoration in the samples."""

import logging
import reprlib
from dataclasses import dataclass
from typing import Self

from tavae_dist.data.prepare.text_alignment import clean_text
from tavae_dist.data.tokenizer import Tokenizer
from tavae_dist.data.vocabulary import UNKNOWN
from tavae_dist.errors import InputError
from tavae_dist.generation.codec import WordCodec

log = logging.getLogger(__name__)


@dataclass(frozen=True)
class Prompt:
    text: str  # as written, on one line
    token_ids: tuple[int, ...]  # the decoder's
    tokenizer: Tokenizer

    @classmethod
    def encode(cls, text: str, codec: WordCodec, tokenizer: Tokenizer) -> Self:
        """Raise `InputError` unless `text` is a string with at least one token."""
        line = clean_text(text) if isinstance(text, str) else ""
        if not (line and (token_ids := codec.encode_prompt(line, tokenizer))):
            raise InputError(
                f"prompt must be a text with at least one word, not {reprlib.repr(text)}. Omit it "
                "to generate whole sentences."
            )
        return cls(line, token_ids, tokenizer)

    def warn_of_unknown_words(self) -> None:
        if UNKNOWN in self.token_ids:  # which implies that the decoder's tokens are words
            pairs = zip(self.tokenizer(self.text), self.token_ids, strict=True)
            words = dict.fromkeys(word for word, token_id in pairs if token_id == UNKNOWN)
            log.warning(
                "The model does not know these words of the prompt, and reads them as <unk>: %s",
                ", ".join(words),
            )

    def detokenize_sample(self, line: str) -> str:
        """Detokenize a word-level sample, with the prompt as written in place of its tokens."""
        continuation = line.split(" ")[len(self.token_ids) :]
        # The prompt's last character determines whether a space follows it.
        return self.text[:-1] + self.tokenizer.detokenize(" ".join([self.text[-1], *continuation]))
