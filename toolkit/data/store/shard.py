"""The shard of one source file: its examples as tokens, whole and in order."""

import time
from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from toolkit.data.hashing import hash_content
from toolkit.data.store.entry import Entry, empty_folder, read_json, seal, write_json
from toolkit.errors import Problem

TOKENS, TRAINED, INDEX, PLACES = "tokens.bin", "trained.bin", "index.bin", "places.txt"
INDEX_TYPE = np.dtype([("end", "<i8"), ("hash", "<u8")])

_JOURNAL = "journal.json"
_JOURNAL_SECONDS = 1.0
_PROBLEMS_KEPT = 5
# Stands for the file's name in what is stored, since the same content may be read under another name.
_THIS_FILE = "<file>"


def token_type(vocabulary_size: int) -> np.dtype:
    return np.dtype("<u2" if vocabulary_size <= 2**16 else "<u4")


@dataclass(frozen=True)
class Encoded:
    """A stretch of a shard. An example ends at each of `ends`, and may have begun in an earlier stretch."""

    tokens: np.ndarray
    ends: Sequence[int]
    places: Sequence[str]
    trained: np.ndarray | None = None
    """Absent where every token is trained."""
    blank: int = 0
    problems: Sequence[Problem] = ()
    from_token_file: bool = False


@dataclass(frozen=True)
class Shard:
    """A complete shard, and the name under which its file was read this time."""

    entry: Entry
    label: str

    @property
    def examples(self) -> int:
        return self.entry.facts["examples"]

    @property
    def tokens(self) -> int:
        return self.entry.facts["tokens"]

    @property
    def content(self) -> list[Any]:
        """What identifies the examples, wherever they were read."""
        checksums = self.entry.checksums
        return [checksums[TOKENS], checksums[TRAINED], checksums[INDEX], self.entry.facts["from_token_file"]]

    def problems(self) -> list[Problem]:
        """The first few records that were skipped."""
        return [Problem(*map(self._with_label, problem)) for problem in self.entry.facts["problems"]]

    def places(self) -> Iterator[str]:
        """Where each example was read."""
        with (self.entry.folder / PLACES).open(encoding="utf-8", errors="replace", newline="\n") as file:
            yield from (self._with_label(line.removesuffix("\n")) for line in file)

    def _with_label(self, text: str) -> str:
        return self.label + text.removeprefix(_THIS_FILE) if text.startswith(_THIS_FILE) else text


@dataclass
class _Facts:
    token_type: str
    examples: int = 0
    tokens: int = 0
    blank: int = 0
    skipped: int = 0
    problems: list[list[str]] = field(default_factory=list)
    from_token_file: bool = False


class ShardWriter:
    """Appends to a shard's files, and notes in a journal how far they are good, so that a kill loses little."""

    def __init__(self, folder: Path, label: str, tokens_as: np.dtype) -> None:
        """Take up what an earlier writer left in `folder`, if that is intact."""
        self._folder = folder
        self._label = label
        self._token_type = tokens_as
        self._journal_time = time.monotonic()
        if not self._resume():
            self.restart()

    @property
    def tokens(self) -> int:
        return self._facts.tokens

    def restart(self) -> None:
        empty_folder(self._folder)
        self.batches = 0
        self.input_digest = ""
        self._facts = _Facts(self._token_type.str)
        self._checksums = {name: xxhash.xxh3_128() for name in (TOKENS, TRAINED, INDEX, PLACES)}
        self._open_example = xxhash.xxh3_64()
        for name in self._checksums:
            (self._folder / name).touch()

    def append(self, batch: Encoded, input_digest: str) -> None:
        """`input_digest` identifies all the input so far, for the writer that resumes to compare."""
        facts = self._facts
        index = np.empty(len(batch.ends), INDEX_TYPE)
        index["end"] = np.asarray(batch.ends, np.int64) + facts.tokens
        index["hash"] = self._hash_examples(batch)
        places = "".join(self._without_label(place).replace("\n", " ") + "\n" for place in batch.places)
        self._write(TOKENS, batch.tokens.tobytes())
        self._write(INDEX, index.tobytes())
        self._write(PLACES, places.encode(errors="replace"))
        if batch.trained is not None:
            self._write(TRAINED, batch.trained.tobytes())

        facts.examples += len(index)
        facts.tokens += len(batch.tokens)
        facts.blank += batch.blank
        facts.skipped += len(batch.problems)
        facts.from_token_file |= batch.from_token_file
        for problem in batch.problems[: _PROBLEMS_KEPT - len(facts.problems)]:
            facts.problems.append([self._without_label(problem.place), problem.cause, problem.remedy])
        self.batches += 1
        self.input_digest = input_digest
        if time.monotonic() - self._journal_time >= _JOURNAL_SECONDS:
            self._write_journal()

    def _write_journal(self) -> None:
        sizes = {name: (self._folder / name).stat().st_size for name in self._checksums}
        progress = {"batches": self.batches, "input": self.input_digest, "facts": asdict(self._facts)}
        write_json(self._folder / _JOURNAL, {**progress, "sizes": sizes, "files": self._hex_checksums()})
        self._journal_time = time.monotonic()

    def finish(self) -> Entry:
        entry = seal(self._folder, self._hex_checksums(), asdict(self._facts))
        (self._folder / _JOURNAL).unlink(missing_ok=True)
        return entry

    def _hash_examples(self, batch: Encoded) -> np.ndarray:
        hashes = np.empty(len(batch.ends), np.uint64)
        state, tokens, start = self._open_example, batch.tokens.data, 0
        for number, end in enumerate(batch.ends):
            state.update(tokens[start:end])
            hashes[number] = state.intdigest()
            state.reset()
            start = end
        state.update(tokens[start:])
        return hashes

    def _write(self, name: str, data: bytes) -> None:
        with (self._folder / name).open("ab") as file:
            file.write(data)
        self._checksums[name].update(data)

    def _hex_checksums(self) -> dict[str, str]:
        return {name: state.hexdigest() for name, state in self._checksums.items()}

    def _without_label(self, place: str) -> str:
        return _THIS_FILE + place.removeprefix(self._label) if place.startswith(self._label) else place

    def _resume(self) -> bool:
        journal = read_json(self._folder / _JOURNAL)
        if journal is None:
            return False
        for name, size in journal["sizes"].items():
            with (self._folder / name).open("ab") as file:
                file.truncate(size)
        self._checksums = {name: hash_content((self._folder / name).open("rb")) for name in journal["sizes"]}
        if self._hex_checksums() != journal["files"]:
            return False
        self.batches, self.input_digest = journal["batches"], journal["input"]
        self._facts = _Facts(**journal["facts"])
        self._open_example = self._hash_open_example()
        return True

    def _hash_open_example(self) -> xxhash.xxh3_64:
        start = 0
        if self._facts.examples:
            last = (self._facts.examples - 1) * INDEX_TYPE.itemsize
            start = int(np.fromfile(self._folder / INDEX, INDEX_TYPE, offset=last)["end"][0])
        state = xxhash.xxh3_64()
        with (self._folder / TOKENS).open("rb") as file:
            file.seek(start * self._token_type.itemsize)
            while block := file.read(1 << 20):
                state.update(block)
        return state
