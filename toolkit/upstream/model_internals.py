"""What transformers knows about a model's structure and initial values, and offers no public way to ask."""

from collections.abc import Collection, Iterator

import torch
from torch import nn
from transformers import PreTrainedModel
from transformers.initialization import guard_torch_init_functions


def find_blocks(model: PreTrainedModel) -> dict[str, nn.Module]:
    """The repeated layers, by name: the units in which a model is built, sharded and compiled."""
    classes = getattr(model, "_no_split_modules", None) or ()
    blocks: dict[str, nn.Module] = {}
    for name, module in model.named_modules():
        # Some models also list their embeddings or head, which may share weights with the rest.
        is_listed = any(kind.__name__ in classes for kind in type(module).__mro__)  # FSDP swaps in a subclass.
        is_repeated = name.rpartition(".")[2].isdigit() and is_listed
        if is_repeated and not name.startswith(tuple(f"{outer}." for outer in blocks)):
            blocks[name] = module
    return blocks


def _children_first(
    module: nn.Module, owner: PreTrainedModel, skip: Collection[nn.Module]
) -> Iterator[tuple[nn.Module, PreTrainedModel]]:
    owner = module if isinstance(module, PreTrainedModel) else owner
    for child in module.children():
        if child not in skip:
            yield from _children_first(child, owner, skip)
    yield module, owner


@torch.no_grad()
def initialise(model: PreTrainedModel, part: nn.Module, skip: Collection[nn.Module] = ()) -> None:
    """Give one part of a model memory and initial values; `initialize_weights` can only do the whole."""
    modules = list(_children_first(part, model, skip))
    for module, _ in modules:
        for name, parameter in module.named_parameters(recurse=False):
            if parameter.is_meta:
                # NaN shows whatever the architecture leaves without a value.
                values = torch.full(parameter.shape, torch.nan, dtype=parameter.dtype)
                setattr(module, name, nn.Parameter(values, parameter.requires_grad))
    for module, owner in modules:
        owner._init_weights(module)


@torch.no_grad()
def recompute_rounded_buffers(model: PreTrainedModel) -> None:
    """Loading in bf16 also rounds constants, such as Gemma's embedding scale, which a cast cannot restore."""
    for module, owner in _children_first(model, model, ()):
        constants = [name for name in module._non_persistent_buffers_set if getattr(module, name) is not None]
        rounded = [name for name in constants if getattr(module, name).dtype in (torch.bfloat16, torch.float16)]
        for name in rounded:
            setattr(module, name, getattr(module, name).float())
        if rounded:
            with guard_torch_init_functions():  # Spares the weights that were loaded.
                owner._init_weights(module)


def attention_of(model: PreTrainedModel) -> str | None:
    """The name of the attention function in use."""
    return model.config.get_text_config()._attn_implementation
