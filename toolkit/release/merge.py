"""Folding a LoRA adapter into its base model, layer by layer, so that the whole is never in memory."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

import peft
import torch
from peft.tuners.tuners_utils import BaseTunerLayer
from peft.utils import ModulesToSaveWrapper, TrainableTokensWrapper
from peft.utils.integrations import dequantize_module_weight
from safetensors import SafetensorError
from safetensors.torch import load_file
from torch import nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from toolkit.errors import InputError
from toolkit.models.blueprint import Blueprint, empty_model
from toolkit.models.low_precision import quantize_block
from toolkit.recipe.release import WeightType
from toolkit.release import shards
from toolkit.release.base_weights import BaseWeights
from toolkit.runs.checkpoints import checksum
from toolkit.runs.patience import describe
from toolkit.runs.pretrained import ADAPTER_WEIGHTS, weight_files
from toolkit.upstream.model_internals import find_blocks


@torch.no_grad()
def merge_adapter(
    adapter: Path, base: Path, blueprint: Blueprint, target: Path, dtype: WeightType, *, trained_in_bf16: bool
) -> None:
    """Write the weights and the config of the merged model. The arithmetic is PEFT's own, in fp32."""
    adapted = blueprint.outline()
    _load_adapter(adapted, adapter / ADAPTER_WEIGHTS)
    plain = empty_model(adapted.get_base_model().config)
    folding = _Folding(
        BaseWeights(base, plain),
        stored=set(plain.state_dict()),
        blocks=tuple(f"{name}." for name in find_blocks(plain)),
        quantization=blueprint.recipe.model.quantization,
        quantized_from=torch.bfloat16 if trained_in_bf16 else torch.float32,
    )
    sizes = [file.stat().st_size for file in weight_files(base)]
    # Whoever split the base more finely than we would had a reason, such as the memory of a machine.
    shard_bytes = min(shards.SHARD_BYTES, max(sizes)) if len(sizes) > 1 else shards.SHARD_BYTES
    tensors = _tied_once(folding.tensors(adapted.get_base_model(), ""), plain)
    shards.write_weights(plain, tensors, target, dtype, shard_bytes)
    shards.write_config(plain, target, dtype)


def _load_adapter(adapted: nn.Module, file: Path) -> None:
    """PEFT passes over what a file lacks, and merging a tensor without memory does nothing. NaN shows both."""
    for module in adapted.modules():
        for name, parameter in list(module.named_parameters(recurse=False)):
            if parameter.requires_grad:
                _replace(module, name, torch.full(parameter.shape, torch.nan))
    remedy = f"Restore it, or remove {file.parent} to have it made from the checkpoint."
    try:
        peft.set_peft_model_state_dict(adapted, load_file(file))
    except (OSError, SafetensorError, KeyError, RuntimeError) as error:
        raise InputError(str(file), f"this adapter cannot be read: {describe(error)}", remedy) from error
    for name, parameter in adapted.named_parameters():
        if not parameter.is_meta and parameter.isnan().any():
            raise InputError(str(file), f"this adapter has no values for {name}.", remedy)


@dataclass(frozen=True)
class _Folding:
    base: BaseWeights
    stored: set[str]
    blocks: tuple[str, ...]
    quantization: str | None
    quantized_from: torch.dtype

    def tensors(self, module: nn.Module, prefix: str) -> Iterator[tuple[str, torch.Tensor]]:
        """Each module lets go of its weights once they are handed on."""
        layer = self._fold(module, prefix)
        for name, tensor in _own_tensors(layer).items():
            if prefix + name in self.stored:
                _replace(layer, name, tensor.to("meta"))
                yield prefix + name, tensor.data
        for name, child in layer.named_children():
            yield from self.tensors(child, f"{prefix}{name}.")

    def _fold(self, module: nn.Module, prefix: str) -> nn.Module:
        """The plain layer that computes what `module` does. PEFT's wrappers may be nested."""
        if isinstance(module, ModulesToSaveWrapper):
            return self._fold(module.modules_to_save[module.active_adapters[0]], prefix)
        if isinstance(module, TrainableTokensWrapper):
            return self._fold(module.token_adapter, prefix)
        if isinstance(module, BaseTunerLayer):
            module.base_layer = self._fold(module.base_layer, prefix)
            module.merge()
            return module.base_layer
        for name, tensor in _own_tensors(module).items():
            if tensor.is_meta and prefix + name in self.stored:
                _replace(module, name, self._frozen(module, name, prefix).to(tensor.dtype))
        return module

    def _frozen(self, layer: nn.Module, name: str, prefix: str) -> torch.Tensor:
        """An adapter also learns to make up for the rounding of a quantized base, so that rounding is repeated."""
        weight = self.base.read(prefix + name)
        is_linear = name == "weight" and isinstance(layer, nn.Linear | Conv1D)
        if not (self.quantization and is_linear and prefix.startswith(self.blocks)):
            return weight
        _replace(layer, name, weight)
        quantize_block(holder := nn.Sequential(layer), self.quantization, self.quantized_from)
        rounded = dequantize_module_weight(holder[0])
        return rounded.T.contiguous() if isinstance(layer, Conv1D) else rounded


def _own_tensors(module: nn.Module) -> dict[str, torch.Tensor]:
    return dict(module.named_parameters(recurse=False)) | dict(module.named_buffers(recurse=False))


def _replace(module: nn.Module, name: str, values: torch.Tensor) -> None:
    """Never in place, since a tied layer holds the same parameter."""
    is_parameter = isinstance(getattr(module, name), nn.Parameter)
    setattr(module, name, nn.Parameter(values, requires_grad=False) if is_parameter else values)


def _tied_once(tensors: shards.Tensors, model: PreTrainedModel) -> Iterator[tuple[str, torch.Tensor]]:
    """Tied tensors are stored once. If the adapter has made them differ, both are stored and `model` is untied."""
    ties = model.all_tied_weights_keys
    twins, checksums = {}, {}
    for name, tensor in tensors:
        if name in ties or name in ties.values():
            checksums[name] = checksum(tensor.contiguous().numpy().data)
        if name in ties:
            twins[name] = tensor
        else:
            yield name, tensor
    if any(checksums[twin] != checksums[ties[twin]] for twin in twins):
        model.config.tie_word_embeddings = model.config.get_text_config().tie_word_embeddings = False
        yield from twins.items()
