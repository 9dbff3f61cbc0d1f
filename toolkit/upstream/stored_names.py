"""How transformers turns the tensors in a model's files into the model's own, and back.

It renames them, and for some architectures fuses, splits or stacks them. It offers this only for a whole model.
"""

import copy
from collections.abc import Callable, Mapping
from functools import partial

import torch
from transformers import PreTrainedModel
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    WeightConverter,
    WeightRenaming,
    dot_natural_key,
    rename_source_key,
    revert_weight_conversion,
)

Read = Callable[[str], torch.Tensor]


def readers_by_own_name(
    model: PreTrainedModel, stored: Mapping[str, torch.Tensor], read: Read
) -> dict[str, Callable[[], torch.Tensor]]:
    """For each tensor of `model` that is stored, what reads it. `stored` need hold only shapes."""
    own, transforms = model.state_dict(), get_model_conversion_mapping(model)
    renamings = [each for each in transforms if isinstance(each, WeightRenaming)]
    converters = [each for each in transforms if isinstance(each, WeightConverter)]
    readers: dict[str, Callable[[], torch.Tensor]] = {}
    groups: dict[str, list[tuple[str, str]]] = {}
    for key in sorted(stored, key=dot_natural_key):
        name, pattern = rename_source_key(key, renamings, converters, model.base_model_prefix, own)
        if name not in own and key in own:
            name, pattern = key, None
        if name in own and pattern is None:
            readers[name] = partial(read, key)
        elif name in own:
            groups.setdefault(name, []).append((key, pattern))

    def convert(first: str, fetch: Read) -> dict[str, torch.Tensor]:
        sources = groups[first]
        converter = copy.deepcopy(next(each for each in converters if sources[0][1] in each.source_patterns))
        for key, pattern in sources:
            converter.add_tensor(first, key, pattern, partial(fetch, key))
        converted = converter.convert(first, model=model, config=model.config)
        return {name: value[0] if isinstance(value, list) else value for name, value in converted.items()}

    def read_converted(first: str, name: str) -> torch.Tensor:
        return convert(first, read)[name]

    for first in groups:
        readers |= {name: partial(read_converted, first, name) for name in convert(first, stored.__getitem__)}
    return readers


def as_stored(model: PreTrainedModel, tensors: dict[str, torch.Tensor]) -> dict[str, torch.Tensor]:
    """Some of the model's tensors as `save_pretrained` would store them, which is what other programs expect."""
    return {name: tensor.contiguous() for name, tensor in revert_weight_conversion(model, tensors).items()}
