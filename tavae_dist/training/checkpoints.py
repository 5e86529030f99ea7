"""Checkpoints and the best weights, stored as safetensors files so that loading unpickles nothing.

A checkpoint stores unsharded tensors by parameter name, so it is independent of the strategy and
the number of ranks. Its keys are:

- `model/<state_dict key>`: the current weights and buffers
- `<optimizer group name>/<parameter name>/<state key>`: the optimizer state
- `best/<state_dict key>`: a copy of the best weights of the inference model
"""

import logging
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import safetensors.torch
from safetensors import safe_open
from torch import Tensor, nn

from tavae_dist.distributed.devices import select_inference_device
from tavae_dist.errors import CorruptFileError, check_format_version
from tavae_dist.files import quarantine_file
from tavae_dist.integrity import verify_safetensors, write_safetensors
from tavae_dist.nn.initialization import use_seed
from tavae_dist.nn.language_model import merge_lora_adapters
from tavae_dist.nn.memory import limit_parameter_memory
from tavae_dist.storage.run_directory import list_checkpoints
from tavae_dist.training.plan import OptimizerGroup, TrainingPlan
from tavae_dist.training.pretrained import list_pretrained_decoders

log = logging.getLogger(__name__)

FORMAT_VERSION = 1
_RETAINED_CHECKPOINT_COUNT = 2


@dataclass(frozen=True)
class Checkpoint:
    """The contents of one safetensors file: named CPU tensors and JSON metadata.

    The file is either a training checkpoint, from which a run can resume, or model.safetensors,
    which has only the best weights.
    """

    tensors: Mapping[str, Tensor]
    metadata: Mapping[str, Any]

    @classmethod
    def from_tensors(
        cls, tensors: Mapping[str, Tensor], metadata: Mapping[str, Any]
    ) -> "Checkpoint":
        # Always copy: safetensors rejects the shared storage of tied weights and cuDNN's LSTMs.
        copies = {name: x.detach().to("cpu", copy=True).contiguous() for name, x in tensors.items()}
        return cls(copies, metadata)

    def save(self, path: Path) -> None:
        serialize = partial(safetensors.torch.save, dict(self.tensors))
        write_safetensors(path, serialize, {"format": FORMAT_VERSION, **self.metadata})

    @classmethod
    def load(cls, path: Path) -> "Checkpoint":
        """Read `path`. Raise `CorruptFileError` if it is missing or fails verification."""
        metadata = verify_safetensors(path)
        check_format_version(metadata.get("format"), FORMAT_VERSION, path)
        with safe_open(path, "pt") as file:
            names = file.keys()
            return cls({name: file.get_tensor(name).clone() for name in names}, metadata)

    def extract_section(self, name: str) -> "Checkpoint | None":
        """Return the tensors under `<name>/` with `metadata[name]`, or None if that is empty."""
        if not self.metadata.get(name):
            return None
        prefix = f"{name}/"
        tensors = {
            key.removeprefix(prefix): tensor
            for key, tensor in self.tensors.items()
            if key.startswith(prefix)
        }
        return Checkpoint(tensors, self.metadata[name])


class CheckpointManager:
    """Saves and restores the model and optimizers of `plan`, retaining the latest checkpoints."""

    def __init__(self, directory: Path, plan: TrainingPlan) -> None:
        self.directory = directory
        self.plan = plan

    def get_path(self, step: int) -> Path:
        return self.directory / f"step-{step:09d}.safetensors"

    def save(self, step: int, best_weights: Checkpoint | None = None) -> None:
        tensors = {f"model/{name}": x for name, x in self.plan.model.state_dict().items()}
        for group_name, group in self.plan.optimizer_groups.items():
            parameter_names = _list_parameter_names(group)
            for index, state in group.optimizer.state_dict()["state"].items():
                prefix = f"{group_name}/{parameter_names[index]}"
                tensors |= {f"{prefix}/{state_key}": x for state_key, x in state.items()}
        if best_weights:
            tensors |= {f"best/{name}": x for name, x in best_weights.tensors.items()}
        metadata = {"step": step, "best": best_weights.metadata if best_weights else None}
        Checkpoint.from_tensors(tensors, metadata).save(self.get_path(step))
        for old_path in list_checkpoints(self.directory)[_RETAINED_CHECKPOINT_COUNT:]:
            old_path.unlink()

    def load_latest(self) -> Checkpoint | None:
        """Return the newest checkpoint that is not corrupt, or None if there is none."""
        paths = list_checkpoints(self.directory)
        for path in paths:
            try:
                return Checkpoint.load(path)
            except CorruptFileError as error:
                fallback = "step 0" if path == paths[-1] else "the previous checkpoint"
                log.warning("%s Falling back to %s.", error, fallback)
                # Otherwise `save` would retain it, and delete a valid checkpoint instead.
                quarantine_file(path)
        return None

    def restore(self, checkpoint: Checkpoint) -> None:
        """Load the weights and the optimizer state of `checkpoint` into `plan`.

        The optimizer state stays in host memory, because it may not fit on one device. A group's
        strategy moves it, or its shard of it.
        """
        weights = {}
        # By optimizer group name, then parameter name, then state key.
        optimizer_states: dict[str, dict[str, dict[str, Tensor]]] = defaultdict(dict)
        for key, tensor in checkpoint.tensors.items():
            match key.split("/"):
                case ["model", name]:
                    weights[name] = tensor
                case [group_name, parameter_name, state_key]:
                    optimizer_states[group_name].setdefault(parameter_name, {})[state_key] = tensor
        self.plan.model.load_state_dict(weights)
        for group_name, group in self.plan.optimizer_groups.items():
            parameters = dict(zip(_list_parameter_names(group), group.parameters, strict=True))
            group.optimizer.state.clear()
            for parameter_name, state in optimizer_states[group_name].items():
                group.optimizer.state[parameters[parameter_name]] = state


def _list_parameter_names(group: OptimizerGroup) -> list[str]:
    """Return the parameter names in the order of their indices in the optimizer's `state_dict`."""
    names = {parameter: name for name, parameter in group.module.named_parameters()}
    return [names[parameter] for parameter in group.parameters]


def load_for_inference[Module: nn.Module](
    build_module: Callable[[], Module], weights_file: Path, device: str
) -> Module:
    """Build a module in evaluation mode and load its weights, preserving the global RNG state."""
    with use_seed(0), limit_parameter_memory(copy_count=2):  # the module and the loaded tensors
        module = build_module()
    module.load_state_dict(Checkpoint.load(weights_file).tensors)
    for decoder in list_pretrained_decoders(module):
        merge_lora_adapters(decoder)
    return module.to(select_inference_device(device)).eval()
