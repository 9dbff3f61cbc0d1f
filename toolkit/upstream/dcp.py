"""`torch.distributed.checkpoint`, without its habits of wrapping errors and warning about single processes."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp


@contextmanager
def _plain_errors() -> Iterator[None]:
    try:
        with warnings.catch_warnings():
            warnings.filterwarnings("ignore", message="torch.distributed is (disabled|unavailable)")
            yield
    # This is not an Exception, so it would pass every handler on its way out.
    except dcp.CheckpointException as wrapper:
        cause, _ = next(iter(wrapper.failures.values()))
        raise cause from None


def save_together(
    tensors: dict[str, torch.Tensor],
    writer: dcp.StorageWriter,
    group: dist.ProcessGroup | None,
    planner: dcp.SavePlanner | None = None,
) -> None:
    with _plain_errors():
        dcp.save(tensors, storage_writer=writer, planner=planner, process_group=group, no_dist=group is None)


def load_alone(
    targets: dict[str, torch.Tensor], reader: dcp.StorageReader, planner: dcp.LoadPlanner | None = None
) -> None:
    with _plain_errors():
        dcp.load(targets, storage_reader=reader, planner=planner, no_dist=True)
