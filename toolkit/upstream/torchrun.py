"""torchrun's error files. Its own way to write one, `@record`, would put a traceback there instead of our message."""

import json
import os
import time
from contextlib import suppress
from pathlib import Path


def _error_file() -> Path | None:
    """torchrun names one for each worker: `attempt_N/RANK/error.json`."""
    path = Path(os.environ.get("TORCHELASTIC_ERROR_FILE", ""))
    return path if path.parent.parent.name.startswith("attempt_") else None


def attempt_folder() -> Path | None:
    """A folder that the workers of this attempt on this node share, and no others."""
    path = _error_file()
    return path.parent.parent if path else None


def tell_torchrun(cause: str) -> None:
    """Its own report, which comes last, then ends with the cause."""
    if path := _error_file():
        details = {"py_callstack": cause, "timestamp": str(int(time.time()))}
        with suppress(OSError):
            path.write_text(json.dumps({"message": {"message": cause, "extraInfo": details}}))
