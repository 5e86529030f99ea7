"""Random numbers for one rank's rows of a global batch, independent of the number of ranks."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from tavae_dist.nn.token_batch import PackedTokenBatch, TokenBatch

_MIN_UNIFORM = torch.finfo(torch.float32).tiny  # so that the logarithm of the noise is finite
_NOISE_CHUNK_SIZE = 2**26  # the element limit of one draw of per-token noise, in the padded layout


def derive_seed(seed: Sequence[int]) -> int:
    """Hash a sequence of integers, such as (run seed, step), to one 64-bit seed."""
    # The length is included because SeedSequence ignores trailing zeros.
    return int(np.random.SeedSequence([len(seed), *seed]).generate_state(1, np.uint64)[0])


def _build_generator(seed: Sequence[int], device: torch.device) -> torch.Generator:
    return torch.Generator(device).manual_seed(derive_seed(seed))


class BatchRng:
    """Random numbers for one batch that do not depend on the number of ranks.

    Noise is drawn for the global batch and then sliced to `local_rows`, so a sentence's noise does
    not depend on which rank holds it. In the shapes below, batch_size is the number of local rows.

    It also tells a model how the batch is distributed and laid out, so code that draws no noise
    may need one too:

    - `global_batch_size` and `local_rows` locate this rank's rows in the global batch.
    - `all_reduce_sum` is a differentiable sum over ranks, which `gather_batch` requires.
    - If `use_padded_layout` is true, decoding returns a `PaddedTokenBatch`.

    `seed` may be a generator that is already seeded.
    """

    def __init__(
        self,
        global_batch_size: int,
        seed: Sequence[int] | torch.Generator,
        device: torch.device,
        local_rows: slice | None = None,
        all_reduce_sum: Callable[[Tensor], Tensor] | None = None,
        use_padded_layout: bool = False,
    ) -> None:
        self.global_batch_size = global_batch_size
        self.device = device
        self.local_rows = local_rows or slice(0, global_batch_size)
        self.use_padded_layout = use_padded_layout
        self._all_reduce_sum = all_reduce_sum
        self._generator = (
            seed if isinstance(seed, torch.Generator) else _build_generator(seed, device)
        )

    def gather_batch(self, x: Tensor) -> Tensor:
        """All-gather `x` (batch_size, feature_count) to (global_batch_size, feature_count).

        This is a collective operation, unrelated to `torch.gather`. The result is differentiable
        with respect to the rows of every rank. Unless `x` already has all rows, it requires the
        constructor's `all_reduce_sum`.
        """
        if len(x) == self.global_batch_size:
            return x
        if self._all_reduce_sum is None:
            raise RuntimeError(
                f"gather_batch got {len(x)} of the global batch's {self.global_batch_size} rows, "
                "and cannot get the others: this BatchRng was constructed without all_reduce_sum."
            )
        row_padding = self.local_rows.start, self.global_batch_size - self.local_rows.stop
        return self._all_reduce_sum(F.pad(x, (0, 0, *row_padding)))

    def sample_uniform(self, *shape: int) -> Tensor:
        """Return (batch_size, *shape) uniform noise in the open interval (0, 1)."""
        noise = self._draw_uniform(self.global_batch_size, *shape)
        return noise[self.local_rows].clamp_min_(_MIN_UNIFORM)

    def sample_replicated_uniform(self, count: int) -> Tensor:
        """Return (count,) uniform noise in [0, 1) that is the same on every rank."""
        return self._draw_uniform(count)

    def sample_normal(self, *shape: int) -> Tensor:
        """Return (batch_size, *shape) standard normal noise."""
        noise = torch.randn(
            self.global_batch_size, *shape, generator=self._generator, device=self.device
        )
        return noise[self.local_rows]

    def sample_uniform_per_token(self, batch: TokenBatch, feature_count: int) -> Tensor:
        """Return (token_count, feature_count) uniform noise in the open interval (0, 1).

        The padded layout draws in chunks, to bound memory. The packed layout seeds each sentence
        from the initial seed and would repeat its noise, so call this at most once per `BatchRng`.
        """
        if isinstance(batch, PackedTokenBatch):
            noise = self._draw_packed_uniform(batch.host_lengths, feature_count)
        else:
            noise = batch.remove_padding(
                self._draw_padded_uniform(batch.sequence_length, feature_count)
            )
        return noise.clamp_min_(_MIN_UNIFORM)

    def apply_dropout(self, x: Tensor, rate: float) -> Tensor:
        """Return `F.dropout(x, rate)` with this generator's noise. `x` is (batch_size, ...)."""
        if rate == 0:
            return x
        noise = self._draw_uniform(self.global_batch_size, *x.shape[1:])[self.local_rows]
        return x * noise.ge_(rate).to(x.dtype).div_(1 - rate)

    def _draw_uniform(self, *shape: int) -> Tensor:
        return torch.rand(shape, generator=self._generator, device=self.device)

    def _draw_packed_uniform(self, lengths: list[int], feature_count: int) -> Tensor:
        """Return (sum(lengths), feature_count) noise, with a separate seed for each sentence."""
        noise = torch.empty(sum(lengths), feature_count, device=self.device)
        for global_row, sentence_noise in enumerate(noise.split(lengths), self.local_rows.start):
            generator = _build_generator([self._generator.initial_seed(), global_row], self.device)
            sentence_noise.uniform_(generator=generator)
        return noise

    def _draw_padded_uniform(self, sequence_length: int, feature_count: int) -> Tensor:
        """Return (batch_size, sequence_length, feature_count) noise."""
        rows_per_chunk = max(1, _NOISE_CHUNK_SIZE // (sequence_length * feature_count))
        local_chunks = []
        for start in range(0, self.global_batch_size, rows_per_chunk):
            row_count = min(rows_per_chunk, self.global_batch_size - start)
            chunk = self._draw_uniform(row_count, sequence_length, feature_count)
            local_start = max(0, self.local_rows.start - start)
            local_stop = max(0, self.local_rows.stop - start)
            local_chunk = chunk[local_start:local_stop]
            if len(local_chunk):
                local_chunks.append(local_chunk)
        return local_chunks[0] if len(local_chunks) == 1 else torch.cat(local_chunks)
