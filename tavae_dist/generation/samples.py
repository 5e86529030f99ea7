"""Generated sentences, together with the seed that reproduces them."""

from collections.abc import Iterable, Iterator


class Samples(list[str]):
    """A list of generated texts. `seed` reproduces it, and is None if nothing was sampled."""

    def __init__(self, texts: Iterable[str] = (), seed: int | None = None) -> None:
        super().__init__(texts)
        self.seed = seed


class SampleStream(Iterator[str]):
    """An iterator that generates sentences one batch at a time. `seed` reproduces them."""

    def __init__(self, sentences: Iterator[str], seed: int) -> None:
        self._sentences = sentences
        self.seed = seed

    def __next__(self) -> str:
        return next(self._sentences)
