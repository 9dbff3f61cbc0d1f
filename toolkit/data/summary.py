"""What preparation found and made, for the user to check before spending GPU-hours on it."""

from bisect import bisect_left
from collections import Counter
from dataclasses import astuple, dataclass
from itertools import accumulate


@dataclass(frozen=True)
class Counts:
    """What a set of rows holds. `label_tokens` are the tokens that the loss is taken on."""

    examples: int = 0
    tokens: int = 0
    label_tokens: int = 0
    rows: int = 0

    def __add__(self, other: "Counts") -> "Counts":
        return Counts(*map(sum, zip(astuple(self), astuple(other), strict=True)))


@dataclass(frozen=True)
class Lengths:
    """Of examples, in tokens."""

    shortest: int
    median: int
    percentile_95: int
    longest: int

    @classmethod
    def of(cls, counts: Counter[int]) -> "Lengths":
        lengths = sorted(counts)
        reached = list(accumulate(counts[length] for length in lengths))
        return cls(*(lengths[bisect_left(reached, share * reached[-1])] for share in (0, 0.5, 0.95, 1)))

    def __str__(self) -> str:
        if self.shortest == self.longest:
            return f"{self.longest:,} tokens"
        return (
            f"{self.shortest:,} to {self.longest:,} tokens (median {self.median:,}, 95% within {self.percentile_95:,})"
        )


@dataclass(frozen=True)
class SourceSummary:
    """`examples` and `lengths` are as read. `blank` and `skipped` count records that gave no example."""

    place: str
    path: str
    examples: int
    lengths: Lengths
    truncated: int
    dropped: int
    unlabelled: int
    blank: int
    skipped: int

    def __str__(self) -> str:
        fates = {
            "truncated": self.truncated,
            "dropped as too long": self.dropped,
            "dropped without a label": self.unlabelled,
            "blank": self.blank,
            "skipped as bad": self.skipped,
        }
        notes = "".join(f"; {count:,} {fate}" for fate, count in fates.items() if count)
        return f"{self.place} ({self.path}): {counted(self.examples, 'example')} of {self.lengths}{notes}"


@dataclass(frozen=True)
class Summary:
    """`overlap` counts the validation examples that also occur in training. `share` is the one asked for, if any."""

    sequence_length: int
    train: Counts
    validation: Counts | None
    sources: tuple[SourceSummary, ...]
    overlap: int
    share: float | None

    def __str__(self) -> str:
        sides = {"Training": self.train, "Validation": self.validation}
        lines = [f"{name}: {self._describe(counts)}" for name, counts in sides.items() if counts]
        return "\n".join([*map(str, self.sources), *lines, *self._missed_share()])

    def _missed_share(self) -> list[str]:
        if not (self.share and self.validation):
            return []
        held = self.validation.tokens / (self.validation.tokens + self.train.tokens)
        if self.share / 2 <= held <= self.share * 2:
            return []
        return [
            f"Validation has {100 * held:.3g}% of the tokens, not {100 * self.share:.3g}%, since whole examples are "
            "drawn. Another training.data_seed draws others."
        ]

    def _describe(self, counts: Counts) -> str:
        return (
            f"{counted(counts.examples, 'example')}, {counts.tokens:,} tokens "
            f"({counts.label_tokens / counts.tokens:.1%} trained), {counted(counts.rows, 'row')} of "
            f"{self.sequence_length:,} ({counts.tokens / (counts.rows * self.sequence_length):.1%} full)"
        )


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
