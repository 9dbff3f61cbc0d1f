"""What resolving a source finds. All of it is picklable, so that other processes can do the reading."""

from dataclasses import asdict, dataclass, field
from typing import Literal

from toolkit.data.hashing import digest
from toolkit.recipe.source import FileFormat, Source
from toolkit.storage import without_secrets

# Raise this when a reader starts to give other records for the same bytes, so that no old tokens are reused.
READER_VERSION = 1


@dataclass(frozen=True)
class File:
    """A local or remote file. `version` changes whenever its content does."""

    location: str
    size_bytes: int | None
    version: str


@dataclass(frozen=True)
class Reading:
    """Everything besides a part's content that decides which records it gives."""

    format: FileFormat | Literal["function"]
    encoding: str | None = None
    delimiter: str | None = None
    dtype: str | None = None
    header_names: tuple[str, ...] = ()
    """Columns that the recipe names, by which a table's header is told from a title."""


@dataclass(frozen=True)
class Part:
    """One file or one function: the unit of parallel, resumable work."""

    location: str = field(repr=False)  # A signed URL holds a key.
    size_bytes: int | None
    version: str
    reading: Reading

    @property
    def label(self) -> str:
        return without_secrets(self.location)

    @property
    def fingerprint(self) -> str:
        """Covers the content and how it is read, and not where it lies."""
        return digest([READER_VERSION, self.version, asdict(self.reading)])


@dataclass(frozen=True)
class ResolvedSource:
    """A source with its parts in a stable order. `place` is its recipe key, such as `data.train[0]`."""

    source: Source
    place: str
    parts: tuple[Part, ...]

    @property
    def fingerprint(self) -> str:
        """Covers the parts, their order and `columns`. A weight changes no example, so it is left out."""
        return digest([[part.fingerprint for part in self.parts], self.source.columns])
