"""Holding out a share of the training data for validation."""

from collections.abc import Iterable
from dataclasses import dataclass, replace

import numpy as np

from toolkit.data.layout.examples import StoredSource
from toolkit.data.shuffle import scramble
from toolkit.errors import InputError


@dataclass(frozen=True)
class HashSplit:
    """An example is held out by its tokens and the seed alone, so copies of it all land on one side."""

    seed: int
    threshold: int

    @classmethod
    def of_share(cls, share: float, seed: int) -> "HashSplit":
        return cls(seed, int(share * 2**64))

    def holds_out(self, hashes: np.ndarray) -> np.ndarray:
        return self._draws(hashes) < np.uint64(self.threshold)

    def with_both_sides(self, chunks: Iterable[np.ndarray]) -> "HashSplit | None":
        """This split, moved just enough to leave an example on each side. None if all examples are the same."""
        lowest, highest = 2**64, -1
        for examples in chunks:
            if len(examples):
                draws = self._draws(examples["hash"])
                lowest, highest = min(lowest, int(draws.min())), max(highest, int(draws.max()))
            if lowest < self.threshold <= highest:
                return self
        return replace(self, threshold=min(max(self.threshold, lowest + 1), highest)) if lowest < highest else None

    def side(self, examples: np.ndarray, held_out: bool) -> np.ndarray:
        return examples[self.holds_out(examples["hash"]) == held_out]

    def _draws(self, hashes: np.ndarray) -> np.ndarray:
        return scramble(hashes ^ np.uint64(scramble(self.seed)))


@dataclass(frozen=True)
class TailSplit:
    """Everything from `position` in the stream is held out."""

    position: int

    @classmethod
    def of_share(cls, share: float, source: StoredSource) -> "TailSplit":
        if source.tokens < 4:
            raise InputError(
                "data.validation",
                f"{source.place} has {source.tokens} tokens, which are too few to divide.",
                "Add data, or remove data.validation.",
            )
        held = min(max(round(share * source.tokens), 2), source.tokens - 2)
        return cls(source.start + source.tokens - held)

    def side(self, examples: np.ndarray, held_out: bool) -> np.ndarray:
        starts, stops = examples["start"], examples["start"] + examples["length"]
        cuts = np.clip(self.position, starts, stops)
        # One token alone has nothing to predict, so it stays with the rest of its document.
        cuts = np.where(cuts == starts + 1, starts, np.where(cuts == stops - 1, stops, cuts))
        side = examples.copy()
        side["start"], side["length"] = (cuts, stops - cuts) if held_out else (starts, cuts - starts)
        side["labels"] = side["length"] - 1
        return side[side["length"] > 0]


def gives_its_tail(source: StoredSource, task: str) -> bool:
    """Whether `source` is one continuous text, which has no examples to draw from."""
    from_token_files = all(shard.entry.facts["from_token_file"] for shard in source.shards)
    return task == "pretrain" and (source.examples == 1 or from_token_files)
