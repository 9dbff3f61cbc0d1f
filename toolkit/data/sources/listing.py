"""The files that a path stands for: a file, a folder, a saved data set, or a glob or range of those."""

import json
import re
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from toolkit.console import warn
from toolkit.data.sources.formats import format_by_name, refuse_options
from toolkit.data.sources.parts import File
from toolkit.data.sources.patterns import expand_braces, is_glob, natural_order
from toolkit.data.sources.stores import store_of
from toolkit.errors import InputError
from toolkit.recipe.source import Source
from toolkit.storage import is_url, without_secrets

SAVED_DATASET, SAVED_DATASET_DICT = "state.json", "dataset_dict.json"

_NOT_DATA = re.compile(r"(^|/)([._]|(readme|license|licence)(\.\w+)?$)", re.IGNORECASE)
_TRAIN = re.compile(r"(?<![a-z])train(ing)?(?![a-z])", re.IGNORECASE)
_HELD_OUT = re.compile(r"(?<![a-z])(test|val|valid|validation|dev|eval)(?![a-z])", re.IGNORECASE)


def usual_splits(place: str) -> tuple[str, ...]:
    return ("train",) if place.startswith("data.train") else ("validation", "test")


def choose_split(source: Source, place: str, splits: Sequence[str]) -> str:
    wanted = [source.split] if source.split else splits if len(splits) == 1 else usual_splits(place)
    for split in wanted:
        if split in splits:
            return split
    cause = f"{without_secrets(source.path)} has no split named {wanted[0]}."
    raise InputError(f"{place}.split", cause, f"Set `split` on the source to one of: {', '.join(splits)}.")


def list_files(source: Source, place: str) -> list[File]:
    return _Listing(source, place).files()


class _Listing:
    def __init__(self, source: Source, place: str) -> None:
        self._source, self._place = source, place
        self._store = store_of(source.path, place)
        self._has_splits = False

    def files(self) -> list[File]:
        path = self._source.path
        names = [path] if not is_url(path) and self._store.kind(path) else expand_braces(path, self._place)
        # Threads hide the latency of a bucket, and hash several local files at once.
        threads = ThreadPoolExecutor(8)
        try:
            matches = {match for found in threads.map(self._matches, names) for match in found}
            locations = dict.fromkeys(file for match in sorted(matches, key=natural_order) for file in self._in(match))
            if not self._has_splits:
                refuse_options(self._source, self._place, ["split"])
            if not locations:
                raise self._error(f"{path} holds no data.", "Fill it, or leave it out.")
            return list(threads.map(self._store.describe, locations))
        finally:
            threads.shutdown(cancel_futures=True)

    def _matches(self, name: str) -> list[str]:
        if self._store.kind(name):
            return [name]
        remedy = "Correct the path. A relative one starts at the working directory."
        if is_glob(name):
            if found := self._store.glob(name):
                return found
            raise self._error(f"No file matches {name}.", remedy)
        if name != self._source.path:
            raise self._error(f"The shard {name} is missing.", "Copy it there, or correct the range.")
        raise self._error(f"There is no file or folder {name}.", remedy)

    def _in(self, location: str) -> list[str]:
        if self._store.kind(location) == "file":
            return [location]
        folder = location.rstrip("/")
        if self._store.kind(f"{folder}/{SAVED_DATASET_DICT}"):
            self._has_splits = True
            splits = self._saved(f"{folder}/{SAVED_DATASET_DICT}", "splits")
            return self._in(f"{folder}/{choose_split(self._source, self._place, splits)}")
        if self._store.kind(f"{folder}/{SAVED_DATASET}"):
            shards = self._saved(f"{folder}/{SAVED_DATASET}", "_data_files")
            return [file for shard in shards for file in self._matches(f"{folder}/{shard['filename']}")]
        names = [file.removeprefix(f"{folder}/") for file in self._store.walk(folder)]
        return [f"{folder}/{name}" for name in self._data_files(folder, sorted(names, key=natural_order))]

    def _saved(self, location: str, key: str) -> list[Any]:
        try:
            with self._store.open(location) as stream:
                return list(json.load(stream)[key])
        except (ValueError, LookupError, TypeError):
            remedy = "Save the data set again, or name the data files with a glob."
            raise self._error(f"{location} is not as `save_to_disk` writes it.", remedy) from None

    def _data_files(self, folder: str, names: list[str]) -> list[str]:
        visible = [name for name in names if not _NOT_DATA.search(name)]
        data = [name for name in visible if self._source.format or format_by_name(name)]
        remedy = f"Name the files you mean with a glob, such as {folder}/train*.jsonl."
        if not data:
            raise self._error(f"{folder} holds no file of a known format.", "Correct the path, or set `format`.")
        formats = sorted({str(self._source.format or format_by_name(name)) for name in data})
        if len(formats) > 1:
            raise self._error(f"{folder} holds files of several formats: {', '.join(formats)}.", remedy)
        held_out = [name for name in data if _HELD_OUT.search(name) and not _TRAIN.search(name)]
        if held_out and any(map(_TRAIN.search, data)):
            raise self._error(f"{folder} holds training files and also {held_out[0]}.", remedy)
        if others := sorted(set(visible) - set(data)):
            warn(f"{self._place}: left out {len(others)} of the files in {folder} as not data, such as {others[0]}.")
        return data

    def _error(self, cause: str, remedy: str) -> InputError:
        return InputError(self._place, without_secrets(cause), without_secrets(remedy))
