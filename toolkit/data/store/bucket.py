"""The shared copy of the token cache, in S3 or GCS."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from toolkit.console import say, warn
from toolkit.data.hashing import digest
from toolkit.data.store.entry import MANIFEST, DamagedEntry, Entry, empty_folder, read_json, seal
from toolkit.errors import InputError
from toolkit.storage import open_filesystem, without_secrets


class Bucket:
    """Holds entries under their local names. It needs no lock: the manifest goes last, and every copy is verified."""

    def __init__(self, url: str, place: str) -> None:
        if not url.startswith(("s3://", "gs://")):
            raise InputError(place, f"{without_secrets(url)} cannot hold a cache.", "Use a folder, s3:// or gs://.")
        self._url = url
        self._place = place
        self._receipt = f"published-{digest(url)}"
        self._has_downloaded = False

    def is_known_to_hold(self, entry: Entry) -> bool:
        """Answered from a local receipt, so that a warm start needs no network."""
        return (entry.folder / self._receipt).exists()

    def holds(self, name: str) -> bool:
        filesystem, root = open_filesystem(self._url, self._place)
        with self._explaining_failures("read"):
            return filesystem.exists(f"{root}/{name}/{MANIFEST}")

    def check_writable(self) -> None:
        """Fail before hours of work whose result could not be published."""
        filesystem, root = open_filesystem(self._url, self._place)
        with self._explaining_failures("written"):
            filesystem.pipe_file(f"{root}/README", b"Prepared tokens. Anything here can be deleted and made again.\n")

    def upload(self, name: str, entry: Entry) -> None:
        filesystem, root = open_filesystem(self._url, self._place)
        with self._explaining_failures("written"):
            for file in (*entry.checksums, MANIFEST):
                filesystem.put_file(str(entry.folder / file), f"{root}/{name}/{file}")
        (entry.folder / self._receipt).touch()

    def download(self, name: str, folder: Path) -> Entry | None:
        """Copy an entry into `folder`. None means that the bucket has no whole one."""
        if not self.holds(name):
            return None
        if not self._has_downloaded:
            say(f"Copying prepared tokens from {without_secrets(self._url)}.")
            self._has_downloaded = True
        empty_folder(folder)
        try:
            manifest = read_json(self._copy(f"{name}/{MANIFEST}", folder / "incoming.json"))
            (folder / "incoming.json").unlink()
            if manifest is None or any(Path(file).name != file for file in manifest["files"]):
                raise DamagedEntry(MANIFEST)
            for file in manifest["files"]:
                self._copy(f"{name}/{file}", folder / file)
            (folder / self._receipt).touch()
            return seal(folder, manifest["files"], manifest["facts"])
        except DamagedEntry:
            warn(f"{without_secrets(self._url)}/{name} is damaged, so it is made again.")
            empty_folder(folder)
            return None

    def _copy(self, name: str, destination: Path) -> Path:
        filesystem, root = open_filesystem(self._url, self._place)
        with self._explaining_failures(f"copied to {destination.parent}"):
            try:
                filesystem.get_file(f"{root}/{name}", str(destination))
            except FileNotFoundError:
                raise DamagedEntry(name) from None
        return destination

    @contextmanager
    def _explaining_failures(self, verb: str) -> Iterator[None]:
        try:
            yield
        except DamagedEntry:
            raise
        # The storage clients' errors share no base class.
        except Exception as error:
            raise InputError(
                self._place,
                without_secrets(f"The token cache {self._url} cannot be {verb}: {str(error).rstrip('.')}."),
                "Check that the bucket exists, that this machine reaches it, and that your credentials allow it.",
            ) from error
