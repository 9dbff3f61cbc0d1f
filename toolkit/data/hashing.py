"""Names for values and for the content of files. Run folders and caches store them, so they never change."""

import hashlib
import io
import json

import xxhash


def digest(value: object) -> str:
    """A name for any JSON value."""
    return xxhash.xxh3_128_hexdigest(json.dumps(value, sort_keys=True).encode())


def hash_content(stream: io.BufferedReader) -> xxhash.xxh3_128:
    """Reads `stream` to its end and closes it. The hash can be continued."""
    with stream:
        return hashlib.file_digest(stream, xxhash.xxh3_128)
