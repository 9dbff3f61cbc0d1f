"""The global batch of step `s`: a function of the rows, the seed and `s` alone."""

from collections.abc import Sequence

from toolkit.data.lazy import LazyRows
from toolkit.data.mixture import Mixture
from toolkit.data.rows import Row
from toolkit.data.shuffle import Permutation
from toolkit.errors import InputError

# Names the validation split, the packing and the order. A run can be continued only under the version it began with.
ORDER_VERSION = 1


def check_batch_size(global_batch_size: int, rows: int) -> None:
    if global_batch_size > rows:
        raise InputError(
            "training.global_batch_size",
            f"A step takes {global_batch_size:,} rows, and the training data fills only {rows:,}.",
            f"Set it to {rows:,} or less, or get more rows: add data, shorten data.sequence_length "
            "or set data.packing to false.",
        )


class BatchOrder:
    """An epoch is a seeded permutation of the rows. In a mixture each source goes through epochs of its own."""

    def __init__(self, rows: Sequence[Row], global_batch_size: int, seed: int) -> None:
        check_batch_size(global_batch_size, len(rows))
        self._batch_size = global_batch_size
        self._run = _RowsOfRun(rows, seed)
        self.rows_per_epoch = len(rows)
        self.steps_per_epoch = None if isinstance(rows, Mixture) else -(-len(rows) // global_batch_size)

    def rows_of_step(self, step: int) -> Sequence[Row]:
        """The batch of the 0-based `step`. A row is read when it is indexed. An epoch's last batch may be short."""
        if self.steps_per_epoch is None:
            return self._run[step * self._batch_size : (step + 1) * self._batch_size]
        epoch, step_in_epoch = divmod(step, self.steps_per_epoch)
        rows_of_epoch = self._run[epoch * self.rows_per_epoch : (epoch + 1) * self.rows_per_epoch]
        return rows_of_epoch[step_in_epoch * self._batch_size : (step_in_epoch + 1) * self._batch_size]


class _RowsOfRun(LazyRows):
    """Every row in the order of training, epoch after epoch, practically without end."""

    def __init__(self, rows: Sequence[Row], seed: int) -> None:
        self._rows = rows
        self._seed = seed

    def __len__(self) -> int:
        return 2**63 - 1

    def _row(self, index: int) -> Row:
        rows, source = self._rows, 0
        if isinstance(rows, Mixture):
            source, index = rows.turn(index)
            rows = rows.sources[source]
        epoch, index = divmod(index, len(rows))
        return rows[Permutation(len(rows), self._seed, source, epoch)[index]]
