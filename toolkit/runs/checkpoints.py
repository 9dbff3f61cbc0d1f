"""The folders under `checkpoints/`: their manifests, and which of them are kept."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass

import xxhash
from pydantic import BaseModel

from toolkit.runs.folder import RunFolder
from toolkit.runs.record import FORMAT_VERSION, check_format

CHECKPOINTS = "checkpoints"
MANIFEST = "manifest.json"


class DamagedCheckpoint(Exception):
    """A checkpoint is not what its manifest says. The message says how."""


def checksum(content: bytes | memoryview) -> str:
    return xxhash.xxh3_128_hexdigest(content)


class StoredFile(BaseModel):
    size: int
    xxh128: str

    @classmethod
    def of(cls, content: bytes | memoryview) -> "StoredFile":
        return cls(size=len(content), xxh128=checksum(content))


class Manifest(BaseModel):
    format_version: int = FORMAT_VERSION
    step: int
    only_as_best: bool
    """Saved for its validation loss alone, so it goes as soon as a better step comes."""
    files: dict[str, StoredFile]


@dataclass(frozen=True)
class Checkpoint:
    folder: RunFolder
    step: int

    @property
    def name(self) -> str:
        return f"{CHECKPOINTS}/step-{self.step:08d}"

    def write(self, file: str, content: bytes | memoryview) -> StoredFile:
        piece = 32 << 20  # Storage clients copy what they are handed.
        with self.folder.create(f"{self.name}/{file}") as target:
            for start in range(0, len(content), piece):
                target.write(content[start : start + piece])
        return StoredFile.of(content)

    def commit(self, files: Mapping[str, StoredFile], *, only_as_best: bool) -> None:
        manifest = Manifest(step=self.step, only_as_best=only_as_best, files=dict(files))
        self.folder.write(f"{self.name}/{MANIFEST}", manifest.model_dump_json(indent=2).encode())

    def manifest(self) -> Manifest | None:
        """None if the save never completed. Otherwise every file is there, with its size."""
        content = self.folder.read(f"{self.name}/{MANIFEST}")
        if content is None:
            return None
        try:
            document = json.loads(content)
            check_format(document, f"{self.folder.location}/{self.name}")
            manifest = Manifest.model_validate(document)
        except ValueError as error:
            raise DamagedCheckpoint(f"{MANIFEST} cannot be read") from error
        if manifest.step != self.step:
            raise DamagedCheckpoint(f"{MANIFEST} is that of step {manifest.step}")
        sizes = self.folder.entries(self.name)
        for file, stored in manifest.files.items():
            if file not in sizes:
                raise DamagedCheckpoint(f"{file} is missing")
            if sizes[file] != stored.size:
                raise DamagedCheckpoint(f"{file} has {sizes[file]:,} bytes instead of {stored.size:,}")
        return manifest

    def read(self, file: str, manifest: Manifest) -> bytes:
        content = self.folder.read(f"{self.name}/{file}")
        if content is None or StoredFile.of(content) != manifest.files.get(file):
            raise DamagedCheckpoint(f"{file} does not match its checksum")
        return content

    def remove(self) -> None:
        # The manifest goes first, so that an interrupted removal leaves nothing that looks complete.
        self.folder.remove(f"{self.name}/{MANIFEST}")
        self.folder.remove(self.name)


def list_checkpoints(folder: RunFolder) -> list[Checkpoint]:
    """Every folder that is named like a checkpoint, complete or not, oldest first."""
    matches = (re.fullmatch(r"step-(\d{8}|[1-9]\d{8,})", name) for name in folder.entries(CHECKPOINTS))
    return [Checkpoint(folder, step) for step in sorted(int(match[1]) for match in matches if match)]


def complete_manifests(folder: RunFolder) -> list[Manifest]:
    manifests = []
    for checkpoint in list_checkpoints(folder):
        try:
            manifests.append(checkpoint.manifest())
        except DamagedCheckpoint:
            continue
    return [manifest for manifest in manifests if manifest]


@dataclass(frozen=True)
class Retention:
    newest: int | None
    every_steps: int | None

    def expired(self, manifests: list[Manifest], best_step: int | None) -> list[int]:
        """The steps to remove, given the complete checkpoints in order."""
        regular = [manifest.step for manifest in manifests if not manifest.only_as_best]
        kept = {manifests[-1].step, best_step, *(regular[-self.newest :] if self.newest else regular)}
        steps = (manifest.step for manifest in manifests if manifest.step not in kept)
        return [step for step in steps if not (self.every_steps and step % self.every_steps == 0)]
