"""safetensors makes its files readable by their owner alone, whatever the umask."""

import shutil
from contextlib import suppress
from pathlib import Path


def share_weights_like(file: Path) -> None:
    """Whoever may read `file` may read the weights beside it."""
    for weights in file.parent.glob("*.safetensors"):
        with suppress(OSError):  # Some network filesystems have no modes.
            shutil.copymode(file, weights)
