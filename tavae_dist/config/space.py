"""The schema of a search-space file. `tune/tavae.yaml` documents each setting."""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    BeforeValidator,
    Discriminator,
    Field,
    NonNegativeInt,
    PositiveInt,
    Tag,
    model_validator,
)

from tavae_dist.config.schema import AtLeastTwo, CommaSeparated, ConfigSection, Seed

MAX_TRIALS = 10_000


def _parse_float(value: Any) -> Any:
    """Convert a string to float. PyYAML parses a value such as `1e-3` as a string."""
    return float(value) if isinstance(value, str) else value


class SearchRange(ConfigSection):
    """An interval to search. For an integer setting, only its integers are sampled."""

    low: Annotated[float, BeforeValidator(_parse_float)]
    high: Annotated[float, BeforeValidator(_parse_float)]
    log: bool = False  # whether to sample on a logarithmic scale
    points: Annotated[int, Field(ge=2, le=MAX_TRIALS)] = 3  # the value count in a grid search

    @model_validator(mode="after")
    def _validate_bounds(self) -> Self:
        if self.low >= self.high or (self.log and self.low <= 0):
            raise ValueError(
                f"low={self.low:g} must be less than high={self.high:g}, and above 0 if log is true"
            )
        return self


Choices = Annotated[list[bool | int | float | str | None], Field(min_length=1)]
# The values of one searched setting: a range or a list of choices.
Dimension = Annotated[
    Annotated[SearchRange, Tag("range")] | Annotated[Choices, Tag("choices")],
    Discriminator(lambda value: "range" if isinstance(value, dict | SearchRange) else "choices"),
]


class TuneConfig(ConfigSection):
    """The `tune.*` settings of a sweep."""

    data: Annotated[list[str], CommaSeparated] = Field(default_factory=list)
    search: Literal["optuna", "random", "grid"] = "optuna"
    trials: Annotated[int, Field(ge=1, le=MAX_TRIALS)] | None = None
    rungs: Annotated[int, Field(ge=1, le=8)] = 3
    reduction: AtLeastTwo = 3
    seed: Seed = 0
    seeds: NonNegativeInt = 3
    parallel: PositiveInt | None = None
    gpus: Annotated[float, Field(ge=0.01, le=1)] = 1.0

    @property
    def rung_fractions(self) -> list[float]:
        """The fraction of the training steps at each ASHA rung, such as 1/9, 1/3 and 1."""
        return [self.reduction**power for power in range(1 - self.rungs, 1)]


class SpaceConfig(ConfigSection):
    """A search-space file: the fixed `settings` and the dimensions to `search`, by dotted key."""

    tune: TuneConfig
    settings: dict[str, object] = Field(default_factory=dict)
    search: Annotated[dict[str, Dimension], Field(min_length=1)]
