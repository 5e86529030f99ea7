"""Epoch counts of `auto`, which depend on the size of the training split."""

from tavae_dist.config.overrides import flatten_config
from tavae_dist.config.schema import RunConfig
from tavae_dist.config.validation import apply_overrides


def resolve_epochs(config: RunConfig, sentence_count: int) -> RunConfig:
    """Replace each `auto` epoch count with its value for `sentence_count` training sentences."""
    return apply_overrides(config, _compute_auto_epochs(config, sentence_count))


def restore_auto_epochs(config: RunConfig, recipe: RunConfig, sentence_count: int) -> RunConfig:
    """Replace an epoch count with `auto` where the recipe's `auto` resolves to that count."""
    values = flatten_config(config.model_dump())
    auto_epochs = _compute_auto_epochs(recipe, sentence_count)
    return apply_overrides(
        config, {key: "auto" for key, count in auto_epochs.items() if values[key] == count}
    )


def _compute_auto_epochs(config: RunConfig, sentence_count: int) -> dict[str, int]:
    values = flatten_config(config.model_dump())
    return {
        key: rule.count_epochs(sentence_count)
        for key, rule in config.model.epoch_rules.items()
        if values[key] == "auto"
    }
