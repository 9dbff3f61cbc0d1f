"""Finding a model or tokenizer by name: a folder, a finished run or a Hub id."""

import tempfile
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from huggingface_hub import errors as hub_errors
from huggingface_hub import snapshot_download
from huggingface_hub.utils import disable_progress_bars

from toolkit.console import console
from toolkit.errors import InputError
from toolkit.runs.access import reaching
from toolkit.runs.checkpoints import checksum
from toolkit.runs.folder import PARTIAL, RunFolder
from toolkit.runs.patience import describe
from toolkit.runs.record import MODEL, RECORD
from toolkit.runs.status import require_record
from toolkit.storage import is_url, local_cache

_SMALL_FILES = ["*.json", "*.jinja", "*.txt", "*.model", "*.tiktoken"]
# In order of preference. Repositories often hold the same weights in several formats.
_WEIGHT_FILES = ["model*.safetensors", "adapter_model.safetensors", "pytorch_model*.bin"]


def locate(name: str, place: str, revision: str | None = None, *, weights: bool = False) -> Path:
    """A local folder with the config and tokenizer of `name`, and with its weights if asked."""
    if not _is_on_hub(name):
        if revision is not None:
            raise InputError(place, f"{name} is not on the Hub, so it has no revisions.", "Remove `revision`.")
        is_run = is_url(name) or (Path(name) / RECORD).exists()
        folder = _result_of(RunFolder(name, place)) if is_run else Path(name)
        if not folder.is_dir():
            raise InputError(place, f"{name} is a file.", "Give the folder that holds it.")
    else:
        folder = _download(name, place, revision, _SMALL_FILES)
        for pattern in _WEIGHT_FILES if weights else ():
            if weight_files(_download(name, place, revision, [pattern])):
                break
    if weights and not weight_files(folder):
        raise _no_weights(name, place)
    return folder


def require_weights(name: str, place: str, revision: str | None = None) -> None:
    """Make sure that `locate` will find weights and be allowed to read them, without downloading any."""
    if weight_files(locate(name, place, revision)):
        return
    if _is_on_hub(name):
        with _explaining_hub(name, place, revision), suppress(hub_errors.DryRunError):  # It needs the network.
            if snapshot_download(name, revision=revision, allow_patterns=_WEIGHT_FILES, dry_run=True):
                return
    raise _no_weights(name, place)


def weight_files(folder: Path) -> list[Path]:
    return next(filter(None, (sorted(folder.glob(pattern)) for pattern in _WEIGHT_FILES)), [])


def _is_on_hub(name: str) -> bool:
    return not is_url(name) and not Path(name).exists()


def _no_weights(name: str, place: str) -> InputError:
    return InputError(
        place,
        f"no weights were found for {name}.",
        "Name a model in transformers' format. For a node without a network, run `toolkit prepare` beforehand.",
    )


def _result_of(run: RunFolder) -> Path:
    with reaching(run):
        record = require_record(run)
        if record.state != "finished":
            raise InputError(
                run.place,
                f"{run.location} has no model yet: it is at step {record.step:,} of {record.max_steps:,}.",
                "Finish it with the command that started it.",
            )
        if not run.is_remote:
            return Path(run.path(MODEL))
        copy = local_cache() / "runs" / checksum(record.model_dump_json().encode())
        if not copy.exists():
            copy.parent.mkdir(parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(prefix=PARTIAL, dir=copy.parent) as scratch:
                (partial := Path(scratch) / MODEL).mkdir()
                for file in run.entries(MODEL):
                    run.download(f"{MODEL}/{file}", partial / file)
                with suppress(OSError):  # Another process was first.
                    partial.rename(copy)
        return copy


def _download(name: str, place: str, revision: str | None, patterns: list[str]) -> Path:
    with _explaining_hub(name, place, revision):
        return Path(snapshot_download(name, revision=revision, allow_patterns=patterns, ignore_patterns="*/*"))


@contextmanager
def _explaining_hub(name: str, place: str, revision: str | None) -> Iterator[None]:
    if not console.is_terminal:
        disable_progress_bars()
    try:
        yield
    except hub_errors.GatedRepoError as error:
        raise InputError(
            place,
            f"{name} is gated, and this machine's Hub account has no access to it.",
            f"Accept its terms at https://huggingface.co/{name}, then run `hf auth login` or set HF_TOKEN.",
        ) from error
    except hub_errors.RevisionNotFoundError as error:
        raise InputError(place, f"{name} has no revision {revision}.", "Give a branch, tag or commit.") from error
    except hub_errors.HFValidationError as error:
        raise InputError(place, f"the folder {name} does not exist.", "Give a folder, a run or a Hub id.") from error
    except (hub_errors.HfHubHTTPError, hub_errors.LocalEntryNotFoundError) as error:
        response = getattr(error, "response", None) or getattr(error.__cause__, "response", None)
        if response is not None and response.status_code in (401, 403, 404):
            raise InputError(
                place,
                f"{name} is not a folder here, and the Hub has no such model that you may read.",
                "Check the name. For a private or gated model, run `hf auth login` or set HF_TOKEN.",
            ) from error
        raise InputError(
            place,
            f"{name} is not a folder or a downloaded model, and the Hub cannot be reached: "
            + describe(error.__cause__ or error),
            "Check the name, and run `toolkit prepare` where there is a network.",
        ) from error
