"""A host's rows in one shape, whatever the step holds, since each new shape is compiled anew."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
import torch

from toolkit.data.rows import UNTRAINED, Row
from toolkit.training.batches import Batch, Share
from toolkit.training.world import World


def collate(rows: Sequence[Row], count: int, length: int) -> Batch:
    """`count` rows of `length` tokens. What is missing is padding, which has no label."""
    input_ids = np.zeros((count, length), np.int64)
    targets = np.full_like(input_ids, UNTRAINED)
    position_ids = np.tile(np.arange(length), (count, 1))
    for index, row in enumerate(rows):
        input_ids[index, : len(row.input_ids)] = row.input_ids
        targets[index, : len(row.labels) - 1] = row.labels[1:]
        for start in np.cumsum(row.segment_lengths[:-1], dtype=int):
            position_ids[index, start:] = np.arange(length - start)
    batch = {"input_ids": input_ids, "position_ids": position_ids, "targets": targets}
    return {key: torch.from_numpy(array) for key, array in batch.items()}


@dataclass(frozen=True)
class StaticSplit:
    """How a batch is dealt out to the hosts, and to each host's forward passes."""

    world: World
    micro_batch: int
    """The rows of one chip in one pass."""
    passes: int
    length: int

    def share(self, batch: Sequence[Row]) -> Share:
        rows = [batch[index] for index in range(self.world.data_rank, len(batch), self.world.data_size)]
        count = self.micro_batch * self.world.lanes
        return Share(
            micro_batches=[collate(rows[start :: self.passes], count, self.length) for start in range(self.passes)],
            labels=sum(int((row.labels != UNTRAINED).sum()) for row in rows),
            tokens=sum(len(row.input_ids) for row in rows),
        )
