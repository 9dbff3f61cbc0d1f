"""One self-contained page that shows and compares runs."""

from collections.abc import Sequence
from pathlib import Path

from toolkit.errors import InputError
from toolkit.runs.access import reaching
from toolkit.runs.folder import RunFolder
from toolkit.runs.report.page import render
from toolkit.runs.report.summary import summarise_runs
from toolkit.storage import is_url

__all__ = ["write_report"]


def write_report(runs: Sequence[str], output: str) -> int:
    """Returns the page's size in bytes."""
    folder, name = _destination(output)
    # A sample may hold half of a surrogate pair, which UTF-8 cannot.
    page = render(summarise_runs([RunFolder(run, "RUN") for run in runs])).encode(errors="replace")
    with reaching(folder):
        folder.write(name, page)
    return len(page)


def _destination(output: str) -> tuple[RunFolder, str]:
    path = output if is_url(output) else str(Path(output).resolve())
    parent, _, name = path.rpartition("/")
    if output.endswith("/") or parent.endswith("/") or (not is_url(output) and Path(path).is_dir()):
        raise InputError("--output", f"{output} is a folder.", "Name a file, such as report.html.")
    if not is_url(output) and Path(path).exists() and not Path(path).is_file():
        raise InputError("--output", f"{output} is not a plain file.", "Name a file, such as report.html.")
    folder = RunFolder(parent or "/", "--output")
    with reaching(folder):
        if not name.lower().endswith((".html", ".htm")) and folder.entries().get(name):
            raise InputError("--output", f"{output} exists and is not a page.", "Give a name that ends in .html.")
    return folder, name
