"""One source of data."""

from typing import Literal

from pydantic import Field

from toolkit.recipe.section import Location, Section

FileFormat = Literal["text", "json", "jsonl", "csv", "tsv", "parquet", "arrow", "bin"]


class Source(Section):
    """Where examples come from. A plain string stands for `{path: ...}`."""

    path: Location
    """A file, folder, glob, range, URL, Hub data set, or `file.py:function`."""
    name: str | None = Field(None, min_length=1)
    """The configuration of a data set that has several, such as `wikitext-103-v1`."""
    split: str | None = Field(None, min_length=1)
    """The split of a data set. The default is its only one, else `train` to train and `validation` to evaluate."""
    revision: str | None = Field(None, min_length=1)
    """The branch, tag or commit of a Hub data set."""
    columns: dict[str, str] = Field(default_factory=dict)
    """Which column plays which part, such as `{prompt: question, completion: answer}`."""
    weight: float | None = Field(None, gt=0)
    """This source's share of rows in a mixture, relative to the other weights."""
    format: FileFormat | None = None
    """The format of the files, where their names do not show it."""
    encoding: str | None = Field(None, min_length=1)
    """The encoding of files that are neither UTF-8 nor marked by a byte-order mark, such as `cp1252`."""
    delimiter: str | None = Field(None, min_length=1, max_length=1)
    """The character between the cells of a CSV or TSV file, where the header does not show it."""
    dtype: Literal["uint16", "uint32"] | None = None
    """The type of the token ids in a `.bin` file. The default is `uint16`, as nanoGPT writes them."""
