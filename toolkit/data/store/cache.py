"""The token cache: entries in a local folder, which a bucket may stand behind."""

import errno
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

# Raise this when an entry's files change, or when the same records start to give other tokens or masks.
STORE_VERSION = 1
_FOLDER = f"tokens-v{STORE_VERSION}"
_NO_ROOM = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)


class Cache:
    """Entries by name. A name covers all that the content depends on, so an entry is never stale."""

    def __init__(self, root: Path, bucket: Bucket | None, place: str) -> None:
        self._root = root
        self.bucket = bucket
        self._place = place

    @classmethod
    def at(cls, configured: str | None) -> "Cache":
        """`configured` is the recipe's `data.cache`."""
        location = configured or os.environ.get("TOOLKIT_CACHE", "")
        place = "data.cache" if configured else "$TOOLKIT_CACHE"
        bucket = Bucket(f"{location.rstrip('/')}/{_FOLDER}", place) if is_url(location) else None
        folder = Path(configured) if configured and not bucket else local_cache()
        return cls(folder.absolute() / _FOLDER, bucket, place)

    def without_bucket(self) -> "Cache":
        return Cache(self._root, None, self._place)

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
            if error.errno in _NO_ROOM:
                raise RunError(
                    self._place,
                    f"The token cache in {self._root.parent} has no room: {error.strerror}.",
                    "Free some space and run again, which continues the work, or move the cache with data.cache.",
                ) from error
            if not (error.filename and self._holds(Path(error.filename))):
                raise
            raise InputError(
                self._place,
                f"The token cache in {self._root.parent} cannot be used: {error.strerror}.",
                "Point data.cache or $TOOLKIT_CACHE at a folder that you can write to.",
            ) from error

    def _holds(self, path: Path) -> bool:
        return path.is_relative_to(self._root) or self._root.is_relative_to(path)

    def _lock(self, name: str) -> BaseFileLock:
        path = self._root / f"{name}.lock"
        path.parent.mkdir(parents=True, exist_ok=True)
        return FileLock(path)
