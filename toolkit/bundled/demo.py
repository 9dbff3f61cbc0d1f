"""The demo's text, which every Python installation already has."""

from collections.abc import Iterator
from pydoc_data.topics import topics


def python_manual() -> Iterator[str]:
    """The language reference that `help()` shows, as one document without indentation, rules or repeated lines."""
    lines = (" ".join(line.split()) for name in sorted(topics) for line in topics[name].splitlines())
    # Some topics quote others whole, which would put validation text into training.
    yield "\n".join(dict.fromkeys(line for line in lines if any(map(str.isalnum, line))))
