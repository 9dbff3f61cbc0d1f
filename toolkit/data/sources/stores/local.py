"""Local files, identified by their content so that moved data keeps its prepared tokens."""

import glob
import io
import os
import stat
import time
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from toolkit.data.hashing import digest, hash_content
from toolkit.data.sources.notes import recall, remember
from toolkit.data.sources.parts import File
from toolkit.data.sources.stores.base import Kind
from toolkit.errors import InputError

# Below this size, hashing again is as quick as looking the hash up.
REMEMBER_FROM_BYTES = 1 << 20
# File times can be this coarse, so a younger file could be rewritten without any change to them.
SETTLED_AFTER_SECONDS = 2.0


class LocalStore:
    def __init__(self, place: str) -> None:
        self._place = place

    def kind(self, location: str) -> Kind | None:
        # A broken link counts as a file, so that it is reported instead of left out.
        if not os.path.lexists(location):
            return None
        with self._explained(location):
            return "folder" if Path(location).is_dir() else "file"

    def glob(self, pattern: str) -> list[str]:
        return glob.glob(pattern, recursive=True)  # noqa: PTH207 (Path.glob takes no absolute pattern)

    def walk(self, folder: str) -> list[str]:
        def stop(error: OSError) -> None:
            raise error

        with self._explained(folder):
            levels = os.walk(folder, onerror=stop, followlinks=True)
            return [f"{parent}/{name}" for parent, _, names in levels for name in names]

    def describe(self, location: str) -> File:
        with self._explained(location):
            status = Path(location).stat()
            if not stat.S_ISREG(status.st_mode):
                cause = f"{location} is a pipe or a device, which cannot be read twice."
                raise InputError(self._place, cause, "Write the data to a file.")
            return File(location, status.st_size, _remembered_hash(Path(location), status))

    def open(self, location: str) -> io.BufferedReader:
        with self._explained(location):
            return Path(location).open("rb")

    @contextmanager
    def _explained(self, location: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            cause = f"{error.filename or location} cannot be read: {error.strerror}."
            raise InputError(self._place, cause, "Check that it is there and that you may read it.") from None


def fingerprint_files(paths: Iterable[Path], place: str) -> str:
    """Covers the content of the files that the setting at `place` names. Large ones are not read twice."""
    return digest([LocalStore(place).describe(str(path)).version for path in paths])


def _remembered_hash(path: Path, status: os.stat_result) -> str:
    if status.st_size < REMEMBER_FROM_BYTES or time.time() - status.st_ctime < SETTLED_AFTER_SECONDS:
        return hash_content(path.open("rb")).hexdigest()
    # No device number, since the nodes of a cluster number one shared filesystem differently.
    key = digest([str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns])
    if (found := recall("hashes", key)) is None:
        found = hash_content(path.open("rb")).hexdigest()
        remember("hashes", key, found)
    return found
