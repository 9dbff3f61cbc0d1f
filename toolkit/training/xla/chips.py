"""Putting tensors on the chips, and telling the compiler how the ones that it makes are to be divided."""

from functools import partial

import torch
import torch_xla
import torch_xla.distributed.spmd as xs

from toolkit.training.xla.grid import AXES, DATA, Grid, Spec
from toolkit.upstream import xla


class Chips:
    def __init__(self, grid: Grid) -> None:
        self.grid = grid
        self.device = torch_xla.device()
        self._mesh = xs.Mesh(grid.chips.ravel(), grid.chips.shape, AXES)
        self._local = xla.local_chips()

    def _partition(self, spec: Spec) -> tuple[tuple[str, ...] | None, ...]:
        return tuple(tuple(axis for axis in axes if self.grid.sizes[axis] > 1) or None for axes in spec)

    def copy(self, tensor: torch.Tensor) -> torch.Tensor:
        """The whole of `tensor` on every chip. All hosts must give the same values."""
        return self.mark(tensor.to(self.device), ((),) * tensor.ndim)

    def scatter(self, whole: torch.Tensor, spec: Spec) -> torch.Tensor:
        """Each of this host's chips is sent its own part and no more."""
        if not any(self._partition(spec)):
            return self.copy(whole)
        shards = [whole[self.grid.box(chip, whole.shape, spec)] for chip in self._local]
        return xla.from_local_shards(shards, self._mesh, self._partition(spec), whole.shape)

    def feed(self, rows: torch.Tensor, hosts: int) -> torch.Tensor:
        """The rows of `hosts` hosts as one batch, although each has read only its own."""
        shape, spec = torch.Size([len(rows) * hosts, rows.shape[1]]), (DATA, ())
        if not any(self._partition(spec)):
            return self.copy(rows)
        shards = [rows[box] for box in self.grid.rows_of_chips(self._local, shape[0])]
        return xla.from_local_shards(shards, self._mesh, self._partition(spec), shape)

    def mark(self, tensor: torch.Tensor, spec: Spec) -> torch.Tensor:
        if self.grid.chips.size > 1:
            xs.mark_sharding(tensor, self._mesh, self._partition(spec))
        return tensor

    def steer(self, activation: torch.Tensor, last: tuple[str, ...] = ()) -> torch.Tensor:
        """Keep an activation and its gradient divided by rows. The compiler might move those and spare the weights."""
        wanted = (DATA, *[()] * (activation.ndim - 2), last)
        fitting = zip(wanted, activation.shape, strict=True)
        spec = tuple(axes if size % self.grid.ways(axes) == 0 else () for axes, size in fitting)
        if activation.requires_grad:
            activation.register_hook(partial(self.mark, spec=spec))
        return self.mark(activation, spec)
