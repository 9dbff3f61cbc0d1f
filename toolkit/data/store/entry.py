"""A folder of the cache: files, and a manifest with their checksums that is written last."""

import json
import os
import shutil
import uuid
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from toolkit.data.hashing import digest, hash_content

MANIFEST = "manifest.json"
_STAMPS = "verified.json"
# Files up to this size are hashed at every start. Larger ones are hashed again only once they were touched.
_ALWAYS_HASHED_BYTES = 1 << 16


class DamagedEntry(Exception):
    """The argument names the file that is not what the manifest says."""


@dataclass(frozen=True)
class Entry:
    """A complete folder. `facts` is what its maker wants remembered."""

    folder: Path
    checksums: Mapping[str, str]
    facts: Mapping[str, Any]


def write_json(path: Path, value: Any) -> None:
    """Write `value` atomically, with a checksum of its own."""
    unfinished = path.with_name(f".{path.name}.{uuid.uuid4().hex}")
    unfinished.write_text(json.dumps({**value, "checksum": digest(value)}, indent=1))
    unfinished.replace(path)


def read_json(path: Path) -> dict[str, Any] | None:
    """What `write_json` wrote, or None if the file is missing or altered."""
    try:
        value = json.loads(path.read_bytes())
    except (FileNotFoundError, ValueError):
        return None
    if not isinstance(value, dict):
        return None
    checksum = value.pop("checksum", None)
    return value if checksum == digest(value) else None


def empty_folder(folder: Path) -> None:
    """Files are unlinked and never overwritten, so a process that has them mapped keeps what it had."""
    (folder / MANIFEST).unlink(missing_ok=True)
    shutil.rmtree(folder, ignore_errors=True)
    folder.mkdir(parents=True, exist_ok=True)


def seal(folder: Path, checksums: Mapping[str, str], facts: Mapping[str, Any]) -> Entry:
    """Declare `folder` complete. Its files are read back, to be sure that they hold what was written."""
    _verify(folder, checksums)
    write_json(folder / MANIFEST, {"files": checksums, "facts": facts})
    return Entry(folder, checksums, facts)


def open_entry(folder: Path) -> Entry | None:
    """The entry in `folder`, or None if it was never completed."""
    if not (folder / MANIFEST).exists():
        return None
    manifest = read_json(folder / MANIFEST)
    if manifest is None:
        raise DamagedEntry(folder / MANIFEST)
    _verify(folder, manifest["files"])
    return Entry(folder, manifest["files"], manifest["facts"])


def _verify(folder: Path, checksums: Mapping[str, str]) -> None:
    known = read_json(folder / _STAMPS) or {}
    stamps = {}
    for name, checksum in checksums.items():
        path = folder / name
        try:
            status = path.stat()
            # Unlike the modification time, the change time cannot be set back.
            stamp = [checksum, status.st_size, status.st_mtime_ns, status.st_ctime_ns]
            if known.get(name) != stamp and hash_content(path.open("rb")).hexdigest() != checksum:
                raise DamagedEntry(path)
        except FileNotFoundError:
            raise DamagedEntry(path) from None
        if status.st_size > _ALWAYS_HASHED_BYTES:
            stamps[name] = stamp
    if stamps != known:
        # A read-only cache still serves; it is only hashed at every start.
        with suppress(OSError):
            for name in stamps:
                # A stamp must not outlive its data in a power cut.
                with (folder / name).open("rb") as file:
                    os.fsync(file)
            write_json(folder / _STAMPS, stamps)
