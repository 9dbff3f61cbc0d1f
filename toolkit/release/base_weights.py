"""Reading a base model's weights one tensor at a time."""

from functools import lru_cache
from pathlib import Path

import torch
from safetensors import safe_open
from transformers import PreTrainedModel
from transformers.modeling_utils import load_state_dict

from toolkit.runs.pretrained import weight_files
from toolkit.upstream.stored_names import readers_by_own_name


class BaseWeights:
    """The weights in `folder`, by the names that `model` has for them and as training began with them."""

    def __init__(self, folder: Path, model: PreTrainedModel) -> None:
        self._shapes = {name: tensor.shape for name, tensor in model.state_dict().items()}
        self._unpickle = lru_cache(maxsize=1)(load_state_dict)
        self._files: dict[str, Path] = {}
        outlines: dict[str, torch.Tensor] = {}
        for file in weight_files(folder):
            found = load_state_dict(file, map_location="meta")
            outlines |= found
            self._files |= dict.fromkeys(found, file)
        self._readers = readers_by_own_name(model, outlines, self._read_stored)
        # Of tied tensors, either may be the one that is stored.
        for twin, original in model.all_tied_weights_keys.items():
            if reader := self._readers.get(original) or self._readers.get(twin):
                self._readers = {twin: reader, original: reader} | self._readers

    def read(self, name: str) -> torch.Tensor:
        tensor, shape = self._readers[name](), self._shapes[name]
        if tensor.shape != shape:  # The vocabulary has grown, and each new token began as the average one.
            average = tensor.mean(dim=0, dtype=torch.float32).to(tensor.dtype)
            tensor = torch.cat([tensor, average.expand(shape[0] - len(tensor), *shape[1:])])
        return tensor

    def _read_stored(self, key: str) -> torch.Tensor:
        file = self._files[key]
        if file.suffix != ".safetensors":
            return self._unpickle(file)[key].clone()
        # Opened anew each time, since what has been read of a mapped file counts as memory until it is closed.
        with safe_open(file, framework="pt") as stored:
            return stored.get_tensor(key).clone()
