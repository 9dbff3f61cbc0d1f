"""Which stored examples are for training and which for validation."""

from collections.abc import Iterator, Sequence
from itertools import chain

import numpy as np

from toolkit.data.layout.examples import StoredSource, Tally, usable_examples
from toolkit.data.layout.split import HashSplit, TailSplit, gives_its_tail
from toolkit.errors import InputError
from toolkit.recipe.schema import Recipe


class Selection:
    """Gives examples in source order, a chunk at a time. `tallies` describes each source that was gone through."""

    def __init__(self, recipe: Recipe, train: Sequence[StoredSource], validation: Sequence[StoredSource]) -> None:
        self._recipe = recipe
        self._train = train
        self._validation = validation
        self.tallies: dict[str, Tally] = {}
        share = recipe.data.validation
        self._splits = self._divide(share) if isinstance(share, float) else {}

    def training(self, source: StoredSource) -> Iterator[np.ndarray]:
        split = self._splits.get(source.place)
        for examples in self._usable(source):
            yield split.side(examples, held_out=False) if split else examples

    def validation(self) -> Iterator[np.ndarray]:
        for source in self._validation:
            yield from self._usable(source)
        for source in self._train:
            if split := self._splits.get(source.place):
                yield from (split.side(examples, held_out=True) for examples in self._usable(source))

    def overlap(self) -> int:
        """How many examples of the validation sources also occur in training."""
        if not self._validation:
            return 0
        hashes, copies = np.unique(np.concatenate([chunk["hash"] for chunk in self.validation()]), return_counts=True)
        seen = np.zeros(len(hashes), bool)
        for examples in chain.from_iterable(map(self.training, self._train)):
            nearest = np.minimum(np.searchsorted(hashes, examples["hash"]), len(hashes) - 1)
            seen[nearest[hashes[nearest] == examples["hash"]]] = True
        return int(copies[seen].sum())

    def _usable(self, source: StoredSource) -> Iterator[np.ndarray]:
        tally = Tally()
        yield from usable_examples(source, self._recipe.task, self._recipe.data, tally)
        if tally.dropped + tally.unlabelled == source.examples:
            raise self._nothing_to_learn(source, tally)
        self.tallies[source.place] = tally

    def _divide(self, share: float) -> dict[str, HashSplit | TailSplit]:
        splits: dict[str, HashSplit | TailSplit] = {
            source.place: TailSplit.of_share(share, source)
            for source in self._train
            if gives_its_tail(source, self._recipe.task)
        }
        # One threshold serves all sources, so that an example that two of them hold lands on one side.
        drawn = [source for source in self._train if source.place not in splits]
        by_hash = HashSplit.of_share(share, self._recipe.training.order_seed)
        if split := by_hash.with_both_sides(chain.from_iterable(map(self._usable, drawn))):
            splits |= {source.place: split for source in drawn}
        if not splits:
            raise InputError(
                "data.validation",
                "The training data has only one distinct example, so none can be held out.",
                "Add data, name a validation source, or remove data.validation.",
            )
        return splits

    def _nothing_to_learn(self, source: StoredSource, tally: Tally) -> InputError:
        length = self._recipe.data.sequence_length
        if max(tally.lengths) <= length:
            return InputError(
                source.place,
                f"None of its {source.examples:,} examples has a token to train on.",
                "Each example needs an answer: a completion, or a turn of the assistant.",
            )
        return InputError(
            source.place,
            f"No example is left to train on: {tally.dropped:,} were dropped for having over {length:,} tokens, "
            f"and {tally.unlabelled:,} have no answer within their first {length:,}.",
            f"Raise data.sequence_length; the examples have {min(tally.lengths):,} to {max(tally.lengths):,} tokens.",
        )
