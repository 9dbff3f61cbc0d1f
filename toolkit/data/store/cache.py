"""The token cache: entries in a local folder, which a bucket may stand behind."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from filelock import BaseFileLock, FileLock, Timeout

from toolkit.console import say, warn
from toolkit.data.store.bucket import Bucket
from toolkit.data.store.entry import DamagedEntry, Entry, empty_folder, open_entry
from toolkit.errors import InputError, RunError
from toolkit.storage import is_url, local_cache

# Names the files of an entry and what goes into them. Entries of another version are ignored.
STORE_VERSION = 1
_FOLDER = f"tokens-v{STORE_VERSION}"


class Cache:
    """Entries by name. A name covers all that the content depends on, so an entry is never stale."""

    def __init__(self, configured: str | None) -> None:
        """`configured` is the recipe's `data.cache`."""
        location = configured or os.environ.get("TOOLKIT_CACHE", "")
        self._place = "data.cache" if configured else "$TOOLKIT_CACHE"
        self.bucket = Bucket(f"{location.rstrip('/')}/{_FOLDER}", self._place) if is_url(location) else None
        root = Path(configured) if configured and not self.bucket else local_cache()
        self._root = root.absolute() / _FOLDER

    def folder(self, name: str) -> Path:
        return self._root / name

    def find(self, name: str) -> Entry | None:
        """The entry, if it is whole and needs nothing more. This takes no lock and no network."""
        with suppress(DamagedEntry):
            entry = open_entry(self.folder(name))
            if entry and (self.bucket is None or self.bucket.is_known_to_hold(entry)):
                return entry
        return None

    def try_lock(self, name: str) -> BaseFileLock | None:
        """The held lock of an entry, or None if another process has it."""
        lock = self._lock(name)
        try:
            lock.acquire(blocking=False)
        except Timeout:
            return None
        return lock

    def wait_for_lock(self, name: str, work: str) -> BaseFileLock:
        if lock := self.try_lock(name):
            return lock
        say(f"Waiting for another process, which is {work}.")
        lock = self._lock(name)
        lock.acquire(poll_interval=0.2)
        return lock

    def recover(self, name: str) -> Entry | None:
        """With the lock held: the entry, if another process made it meanwhile, here or in the bucket."""
        folder = self.folder(name)
        try:
            entry = open_entry(folder)
        except DamagedEntry as damage:
            warn(f"{damage} is damaged, so it is made again.")
            empty_folder(folder)
            entry = None
        if self.bucket is None:
            return entry
        if entry is None:
            return self.bucket.download(name, folder)
        if not self.bucket.is_known_to_hold(entry):
            self.publish(name, entry)
        return entry

    def publish(self, name: str, entry: Entry) -> None:
        if self.bucket:
            self.bucket.upload(name, entry)

    @contextmanager
    def explaining_failures(self) -> Iterator[None]:
        """Turn a full, forbidden or unreliable disk into a message."""
        try:
            yield
        except DamagedEntry as damage:
            raise RunError(
                self._place,
                f"{damage} does not hold what was just written to it.",
                "Run again. If nodes share this folder, its filesystem must support locks between them.",
            ) from None
        except OSError as error:
            # Failed writes name no file.
            if error.filename and not self._holds(Path(error.filename)):
                raise
            raise InputError(
                self._place,
                f"The token cache in {self._root.parent} cannot be used: {error.strerror or error}.",
                "Point data.cache or $TOOLKIT_CACHE at a folder that you can write to and that has room.",
            ) from error

    def _holds(self, path: Path) -> bool:
        return path.is_relative_to(self._root) or self._root.is_relative_to(path)

    def _lock(self, name: str) -> BaseFileLock:
        path = self._root / f"{name}.lock"
        path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(path)
