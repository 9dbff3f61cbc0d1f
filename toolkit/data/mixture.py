"""Sources that take turns by weight."""

from bisect import bisect_right
from collections.abc import Sequence
from fractions import Fraction
from itertools import accumulate

from toolkit.data.lazy import LazyRows
from toolkit.data.rows import Row


class Mixture(LazyRows):
    """The rows of weighted sources. As a sequence it holds each row once, source after source."""

    def __init__(self, sources: Sequence[Sequence[Row]], weights: Sequence[float]) -> None:
        self.sources = tuple(sources)
        # Weights are the decimals that were typed, so 0.1 to 0.3 is the same mixture as 1 to 3.
        self.weights = tuple(Fraction(str(weight)) for weight in weights)
        self._weight_before = [Fraction(0), *accumulate(self.weights)]
        self._rows_before = [0, *accumulate(map(len, sources))]

    def turn(self, position: int) -> tuple[int, int]:
        """The source that gives row number `position` of the run, and how many rows it gave before.

        The sources are halved again and again. Of any first n turns, the first half gets its share of n
        rounded to the nearest whole, so a source is never further from its share than half a row per halving.
        """
        low, high = 0, len(self.sources)
        before = self._weight_before
        while high - low > 1:
            middle = (low + high) // 2
            share = (before[middle] - before[low]) / (before[high] - before[low])
            taken = _nearest(position * share)
            if _nearest((position + 1) * share) > taken:
                high, position = middle, taken
            else:
                low, position = middle, position - taken
        return low, position

    def __len__(self) -> int:
        return self._rows_before[-1]

    def _row(self, index: int) -> Row:
        source = bisect_right(self._rows_before, index) - 1
        return self.sources[source][index - self._rows_before[source]]


def _nearest(value: Fraction) -> int:
    # Not `round`: rounding halves to even would give some turns to nobody.
    return (2 * value + 1) // 2
