"""Selection of the sentence indices of training and evaluation batches."""

import numpy as np

from tavae_dist.data.corpus import IntArray, Split

# Tokens per batch, by device type. Small batches fit in the CPU cache, and large batches need
# fewer GPU kernel launches.
EVALUATION_BATCH_TOKENS = {"cpu": 2048, "cuda": 16384}
_BATCHES_PER_BUCKET = 50  # a bucket is a run of shuffled sentences that is sorted by length


class TrainingBatchSampler:
    """A deterministic map from a training step to the sentence indices of its batch.

    Each epoch shuffles `split`, seeded by `seed`, the epoch and `rng_stream`. Samplers with the
    same `seed` and different values of `rng_stream` are independent. With `group_by_length`, the
    sentences of a batch have similar lengths, which reduces padding.

    Every batch is full. With `drop_last`, an epoch omits the sentences that do not fill a batch.
    Otherwise they form one more batch, which is filled with other sentences of that epoch.
    """

    def __init__(
        self,
        split: Split,
        batch_size: int,
        seed: int,
        group_by_length: bool = True,
        rng_stream: int = 0,
        drop_last: bool = True,
    ) -> None:
        self.split = split
        self.batch_size = min(batch_size, len(split))
        self._seed = seed
        self._rng_stream = rng_stream
        self._batches_per_bucket = _BATCHES_PER_BUCKET if group_by_length else 1
        self._full_batch_count, remainder = divmod(len(split), self.batch_size)
        self.steps_per_epoch = self._full_batch_count
        if remainder and not drop_last:
            self.steps_per_epoch += 1
        self._cached_epoch = -1
        self._cached_batches: IntArray = np.empty((0, 0), np.int64)

    def __call__(self, step: int) -> IntArray:
        """Return the sentence indices of the batch at `step`, of shape (batch_size,)."""
        epoch, batch_index = divmod(step, self.steps_per_epoch)
        if epoch != self._cached_epoch:
            self._cached_batches = self._build_epoch_batches(epoch)
            self._cached_epoch = epoch
        return self._cached_batches[batch_index]

    def _build_epoch_batches(self, epoch: int) -> IntArray:
        """Return sentence indices of shape (steps_per_epoch, batch_size)."""
        rng = np.random.default_rng([self._seed, epoch, self._rng_stream])
        permutation = rng.permutation(len(self.split))
        order = permutation[: self._full_batch_count * self.batch_size]
        bucket_indices = np.arange(len(order)) // (self._batches_per_bucket * self.batch_size)
        order = order[np.lexsort((self.split.lengths[order], bucket_indices))]
        if self.steps_per_epoch > self._full_batch_count:
            # Sorted separately, so that a repeated sentence never occurs twice in one batch.
            last_batch = permutation[-self.batch_size :]
            length_order = np.argsort(self.split.lengths[last_batch], kind="stable")
            order = np.concatenate([order, last_batch[length_order]])
        return rng.permutation(order.reshape(self.steps_per_epoch, self.batch_size))


def build_evaluation_batches(split: Split, tokens_per_batch: int) -> list[IntArray]:
    """Partition the sentence indices, sorted by length, into batches of about `tokens_per_batch`.

    Each batch has shape (batch_size,), and `batch_size` varies between batches.
    """
    order = np.argsort(split.lengths, kind="stable")
    batch_indices = np.cumsum(split.lengths[order] + 1) // tokens_per_batch  # + 1 for END
    return np.split(order, np.flatnonzero(np.diff(batch_indices)) + 1)


def select_evenly_spaced(total_count: int, selected_count: int) -> IntArray:
    """Return evenly spaced indices from 0 to `total_count - 1`, of shape (selected_count,)."""
    return np.linspace(0, total_count - 1, selected_count).astype(np.int64)
