"""The processes that train together, and how they agree on small things."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from datetime import timedelta
from typing import Any, TypeVar

import torch
import torch.distributed as dist

from toolkit.training.placement import Placement

Value = TypeVar("Value")


@dataclass(frozen=True)
class World:
    """Every method is a collective. They run on the host, so they never wait for the device."""

    device: torch.device
    rank: int = 0
    size: int = 1
    tensor_size: int = 1
    """How many neighbouring ranks share each layer, and so are given the same rows."""
    group: dist.ProcessGroup | None = None
    lanes: int = 1
    """Among how many of its own devices a rank divides its rows, which is more than one only under XLA."""

    @classmethod
    def of_host(cls, placement: Placement) -> "World":
        """Under XLA a rank is a host: several share their rows only where a layer's slices outnumber its chips."""
        chips, tensor = placement.chips // placement.size, placement.parallel.tensor
        sharing, lanes = max(tensor // chips, 1), max(chips // tensor, 1)
        return cls(torch.device("xla", 0), placement.rank, placement.size, sharing, lanes=lanes)

    @property
    def is_main(self) -> bool:
        return self.rank == 0

    @property
    def data_rank(self) -> int:
        return self.rank // self.tensor_size

    @property
    def data_size(self) -> int:
        return self.size // self.tensor_size

    def total(self, counts: Sequence[float]) -> list[float]:
        """Sums over the ranks that hold different rows."""
        if self.size == 1:
            return list(counts)
        values = torch.tensor(counts, dtype=torch.float64)
        if self.rank % self.tensor_size:
            values.zero_()
        dist.all_reduce(values, group=self.group)
        return values.tolist()

    def highest(self, value: int) -> int:
        if self.size == 1:
            return value
        values = torch.tensor([value])
        dist.all_reduce(values, dist.ReduceOp.MAX, group=self.group)
        return int(values)

    def gather(self, value: Value) -> list[Value]:
        """Every rank's value, on every rank."""
        if self.size == 1:
            return [value]
        values: list[Any] = [None] * self.size
        dist.all_gather_object(values, value, group=self.group)
        return values

    def first(self, value: Value | None) -> Value | None:
        """The value of the lowest rank that has one."""
        return next((found for found in self.gather(value) if found is not None), None)

    def for_another_thread(self) -> "World":
        """Collectives are matched by their order, so each thread needs a group of its own."""
        if self.size == 1:
            return self
        return replace(self, group=dist.new_group(backend="gloo", timeout=timedelta(hours=2)))
