"""Building a model part by part, so that under sharding no process ever holds the whole of it."""

import copy
from collections.abc import Collection, Iterator
from typing import Protocol

import torch
import transformers
from safetensors import SafetensorError
from torch import nn
from torch.nn.modules.module import register_module_parameter_registration_hook
from transformers import AutoModelForCausalLM, PreTrainedModel

from toolkit.console import say
from toolkit.errors import InputError
from toolkit.models.blueprint import Blueprint
from toolkit.models.lora import add_adapter
from toolkit.models.low_precision import convert_to_fp8, quantize_block
from toolkit.models.seeds import seed_for
from toolkit.upstream.mapped_memory import release_pages
from toolkit.upstream.model_internals import find_blocks, initialise, recompute_rounded_buffers


class Shard(Protocol):
    def __call__(self, part: nn.Module, *, is_root: bool) -> None: ...


def build_model(blueprint: Blueprint, device: torch.device, *, bf16: bool, shard: Shard) -> PreTrainedModel:
    """The model with its initial weights. `shard` is handed each block as it is finished, then the whole."""
    recipe = blueprint.recipe
    torch.manual_seed(seed_for(recipe.training.seed, "construction"))
    model = base = _map_weights(blueprint, bf16) if blueprint.weights else _without_matrices(blueprint)
    if recipe.lora:
        model = add_adapter(base, recipe.lora, blueprint.new_tokens)
    blocks = find_blocks(base)

    def fill(name: str, part: nn.Module, skip: Collection[nn.Module] = ()) -> None:
        if blueprint.weights is None:
            # Seeded by name, so that the weights are the same however the model is split between processes.
            torch.manual_seed(seed_for(recipe.training.seed, name))
            initialise(base, part, skip)
            if name == "":
                base.tie_weights()
            _check_initialised(part, skip, base)
        _place(part, skip, device, bf16)
        if not recipe.lora:
            _make_constants_buffers(part, skip)

    fill("", base, skip=set(blocks.values()))
    fp8_count = 0
    for name, block in blocks.items():
        fill(name, block)
        if recipe.model.quantization:
            quantize_block(block, recipe.model.quantization, torch.bfloat16 if bf16 else torch.float32)
        if recipe.training.fp8:
            fp8_count += convert_to_fp8(block, device)
        shard(block, is_root=False)
    shard(model, is_root=True)
    if recipe.training.fp8:
        say(f"{fp8_count} linear layers run in FP8{', emulated on this CPU' if device.type == 'cpu' else ''}.")
    return model


def _without_matrices(blueprint: Blueprint) -> PreTrainedModel:
    """Vectors and buffers are real, since some architectures give them their values in the constructor alone."""

    def to_meta(module: nn.Module, name: str, parameter: nn.Parameter) -> nn.Parameter | None:
        is_large = parameter.ndim > 1 and not parameter.is_meta
        return nn.Parameter(parameter.to("meta"), parameter.requires_grad) if is_large else None

    with register_module_parameter_registration_hook(to_meta):  # type: ignore[arg-type]  # Hooks may return.
        return AutoModelForCausalLM.from_config(copy.deepcopy(blueprint.config), dtype=torch.float32)


def _map_weights(blueprint: Blueprint, bf16: bool) -> PreTrainedModel:
    """In their stored type the weights are only mapped from their files, and take no memory until they are read."""
    name = blueprint.recipe.model.name
    transformers.logging.disable_progress_bar()
    try:
        model, report = AutoModelForCausalLM.from_pretrained(
            blueprint.weights,
            config=copy.deepcopy(blueprint.config),
            dtype="auto",
            ignore_mismatched_sizes=True,
            output_loading_info=True,
        )
    except (OSError, SafetensorError) as error:
        raise InputError(
            "model.name", f"the weights of {name} cannot be read: {error}", "Download or copy them again."
        ) from error
    if absent := sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}):
        raise InputError(
            "model.config" if blueprint.recipe.model.config else "model.name",
            f"{name} has no weights of the right shape for {len(absent)} tensors, such as {absent[0]}.",
            "Name a causal language model, and leave the sizes in its config as they are.",
        )
    if not bf16:
        recompute_rounded_buffers(model)
    _grow_vocabulary(model, blueprint.tokenizer_size)
    return model


@torch.no_grad()
def _grow_vocabulary(model: PreTrainedModel, size: int) -> None:
    known = model.get_input_embeddings().weight.shape[0]
    if size <= known:
        return
    model.resize_token_embeddings(size, mean_resizing=False)
    # A new token starts as the average one, which leaves the model's predictions almost as they were.
    for table in (model.get_input_embeddings(), model.get_output_embeddings()):
        for parameter in table.parameters():
            parameter[known:] = parameter[:known].mean(dim=0, dtype=torch.float32)


def _modules(part: nn.Module, skip: Collection[nn.Module]) -> Iterator[nn.Module]:
    yield part
    for child in part.children():
        if child not in skip:
            yield from _modules(child, skip)


def _parameters(part: nn.Module, skip: Collection[nn.Module]) -> list[nn.Parameter]:
    return list(dict.fromkeys(p for module in _modules(part, skip) for p in module.parameters(recurse=False)))


def _check_initialised(part: nn.Module, skip: Collection[nn.Module], model: PreTrainedModel) -> None:
    if any(parameter.isnan().any() for parameter in _parameters(part, skip)):
        raise InputError(
            "model.architecture",
            f"transformers leaves some weights of {model.config.model_type} without an initial value.",
            "Save a freshly built model with `save_pretrained`, and give its folder as model.name.",
        )


def _make_constants_buffers(part: nn.Module, skip: Collection[nn.Module]) -> None:
    """Some architectures freeze a parameter, such as a router's bias. As a buffer it is saved with what is trained."""
    for module in _modules(part, skip):
        for name, parameter in list(module.named_parameters(recurse=False)):
            if not parameter.requires_grad:
                delattr(module, name)
                module.register_buffer(name, parameter.data.float())


def _place(part: nn.Module, skip: Collection[nn.Module], device: torch.device, bf16: bool) -> None:
    """Trained weights are fp32. Frozen ones stay in half precision where the arithmetic is in it too."""
    for parameter in _parameters(part, skip):
        stays_half = bf16 and not parameter.requires_grad and parameter.dtype != torch.float32
        # Always a copy, so that training never depends on a file that someone may replace.
        source = parameter.data
        parameter.data = source.to(device, torch.bfloat16 if stays_half else torch.float32, copy=True)
        release_pages(source)
    for module in _modules(part, skip):
        for name, buffer in module.named_buffers(recurse=False):
            setattr(module, name, buffer.to(device, copy=True))
