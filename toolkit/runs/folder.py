"""The files of one run, local or remote."""

import os
import shutil
import tempfile
import uuid
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from toolkit.storage import is_url, open_filesystem

PARTIAL = ".partial-"
"""Begins the name of anything still being written. Readers ignore it, and the next writer removes it."""


class RunFolder:
    """Names are relative to the run. A file appears whole or not at all, and is durable once written."""

    def __init__(self, location: str, place: str = "output_dir") -> None:
        self.location = location.rstrip("/") or location
        self.place = place
        self.is_remote = is_url(location)
        self._filesystem, self._root = open_filesystem(location, place)
        if not self.is_remote:
            self._root = os.path.normpath(self._root)

    def path(self, name: str = "") -> str:
        return f"{self._root}/{name}" if name else self._root

    def read(self, name: str, start: int | None = None, end: int | None = None) -> bytes | None:
        """The file's bytes, or None if it does not exist. An unreachable store raises instead."""
        try:
            return self._filesystem.cat_file(self.path(name), start=start, end=end)
        except (FileNotFoundError, NotADirectoryError):
            return None

    def entries(self, name: str = "") -> dict[str, int]:
        """The names directly in a folder, each with its size."""
        try:
            listing = self._filesystem.ls(self.path(name), detail=True)
        except (FileNotFoundError, NotADirectoryError):
            return {}
        paths = {entry["name"].rstrip("/"): entry["size"] for entry in listing}
        # Object stores list the marker of a folder, made by a web console for instance, as part of that folder.
        return {path.rpartition("/")[2]: size for path, size in paths.items() if path != self.path(name)}

    def write(self, name: str, content: bytes) -> None:
        with self.create(name) as file:
            file.write(content)

    def write_new(self, name: str, content: bytes) -> None:
        """Raise FileExistsError if the file exists; of several writers at once, one succeeds."""
        self._filesystem.pipe_file(self.path(name), content, mode="create")

    @contextmanager
    def create(self, name: str) -> Iterator[BinaryIO]:
        if self.is_remote:
            upload = self._filesystem.open(self.path(name), "wb")
            try:
                yield upload
                upload.close()
            except BaseException:
                # Closing, even by the garbage collector, would publish what was written so far.
                with suppress(Exception):
                    upload.discard()
                upload.closed = True
                raise
            return
        target = Path(self.path(name))
        target.parent.mkdir(parents=True, exist_ok=True)
        partial = target.with_name(f"{PARTIAL}{uuid.uuid4().hex}")
        try:
            with partial.open("wb") as file:
                yield file
            _sync(partial)
            partial.replace(target)
            _sync(target.parent)
        finally:
            partial.unlink(missing_ok=True)

    @contextmanager
    def scratch(self) -> Iterator[Path]:
        """A temporary local folder from which `publish` is cheap."""
        with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=None if self.is_remote else self._root) as folder:
            yield Path(folder)

    def publish(self, source: Path, name: str, *, last: str) -> None:
        """Make the flat folder `source` the run's folder `name`. The file `last` is there only when all are."""
        if not self.is_remote:
            for path in source.iterdir():
                _sync(path)
            self.remove(name)
            source.rename(self.path(name))
            _sync(Path(self._root))
            return
        self.remove(f"{name}/{last}")
        self.remove(name)
        for path in sorted(source.iterdir(), key=lambda path: path.name == last):
            self._filesystem.put_file(str(path), self.path(f"{name}/{path.name}"))

    def download(self, name: str, target: Path) -> None:
        self._filesystem.get_file(self.path(name), str(target))

    def remove(self, name: str) -> None:
        """Remove a file, or a folder with all in it. Unlike fsspec's `rm`, this never reads the name as a glob."""
        with suppress(FileNotFoundError):
            if self.is_remote:
                for path in self._files_under(name):
                    self._filesystem.rm_file(path)
            elif (local := Path(self.path(name))).is_dir() and not local.is_symlink():
                shutil.rmtree(local)
            else:
                local.unlink()

    def move(self, name: str, other: "RunFolder") -> None:
        """Move a file or folder into another folder of the same store."""
        if not self.is_remote:
            Path(other.path()).mkdir(parents=True, exist_ok=True)
            shutil.move(self.path(name), other.path(name))
            return
        for path in self._files_under(name):
            self._filesystem.cp_file(path, other.path() + path.removeprefix(self._root))
        self.remove(name)

    def _files_under(self, name: str) -> list[str]:
        path = self.path(name)
        return [found for found in self._filesystem.find(path) if found == path or found.startswith(f"{path}/")]


def _sync(path: Path) -> None:
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    except OSError:
        # Some network filesystems cannot sync a folder. For a file, the failure may mean lost data.
        if not path.is_dir():
            raise
    finally:
        os.close(descriptor)
