"""The `export` and `hub` sections."""

from typing import Literal

from pydantic import Field

from toolkit.recipe.section import Location, Section

WeightType = Literal["float32", "bfloat16"]


class ExportConfig(Section):
    """What becomes of the result when the run has finished."""

    merge: bool = False
    """Fold the LoRA adapter into its base model, so that `model/` is a whole model. The adapter moves to `adapter/`."""
    dtype: WeightType = "float32"
    """The type of the merged weights. `bfloat16` halves their size and rounds the adapter's changes."""
    copy_to: Location | None = None
    """A folder or URL on lasting storage that gets a copy of the result."""


class HubConfig(Section):
    """Where the result is pushed when the run has finished."""

    repo: str = Field(min_length=1)
    """The repository, such as `me/my-model`."""
    private: bool = True
    """Who may see the repository. One that exists already must agree."""
    base_model: str | None = Field(None, min_length=1)
    """The Hub id of the base model, where `model.name` is a copy of it in a folder."""
