"""The files of a checkpoint. They hold raw numbers and JSON alone, so reading one can never run code."""

import math

from pydantic import BaseModel, NonNegativeInt

WEIGHTS = "model/"
OPTIMIZER = "optimizer/"


class Chunk(BaseModel):
    """A box within a tensor, stored row by row at `start` in `file`."""

    offsets: tuple[NonNegativeInt, ...]
    sizes: tuple[NonNegativeInt, ...]
    file: str
    start: NonNegativeInt
    length: int
    xxh128: str = ""


class StoredTensor(BaseModel):
    dtype: str
    shape: tuple[int, ...]
    chunks: list[Chunk]

    def is_covered(self, bytes_per_value: int) -> bool:
        """DCP leaves a part that no chunk holds as it was, without a word."""
        volumes = [math.prod(chunk.sizes) for chunk in self.chunks]
        lengths = [chunk.length for chunk in self.chunks]
        return sum(volumes) == math.prod(self.shape) and lengths == [volume * bytes_per_value for volume in volumes]


class Index(BaseModel):
    tensors: dict[str, StoredTensor]

    @classmethod
    def merged(cls, parts: list["Index"]) -> "Index":
        tensors: dict[str, StoredTensor] = {}
        for part in parts:
            for name, tensor in part.tensors.items():
                tensors.setdefault(name, tensor.model_copy(update={"chunks": []})).chunks.extend(tensor.chunks)
        return cls(tensors=tensors)
