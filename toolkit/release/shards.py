"""Writing a whole model from a stream of tensors, with one shard in memory at a time."""

import copy
import json
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors.torch import save_file
from transformers import PreTrainedModel

from toolkit.recipe.release import WeightType
from toolkit.runs.pretrained import CONFIG
from toolkit.upstream.allocator import return_freed_tensors
from toolkit.upstream.stored_names import as_stored
from toolkit.upstream.weight_modes import share_weights_like

SHARD_BYTES = 2 * 10**9

Tensors = Iterable[tuple[str, torch.Tensor]]


def write_weights(model: PreTrainedModel, tensors: Tensors, target: Path, dtype: WeightType, shard_bytes: int) -> None:
    """`model` is an outline that says what the tensors are. They come in the order of its modules."""
    return_freed_tensors()  # Or the heap would grow with every shard.
    buffers = dict(model.named_buffers()).keys()
    held: dict[str, torch.Tensor] = {}
    shards: list[dict[str, int]] = []

    def flush() -> None:
        stored = as_stored(model, held)
        save_file(stored, target / f"{len(shards)}.shard", metadata={"format": "pt"})
        shards.append({name: tensor.nbytes for name, tensor in stored.items()})
        held.clear()

    for name, tensor in tensors:
        if tensor.is_floating_point() and name not in buffers:
            tensor = tensor.to(getattr(torch, dtype))
        is_full = sum(each.nbytes for each in held.values()) + tensor.nbytes > shard_bytes
        if held and is_full and _family(name) != _family(next(reversed(held))):
            flush()
        held[name] = tensor
    flush()
    _name_shards(shards, target)


def write_config(model: PreTrainedModel, target: Path, dtype: WeightType) -> None:
    """It comes after the weights, which get its permissions."""
    config = copy.deepcopy(model.config)
    config.architectures = [type(model).__name__]
    config.dtype = config.get_text_config().dtype = getattr(torch, dtype)
    config.save_pretrained(target)
    share_weights_like(target / CONFIG)


def _family(name: str) -> str:
    """Sibling layers, such as the projections of one attention, may be stored as one tensor. They stay together."""
    return name.rsplit(".", 2)[0]


def _name_shards(shards: list[dict[str, int]], target: Path) -> None:
    if len(shards) == 1:
        (target / "0.shard").rename(target / "model.safetensors")
        return
    files: dict[str, str] = {}
    for index, sizes in enumerate(shards):
        file = f"model-{index + 1:05d}-of-{len(shards):05d}.safetensors"
        (target / f"{index}.shard").rename(target / file)
        files |= dict.fromkeys(sizes, file)
    listing = {"metadata": {"total_size": sum(sum(sizes.values()) for sizes in shards)}, "weight_map": files}
    (target / "model.safetensors.index.json").write_text(json.dumps(listing, indent=2, sort_keys=True) + "\n")
