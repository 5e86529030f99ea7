"""The memory that a run needs, and the settings that reduce it."""

from tavae_dist.config.decoder import DecoderConfig
from tavae_dist.config.schema import RunConfig, StrategyConfig
from tavae_dist.distributed.context import DistributedContext

_TRAINING_STATE_COPY_COUNT = 4  # the weights, their gradients and Adam's two moments
_CHECKPOINT_COPY_COUNT = 6  # the weights and the moments, as tensors and then as bytes


def count_training_copies(dist_context: DistributedContext, strategy_config: StrategyConfig) -> int:
    """Return a lower bound on a training rank's host memory, in copies of its trained weights."""
    copy_count = _TRAINING_STATE_COPY_COUNT if dist_context.device.type == "cpu" else 0
    if strategy_config.shards_weights:
        copy_count //= dist_context.world_size
    if dist_context.is_rank_zero:
        copy_count += _CHECKPOINT_COPY_COUNT
    return max(1, copy_count)


def build_training_memory_advice(config: RunConfig) -> str:
    if isinstance(config.model, DecoderConfig) and config.model.pretrained:
        return _build_pretrained_memory_advice(config, config.model)
    model_sizes = [
        (value, key)
        for key, value in config.model.model_dump().items()
        if (key.endswith("_size") or key == "topics") and isinstance(value, int) and value
    ]
    settings = [f"model.{key}={value}" for value, key in sorted(model_sizes, reverse=True)]
    settings += [
        f"train.batch_size={config.train.batch_size}",
        f"train.validation_samples={config.train.validation_samples}",
        f"data.max_length={config.data.max_length}",
    ]
    return (
        f"Lower one of {', '.join(settings)} or data.max_words, or raise train.accumulation, which "
        "splits each batch."
    )


def _build_pretrained_memory_advice(config: RunConfig, model: DecoderConfig) -> str:
    remedies = [
        f"lower train.batch_size={config.train.batch_size} or "
        f"data.max_length={config.data.max_length}",
        "raise train.accumulation, which splits each batch",
    ]
    if not config.strategy.gradient_checkpointing:
        remedies.append("set strategy.gradient_checkpointing=true")
    if not config.strategy.shards_weights:
        remedies.append(
            "shard the decoder over several GPUs with strategy=deepspeed strategy.zero=3"
        )
    if not model.lora_rank:
        remedies.append("train adapters with model.lora_rank=16")
    return f"To use less, {'; '.join(remedies)}; or choose a smaller model.pretrained."


def build_evaluation_memory_advice(config: RunConfig) -> str:
    return (
        f"Lower eval.samples={config.eval.samples} or eval.sentences={config.eval.sentences}, or "
        "use device=cpu if the GPU is full. The run does not need to be trained again."
    )
