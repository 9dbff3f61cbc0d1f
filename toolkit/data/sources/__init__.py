"""From a recipe's source to its records: `resolve` lists the parts, and `read` streams one of them."""

from toolkit.data.sources.parts import Part, ResolvedSource
from toolkit.data.sources.reading import read
from toolkit.data.sources.resolving import resolve
from toolkit.data.sources.stores.local import fingerprint_files

__all__ = ["Part", "ResolvedSource", "fingerprint_files", "read", "resolve"]
