"""The perplexity of texts under a pretrained causal language model."""

from collections.abc import Iterator
from pathlib import Path
from typing import NamedTuple

import torch
from torch.nn import functional
from torch.nn.utils.rnn import pad_sequence

from tavae_dist.distributed.numerics import use_reproducible_numerics
from tavae_dist.nn.language_model import load_language_model, load_tokenizer

_LOGITS_PER_BATCH = 2**25
_MAX_WINDOW_LENGTH = 1024  # bounds the memory of one text, for a model with a longer context
_IGNORED_TARGET = -100  # the default `ignore_index` of `cross_entropy`


class _Window(NamedTuple):
    input_ids: list[int]
    target_ids: list[int]  # the next token at each position, or _IGNORED_TARGET


class FluencyScorer:
    def __init__(self, directory: Path, device: torch.device) -> None:
        self._device = device
        self._tokenizer = load_tokenizer(directory)
        self._model: torch.nn.Module = load_language_model(directory)
        self._model.to(device)
        config = self._model.config.get_text_config()
        self._vocabulary_size = config.vocab_size
        context_length = getattr(config, "max_position_embeddings", None) or _MAX_WINDOW_LENGTH
        self._window_length = min(context_length, _MAX_WINDOW_LENGTH)

    def sum_nll(self, texts: list[str]) -> tuple[float, int]:
        """Return the total negative log-likelihood of the tokens of `texts`, and their count.

        Each text follows the BOS token, or EOS if the model has none. No EOS token is scored.
        """
        tokenizer = self._tokenizer
        bos_id = (
            tokenizer.eos_token_id if tokenizer.bos_token_id is None else tokenizer.bos_token_id
        )
        sequences = tokenizer(texts, add_special_tokens=False, verbose=False).input_ids
        windows = [
            window for ids in sequences for window in self._split_into_windows([bos_id, *ids])
        ]
        windows.sort(key=lambda window: len(window.input_ids), reverse=True)
        nll_sum, start = 0.0, 0
        while start < len(windows):
            logits_per_window = len(windows[start].input_ids) * self._vocabulary_size
            batch_size = max(1, _LOGITS_PER_BATCH // logits_per_window)
            nll_sum += self._sum_batch_nll(windows[start : start + batch_size])
            start += batch_size
        return nll_sum, sum(map(len, sequences))

    def _split_into_windows(self, token_ids: list[int]) -> Iterator[_Window]:
        """Yield windows that overlap by half or more. Each token but the first is a target once."""
        input_ids, target_ids = token_ids[:-1], token_ids[1:]
        scored_count = 0
        while scored_count < len(target_ids):
            start = max(0, scored_count - self._window_length // 2)
            end = start + self._window_length
            ignored_targets = [_IGNORED_TARGET] * (scored_count - start)
            yield _Window(input_ids[start:end], ignored_targets + target_ids[scored_count:end])
            scored_count = end

    @torch.no_grad()
    def _sum_batch_nll(self, windows: list[_Window]) -> float:
        def pad(rows: list[list[int]], value: int) -> torch.Tensor:
            return pad_sequence(list(map(torch.tensor, rows)), True, value).to(self._device)

        input_ids = pad([window.input_ids for window in windows], 0)
        attention_mask = pad([[1] * len(window.input_ids) for window in windows], 0)
        target_ids = pad([window.target_ids for window in windows], _IGNORED_TARGET)
        with use_reproducible_numerics(self._device):
            logits = self._model(input_ids, attention_mask=attention_mask, use_cache=False).logits
            nll = functional.cross_entropy(
                logits.flatten(0, 1), target_ids.flatten(), reduction="none"
            )
        return nll.cpu().double().sum().item()
