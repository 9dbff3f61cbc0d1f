"""The chips as a mesh of replicas, shards and slices of layers, and what each chip and host has of a tensor."""

import math
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from toolkit.training.placement import Placement

AXES = REPLICA, SHARD, TENSOR = "replica", "shard", "tensor"
DATA = (REPLICA, SHARD)

Spec = tuple[tuple[str, ...], ...]
"""For each dimension of a tensor, the axes along which it is divided."""


@dataclass(frozen=True)
class Grid:
    placement: Placement
    owners: tuple[int, ...]
    """The rank of each chip's host. The runtime numbers the chips in no particular order."""

    @cached_property
    def sizes(self) -> dict[str, int]:
        replicas, tensor = self.placement.replicas, self.placement.parallel.tensor
        return {REPLICA: replicas, SHARD: len(self.owners) // replicas // tensor, TENSOR: tensor}

    @cached_property
    def chips(self) -> np.ndarray:
        """Host by host, so that a layer's slices are on neighbouring chips and a host's rows follow one another."""
        return np.argsort(self.owners, kind="stable").reshape(tuple(self.sizes.values()))

    def ways(self, axes: tuple[str, ...]) -> int:
        return math.prod(self.sizes[axis] for axis in axes)

    def box(self, chip: int, shape: tuple[int, ...], spec: Spec) -> tuple[slice, ...]:
        """The part of a tensor that `chip` holds."""
        position = dict(zip(AXES, np.argwhere(self.chips == chip)[0].tolist(), strict=True))
        box = []
        for size, axes in zip(shape, spec, strict=True):
            index, length = 0, size // self.ways(axes)
            for axis in axes:
                index = index * self.sizes[axis] + position[axis]
            box.append(slice(index * length, (index + 1) * length))
        return tuple(box)

    def rows_of_chips(self, chips: list[int], rows: int) -> list[slice]:
        """Which of their host's rows its `chips` get, in a pass of `rows` rows in all."""
        boxes = [self.box(chip, (rows,), (DATA,))[0] for chip in chips]
        first = min(box.start for box in boxes)
        return [slice(box.start - first, box.stop - first) for box in boxes]
