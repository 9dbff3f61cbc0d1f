"""A host's rows in one shape, whatever the step holds, since each new shape is compiled anew."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch

from toolkit.data.rows import UNTRAINED, Row
from toolkit.training.batches import Batch, Share, pad
from toolkit.training.world import World


def collate(rows: Sequence[Row], count: int, length: int) -> Batch:
    """`count` rows of `length` tokens. What is missing is padding, which has no label."""
    input_ids, position_ids, targets = pad(rows, count, length)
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
