"""Small notes in the local cache, which spare a later run some work or the network."""

import contextlib
import json
import uuid
from pathlib import Path
from typing import Any

from toolkit.storage import local_cache


def _path(topic: str, key: str) -> Path:
    return local_cache() / "sources-v1" / topic / f"{key}.json"


def remember(topic: str, key: str, value: object) -> None:
    """Write a note whole or not at all. A cache that is full or read-only goes without."""
    path = _path(topic, key)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{uuid.uuid4().hex}")
        draft.write_text(json.dumps(value))
        draft.replace(path)


def recall(topic: str, key: str) -> Any:
    """The value of a note, or None if there is none that can be read."""
    try:
        return json.loads(_path(topic, key).read_text())
    except (OSError, ValueError):
        return None
