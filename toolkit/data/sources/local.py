"""Local files, identified by their content so that moved data keeps its prepared tokens."""

import contextlib
import hashlib
import os
import time
import uuid
from pathlib import Path

import xxhash

from toolkit.data.sources.parts import File, digest
from toolkit.errors import InputError
from toolkit.storage import local_cache

# Below this size, hashing again is as quick as looking the hash up.
REMEMBER_FROM_BYTES = 1 << 20
# File times can be this coarse, so a younger file could be rewritten without any change to them.
SETTLED_AFTER_SECONDS = 2.0


def remember(path: Path, text: str) -> None:
    """Write a note for later runs, whole or not at all. A cache that is full or read-only goes without."""
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}")
        draft.write_text(text, encoding="utf-8")
        draft.replace(path)


def describe(location: str, place: str) -> File:
    path = Path(location)
    try:
        status = path.stat()
        return File(location, status.st_size, _content_hash(path, status))
    except OSError as error:
        cause = f"{location} cannot be read: {error.strerror}."
        raise InputError(place, cause, "Check that the file is there and that you may read it.") from None


def _content_hash(path: Path, status: os.stat_result) -> str:
    if status.st_size < REMEMBER_FROM_BYTES or time.time() - status.st_ctime < SETTLED_AFTER_SECONDS:
        return _hash(path)
    # No device number, since the nodes of a cluster number one shared filesystem differently.
    key = digest(str(path.resolve()), status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns)
    note = local_cache() / "file-hashes" / key
    with contextlib.suppress(OSError):
        if remembered := note.read_text(encoding="utf-8"):
            return remembered
    content_hash = _hash(path)
    remember(note, content_hash)
    return content_hash


def _hash(path: Path) -> str:
    with path.open("rb") as stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128).hexdigest()  # type: ignore[arg-type]
