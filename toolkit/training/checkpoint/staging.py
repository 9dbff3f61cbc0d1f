"""Copying this rank's part of the state to host memory, which is all of a save that training waits for."""

import mmap
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch.distributed.checkpoint import Metadata, SavePlan, SavePlanner, StorageWriter
from torch.distributed.checkpoint.storage import WriteResult
from torch.futures import Future

from toolkit.runs.folder import Content
from toolkit.training.checkpoint.layout import Chunk, Index, StoredTensor


def _resized(memory: Content, size: int) -> Content:
    """It keeps its pages where the system allows: touching fresh memory costs several times as much as a copy."""
    if size == 0:
        return b""
    if isinstance(memory, mmap.mmap):
        with suppress(SystemError, OSError, BufferError):
            memory.resize(size)
            return memory
    memory = mmap.mmap(-1, size, flags=mmap.MAP_PRIVATE)
    with suppress(AttributeError, OSError):  # Not every system has huge pages.
        memory.madvise(mmap.MADV_HUGEPAGE)
    return memory


class Stage(StorageWriter):
    """DCP decides which rank stores which chunk; this lays them out as the bytes of that rank's file."""

    def __init__(self, file: str) -> None:
        self.file = file
        self.index = Index(tensors={})
        self.content: Content = b""

    def reserve(self, size: int) -> None:
        """Take the page faults of a first save now. NumPy lets other threads run meanwhile."""
        self.content = _resized(self.content, size)
        np.frombuffer(self.content, np.uint8)[:: mmap.PAGESIZE] = 0

    def write_data(self, plan: SavePlan, planner: SavePlanner) -> Future[list[WriteResult]]:
        tensors: list[Any] = [planner.resolve_data(item) for item in plan.items]
        size = sum(tensor.nbytes for tensor in tensors)
        if size != len(self.content):
            self.content = _resized(self.content, size)
        self.index, start = Index(tensors={}), 0
        for item, tensor in zip(plan.items, tensors, strict=True):
            assert item.tensor_data is not None
            box, length = item.tensor_data.chunk, tensor.nbytes
            if length:
                target = torch.frombuffer(self.content, dtype=torch.uint8, offset=start, count=length)
                target.copy_(tensor.detach().reshape(-1).contiguous().view(torch.uint8))
            chunk = Chunk(
                offsets=tuple(box.offsets), sizes=tuple(box.sizes), file=self.file, start=start, length=length
            )
            dtype, shape = str(tensor.dtype).removeprefix("torch."), tuple(item.tensor_data.size)
            stored = self.index.tensors.setdefault(item.index.fqn, StoredTensor(dtype=dtype, shape=shape, chunks=[]))
            stored.chunks += [chunk] if length else []
            start += length
        done: Future[list[WriteResult]] = Future()
        done.set_result([])
        return done

    def prepare_local_plan(self, plan: SavePlan) -> SavePlan:
        return plan

    def prepare_global_plan(self, plans: list[SavePlan]) -> list[SavePlan]:
        return plans

    def reset(self, checkpoint_id: Any = None) -> None:
        """A stage belongs to no checkpoint in particular."""

    def set_up_storage_writer(self, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """All ranks stage alike."""

    def finish(self, metadata: Metadata, results: list[list[WriteResult]]) -> None:
        """DCP's own metadata is a pickle; our index takes its place, and is written with the files."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
