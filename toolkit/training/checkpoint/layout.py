"""The files of a checkpoint. They hold raw numbers and JSON alone, so reading one can never run code."""

from pydantic import BaseModel

INDEX = "tensors.json"
SCALARS = "state.json"
WEIGHTS = "model/"
OPTIMIZER = "optimizer/"


def data_file(rank: int) -> str:
    return f"rank-{rank:05d}.bin"


class Chunk(BaseModel):
    """A box within a tensor, stored row by row at `start` in `file`."""

    offsets: tuple[int, ...]
    sizes: tuple[int, ...]
    file: str
    start: int
    length: int
    xxh128: str = ""


class StoredTensor(BaseModel):
    dtype: str
    shape: tuple[int, ...]
    chunks: list[Chunk]


class Index(BaseModel):
    tensors: dict[str, StoredTensor]

    @classmethod
    def merged(cls, parts: list["Index"]) -> "Index":
        tensors: dict[str, StoredTensor] = {}
        for part in parts:
            for name, tensor in part.tensors.items():
                tensors.setdefault(name, tensor.model_copy(update={"chunks": []})).chunks.extend(tensor.chunks)
        return cls(tensors=tensors)
