"""Reading tensors from a checkpoint, in whatever sharding the reader has, checking each byte that is read."""

import json
import threading
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any

import torch
from pydantic import TypeAdapter
from torch.distributed.checkpoint import (
    ChunkStorageMetadata,
    LoadPlan,
    LoadPlanner,
    Metadata,
    ReadItem,
    StorageReader,
    TensorStorageMetadata,
)
from torch.distributed.checkpoint.metadata import TensorProperties
from torch.futures import Future

from toolkit.runs.checkpoints import INDEX, SCALARS, Checkpoint, DamagedCheckpoint, checksum
from toolkit.runs.patience import Result, patiently
from toolkit.training.checkpoint.layout import Chunk, Index
from toolkit.training.progress import Progress
from toolkit.upstream.dcp import load_alone

_REMOTE_READERS = 8


class CheckpointReader(StorageReader):
    def __init__(self, checkpoint: Checkpoint) -> None:
        self._checkpoint = checkpoint
        self._wanted: list[str] = []
        manifest = self._patiently(checkpoint.manifest)
        if manifest is None:
            is_there = self._patiently(lambda: checkpoint.folder.entries(checkpoint.name))
            raise DamagedCheckpoint("it has no manifest, so it is incomplete" if is_there else "it is gone")
        index = self._patiently(lambda: checkpoint.read(INDEX, manifest))
        scalars = self._patiently(lambda: checkpoint.read(SCALARS, manifest))
        try:
            self.tensors = Index.model_validate_json(index).tensors
            self.scalars = TypeAdapter(dict[str, Any]).validate_python(json.loads(scalars))
            self.progress = TypeAdapter(Progress).validate_python(self.scalars.get("progress"))
        except ValueError as error:
            raise DamagedCheckpoint(f"{INDEX} or {SCALARS} is not in the checkpoint format") from error
        if self.progress.step != checkpoint.step:
            raise DamagedCheckpoint(f"{SCALARS} is that of step {self.progress.step}")
        for name, tensor in self.tensors.items():
            is_listed = all(chunk.file in manifest.files for chunk in tensor.chunks)
            if not (is_listed and tensor.is_covered(self.dtype(name).itemsize)):
                raise DamagedCheckpoint(f"a part of {name} is missing")

    def empty(self, name: str) -> torch.Tensor:
        return torch.empty(self.tensors[name].shape, dtype=self.dtype(name))

    def dtype(self, name: str) -> torch.dtype:
        dtype = vars(torch).get(self.tensors[name].dtype)
        if not isinstance(dtype, torch.dtype):
            raise DamagedCheckpoint(f"{name} has an unknown type")
        return dtype

    def load_into(self, targets: dict[str, torch.Tensor], planner: LoadPlanner | None = None) -> None:
        """Fill `targets` in place. Each rank reads what its shards need, and no collective runs."""
        for name, target in targets.items():
            if name not in self.tensors or self.tensors[name].shape != tuple(target.shape):
                raise DamagedCheckpoint(f"it has no {name} of shape {tuple(target.shape)}")
        self._wanted = list(targets)
        load_alone(targets, self, planner)

    def read_metadata(self, *args: Any, **kwargs: Any) -> Metadata:
        def describe(name: str) -> TensorStorageMetadata:
            stored = self.tensors[name]
            boxes = [ChunkStorageMetadata(torch.Size(c.offsets), torch.Size(c.sizes)) for c in stored.chunks]
            return TensorStorageMetadata(TensorProperties(self.dtype(name)), torch.Size(stored.shape), boxes)

        return Metadata({name: describe(name) for name in self._wanted})

    def read_data(self, plan: LoadPlan, planner: LoadPlanner) -> Future[None]:
        planning = threading.Lock()  # XLA's planner counts what each tensor still lacks.

        @torch.no_grad()
        def read(item: ReadItem) -> None:
            name = item.storage_index.fqn
            offsets = tuple(item.storage_index.offset or ())
            chunk = next(chunk for chunk in self.tensors[name].chunks if chunk.offsets == offsets)
            values = torch.frombuffer(self._bytes_of(chunk, name), dtype=self.dtype(name)).view(chunk.sizes)
            for dimension, (offset, length) in enumerate(zip(item.storage_offsets, item.lengths, strict=True)):
                values = values.narrow(dimension, offset, length)
            with planning:
                target = planner.resolve_tensor(item)
                planner.commit_tensor(item, target.copy_(values))

        with ThreadPoolExecutor(_REMOTE_READERS if self._checkpoint.folder.is_remote else 1) as pool:
            list(pool.map(read, plan.items))
        done: Future[None] = Future()
        done.set_result(None)
        return done

    def _bytes_of(self, chunk: Chunk, name: str) -> bytearray:
        folder, path = self._checkpoint.folder, f"{self._checkpoint.name}/{chunk.file}"
        content = self._patiently(lambda: folder.read(path, chunk.start, chunk.start + chunk.length))
        if content is None or len(content) != chunk.length or checksum(content) != chunk.xxh128:
            raise DamagedCheckpoint(f"{name} in {chunk.file} does not match its checksum")
        return bytearray(content)

    def _patiently(self, action: Callable[[], Result]) -> Result:
        return patiently(action, self._checkpoint.folder.location, f"Reading {self._checkpoint.name}")

    def prepare_local_plan(self, plan: LoadPlan) -> LoadPlan:
        return plan

    def prepare_global_plan(self, plans: list[LoadPlan]) -> list[LoadPlan]:
        return plans

    def reset(self, checkpoint_id: Any = None) -> None:
        """The checkpoint is chosen at construction."""

    def set_up_storage_reader(self, metadata: Metadata, is_coordinator: bool, *args: Any, **kwargs: Any) -> None:
        """All ranks read alike."""

    @classmethod
    def validate_checkpoint_id(cls, checkpoint_id: Any) -> bool:
        return False
