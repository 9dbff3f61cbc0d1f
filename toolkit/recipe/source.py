"""One source of data."""

from pydantic import Field

from toolkit.recipe.section import Location, Section


class Source(Section):
    """Where examples come from. A plain string stands for `{path: ...}`."""

    path: Location
    """A file, folder, glob, range, URL, Hub data set, or `file.py:function`."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Which column plays which part, such as `{prompt: question, completion: answer}`."""
    weight: float | None = Field(None, gt=0)
    """This source's share of rows in a mixture, relative to the other weights."""
