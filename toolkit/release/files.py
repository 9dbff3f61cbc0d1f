"""The files of a model folder on this machine."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path, PurePosixPath

from toolkit.errors import RunError
from toolkit.runs.patience import describe

Files = dict[str, Path]
"""Where each file is now, by its name in the model folder."""


def local_files(folder: Path) -> Files:
    return {path.relative_to(folder).as_posix(): path for path in sorted(folder.rglob("*")) if path.is_file()}


def is_inside(name: str) -> bool:
    """Whether a name that was read from a file stays within its folder."""
    path = PurePosixPath(name)
    return bool(path.parts) and not path.is_absolute() and ".." not in path.parts


@contextmanager
def explaining_lack_of_room(place: str, *, is_temporary: bool) -> Iterator[None]:
    try:
        yield
    except Exception as error:
        # safetensors and tokenizers pass the system's errors on as text.
        if not isinstance(error, OSError) and "os error" not in str(error):
            raise
        room = "in the temporary folder, or set TMPDIR to another" if is_temporary else "on its disk"
        raise RunError(
            place,
            f"the model could not be written: {describe(error)}",
            f"The training is saved. Make room for the model {room}, and run the same command again.",
        ) from error
