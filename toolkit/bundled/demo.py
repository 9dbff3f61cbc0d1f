"""The demo's text, which every Python installation already has."""

from collections.abc import Iterator
from pydoc_data.topics import topics


def python_manual() -> Iterator[str]:
    """The pages of the language reference that `help()` shows, with their indentation and rules taken out."""
    for page in sorted(set(topics.values())):
        lines = (" ".join(line.split()) for line in page.splitlines())
        yield "\n".join(line for line in lines if any(map(str.isalnum, line)))
