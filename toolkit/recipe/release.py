"""The `export` and `hub` sections."""

from toolkit.recipe.section import Location, Section


class ExportConfig(Section):
    """What becomes of the result when the run has finished."""

    merge: bool = False
    """Fold the LoRA adapter into its base model, so that the result is a whole model."""
    copy_to: Location | None = None
    """A folder or URL on lasting storage that gets a copy of the result."""


class HubConfig(Section):
    """Where the result is pushed when the run has finished."""

    repo: str
    """The repository, such as `me/my-model`."""
    private: bool = True
    """Who may see a repository that the push creates."""
