"""The layout of a recipe's rows, made once and kept in the cache beside the tokens it points into."""

from collections.abc import Sequence
from dataclasses import asdict
from itertools import chain
from pathlib import Path

from toolkit.data.hashing import digest, hash_content
from toolkit.data.layout.examples import StoredSource
from toolkit.data.layout.reading import StoredRows
from toolkit.data.layout.selection import Selection
from toolkit.data.layout.tables import table_names, write_tables
from toolkit.data.mixture import Mixture
from toolkit.data.order import ORDER_VERSION
from toolkit.data.rows import Row
from toolkit.data.store.entry import Entry, empty_folder, seal
from toolkit.data.store.stream import Stream
from toolkit.data.summary import Counts, Lengths, SourceSummary, Summary
from toolkit.errors import InputError
from toolkit.recipe.schema import Recipe

_VALIDATION = "validation"


class Plan:
    """`key` covers the stored tokens and each setting that moves a token to another row, and nothing else."""

    def __init__(self, recipe: Recipe, train: Sequence[StoredSource], validation: Sequence[StoredSource]) -> None:
        self._recipe = recipe
        self._train = train
        self._validation = validation
        self._weights = [source.weight for source in recipe.data.train if source.weight is not None]
        # The sources of a pool share rows. In a mixture a row belongs to one source.
        pools = [[source] for source in train] if self._weights else [list(train)]
        self._pools = {f"train-{number}": pool for number, pool in enumerate(pools)}
        data = recipe.data
        contents = [[[shard.content for shard in source.shards] for source in side] for side in (train, validation)]
        split = [data.validation, recipe.training.order_seed] if isinstance(data.validation, float) else None
        settings = [recipe.task, data.sequence_length, data.packing, data.isolate_documents, data.overlong]
        self.key = digest([ORDER_VERSION, contents, split, settings, bool(self._weights)])

    def build(self, folder: Path) -> Entry:
        task, config = self._recipe.task, self._recipe.data
        if config.isolate_documents and config.sequence_length < 4:
            raise InputError(
                "data.sequence_length",
                "With data.isolate_documents, a row this short may hold nothing to predict.",
                "Set it to 4 or more.",
            )
        empty_folder(folder)
        selection = Selection(self._recipe, self._train, self._validation)
        counts = {}
        for name, pool in self._pools.items():
            counts[name] = write_tables(folder, name, chain.from_iterable(map(selection.training, pool)), task, config)
            if not counts[name].rows:
                raise _empty_side(f"All of {pool[0].place} is held out, so it has nothing to train on.")
        if config.validation:
            counts[_VALIDATION] = write_tables(folder, _VALIDATION, selection.validation(), task, config)
            if not counts[_VALIDATION].rows:
                raise _empty_side("The share is too small to hold anything out.")
        overlap = selection.overlap()
        sources = {
            place: {**vars(tally), "lengths": asdict(Lengths.of(tally.lengths))}
            for place, tally in selection.tallies.items()
        }
        facts = {"tables": {name: asdict(each) for name, each in counts.items()}, "sources": sources}
        files = [file for name in counts for file in table_names(name)]
        checksums = {file: hash_content((folder / file).open("rb")).hexdigest() for file in files}
        return seal(folder, checksums, {**facts, "overlap": overlap})

    def rows(self, entry: Entry) -> tuple[Sequence[Row], Sequence[Row] | None]:
        """The rows for training, and those for validation."""

        def read(name: str, stream: Stream) -> StoredRows:
            rows = entry.facts["tables"][name]["rows"]
            return StoredRows(stream, entry.folder, name, rows, self._recipe.task, self._recipe.data)

        stream = stream_of(self._train)
        pools = [read(name, stream) for name in self._pools]
        train = Mixture(pools, self._weights) if self._weights else pools[0]
        if not self._recipe.data.validation:
            return train, None
        return train, read(_VALIDATION, stream_of(self._validation) if self._validation else stream)

    def fingerprint(self, train: Sequence[Row]) -> str:
        """The key, and the shares of a mixture: they decide which rows a step gets."""
        weights = train.weights if isinstance(train, Mixture) else ()
        return digest([self.key, [str(weight / sum(weights)) for weight in weights]])

    def summary(self, entry: Entry) -> Summary:
        counts = {name: Counts(**each) for name, each in entry.facts["tables"].items()}
        validation = counts.pop(_VALIDATION, None)
        sources = tuple(_describe(source, entry) for source in (*self._train, *self._validation))
        train = sum(counts.values(), Counts())
        config = self._recipe.data
        share = config.validation if isinstance(config.validation, float) else None
        return Summary(config.sequence_length, train, validation, sources, entry.facts["overlap"], share)


def stream_of(sources: Sequence[StoredSource]) -> Stream:
    return Stream([shard for source in sources for shard in source.shards])


def _describe(source: StoredSource, entry: Entry) -> SourceSummary:
    facts = entry.facts["sources"][source.place]
    return SourceSummary(
        place=source.place,
        path=source.path,
        examples=source.examples,
        lengths=Lengths(**facts["lengths"]),
        truncated=facts["truncated"],
        dropped=facts["dropped"],
        unlabelled=facts["unlabelled"],
        blank=sum(shard.entry.facts["blank"] for shard in source.shards),
        skipped=sum(shard.entry.facts["skipped"] for shard in source.shards),
    )


def _empty_side(cause: str) -> InputError:
    return InputError("data.validation", cause, "Add data, change the share, or name a validation source.")
