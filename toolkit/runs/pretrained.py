"""Finding a model or tokenizer by name: a folder, a finished run or a Hub id."""

from pathlib import Path

from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download

from toolkit.errors import InputError

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]


def locate(name: str, place: str, revision: str | None = None, *, weights: bool = False) -> Path:
    """A local folder with the config and tokenizer of `name`, and with its weights if asked."""
    if Path(name).is_dir():
        return Path(name) / "model" if (Path(name) / "run.json").exists() else Path(name)
    try:
        patterns = [*_SMALL_FILES, "*.safetensors"] if weights else _SMALL_FILES
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))
    except (hub_errors.HfHubHTTPError, hub_errors.HFValidationError) as error:
        raise InputError(place, f"{name} is neither a folder nor on the Hub.", "Check the name.") from error
