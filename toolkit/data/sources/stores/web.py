"""Files on a web server.

fsspec's HTTP filesystem does not do here: it reports a refusal and a lost network alike as a missing file,
and takes the `?` of a signed URL for a glob.
"""

import io
from urllib.parse import urlsplit

import requests

from toolkit.data.hashing import digest, hash_content
from toolkit.data.sources.parts import File
from toolkit.data.sources.stores.base import ANSWER_WITHIN_SECONDS, CHUNK, Kind, RemoteFile, explained
from toolkit.errors import InputError
from toolkit.storage import without_secrets

_STALLED_AFTER_SECONDS = 120


class WebStore:
    def __init__(self, place: str) -> None:
        self._place = place

    def kind(self, location: str) -> Kind | None:
        return None if "*" in location.partition("?")[0] else "file"

    def glob(self, pattern: str) -> list[str]:
        cause = f"A web server cannot list the files that match {without_secrets(pattern)}."
        raise InputError(self._place, cause, "Name them with a range, such as train.{1..128}.jsonl.gz.")

    walk = glob

    def describe(self, location: str) -> File:
        # Not HEAD, for which a signed URL is not valid.
        with self._get(location, ANSWER_WITHIN_SECONDS) as response:
            length = response.headers.get("Content-Length", "")
            size = int(length) if length.isdecimal() else None
            if tag := response.headers.get("ETag"):
                # A tag only tells versions of one address apart. Signing again changes the query, so that is left out.
                address = urlsplit(location)
                return File(location, size, digest([address.hostname, address.path, tag, size]))
        return File(location, size, hash_content(self.open(location)).hexdigest())

    def open(self, location: str) -> io.BufferedReader:
        body = self._get(location, _STALLED_AFTER_SECONDS).raw
        body.decode_content = True
        return io.BufferedReader(RemoteFile(body, location), CHUNK)

    def _get(self, location: str, patience: float) -> requests.Response:
        with explained(location, self._place):
            timeouts = (ANSWER_WITHIN_SECONDS, patience)
            response = requests.get(location, headers={"Accept-Encoding": "identity"}, stream=True, timeout=timeouts)
            response.raise_for_status()
        if response.headers.get("Content-Type", "").startswith("text/html"):
            cause = f"{without_secrets(location)} is a web page, such as a preview or a login form."
            raise InputError(self._place, cause, "Use the address of the raw file.")
        return response
