"""One rank's share of a global batch, as tensors."""

import math
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import torch

from toolkit.data.order import BatchOrder
from toolkit.data.rows import UNTRAINED, Row
from toolkit.training.flattening import flatten, labelled_positions

Batch = dict[str, torch.Tensor]

# Every rank must run the same number of passes, so one that has run out of rows runs this, which has no label.
_FILLER = Row(np.zeros(2, np.int64), np.full(2, UNTRAINED), (2,))


class Share(NamedTuple):
    micro_batches: list[Batch]
    labels: int
    tokens: int


def pad(rows: Sequence[Row], count: int, length: int) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Tokens, positions and targets, as `count` rows of `length`. What is missing has no target."""
    input_ids = np.zeros((count, length), np.int64)
    targets = np.full_like(input_ids, UNTRAINED)
    position_ids = np.tile(np.arange(length), (count, 1))
    for index, row in enumerate(rows):
        input_ids[index, : len(row.input_ids)] = row.input_ids
        targets[index, : len(row.labels) - 1] = row.labels[1:]
        for start in np.cumsum(row.segment_lengths[:-1], dtype=int):
            position_ids[index, start:] = np.arange(length - start)
    return input_ids, position_ids, targets


def collate(rows: Sequence[Row], length: int | None = None) -> Batch:
    """Pad on the right, where a causal model cannot see it, so that no attention mask is needed.

    `labelled` indexes the flattened positions whose next token is trained, and `targets` holds those tokens.
    """
    input_ids, position_ids, targets = pad(rows, len(rows), length or max(len(row.input_ids) for row in rows))
    labelled = labelled_positions(targets)
    batch = {"input_ids": input_ids, "labelled": labelled, "targets": targets.ravel()[labelled]}
    if any(len(row.segment_lengths) > 1 for row in rows):
        batch["position_ids"] = position_ids
    return _as_tensors(batch)


def collate_flat(rows: Sequence[Row], shape: tuple[int, int] | None = None) -> Batch:
    """For a model that attends within examples. `flatten` describes the keys."""
    return _as_tensors(flatten(rows, shape))


def _as_tensors(arrays: dict[str, np.ndarray]) -> Batch:
    return {key: torch.from_numpy(array) for key, array in arrays.items()}


def to_device(batch: Batch, device: torch.device) -> Batch:
    """Without waiting for the device. The host needs the lengths itself."""
    return {key: each if key == "lengths" else each.to(device, non_blocking=True) for key, each in batch.items()}


@dataclass(frozen=True)
class Split:
    """How a batch is dealt out to the ranks, and to each rank's forward passes."""

    rank: int
    ranks: int
    passes: int
    is_flat: bool = False
    shape: tuple[int, int] | None = None
    """The rows of a pass and their length, where shapes should not change."""

    @classmethod
    def of(cls, rows: int, micro_batch: int, rank: int, ranks: int) -> "Split":
        return cls(rank, ranks, math.ceil(rows / ranks / micro_batch))

    def _collate(self, rows: Sequence[Row]) -> Batch:
        if self.is_flat:
            return collate_flat(rows, self.shape)
        return collate(rows, self.shape[1] if self.shape else None)

    def share(self, batch: Sequence[Row]) -> Share:
        rows = [batch[index] for index in range(self.rank, len(batch), self.ranks)]
        groups = (rows[start :: self.passes] or [_FILLER] for start in range(self.passes))
        return Share(
            micro_batches=[self._collate(group) for group in groups],
            labels=sum(int((row.labels != UNTRAINED).sum()) for row in rows),
            tokens=sum(len(row.input_ids) for row in rows),
        )


def read_shares(
    order: BatchOrder, split: Split, steps: range, *, ahead: int, pin_for: torch.device | None
) -> Iterator[Share]:
    """This rank's share of each step's batch, read up to `ahead` steps early.

    Threads read, since a scheduler's signal to every process of a job would kill a DataLoader's workers.
    """

    def read(step: int) -> Share:
        share = split.share(order.rows_of_step(step))
        if pin_for is not None:
            # A new thread is on the first GPU, where every process would otherwise take memory for a context.
            with torch.cuda.device(pin_for):
                for batch in share.micro_batches:
                    batch.update({key: tensor.pin_memory() for key, tensor in batch.items()})
        return share

    if ahead == 0:
        yield from map(read, steps)
        return
    with ThreadPoolExecutor(ahead, "batches") as pool:
        waiting: deque[Future[Share]] = deque()
        for step in steps:
            waiting.append(pool.submit(read, step))
            if len(waiting) > ahead:
                yield waiting.popleft().result()
        yield from (future.result() for future in waiting)
