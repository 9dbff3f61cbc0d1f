"""Describes the Python that runs it, and the paths that it is given.

Its text is handed to a site's interpreter, which may be old and may lack this package. So it keeps to Python 3.6 and
the standard library.
"""

import json
import os
import shutil
import sys
from pathlib import Path

MARK = "toolkit-answer: "
"""Begins the line with the answer, since profiles and libraries print too."""


def describe_path(path: str) -> dict:
    """The nearest thing on the way to `path` that exists. A bind keeps its identity, and a lookalike has another."""
    nearest = next(each for each in (Path(path), *Path(path).parents) if os.access(each, os.F_OK))
    facts = nearest.stat()
    return {"nearest": str(nearest), "identity": [facts.st_dev, facts.st_ino], "writable": os.access(nearest, os.W_OK)}


def installed_version(name: str) -> "str | None":
    try:
        from importlib.metadata import version

        return version(name)
    except ImportError:  # A package that is missing raises one too.
        return None


def main() -> None:
    question = json.load(sys.stdin)
    answer = {
        "python": list(sys.version_info[:3]),
        "toolkit": shutil.which("toolkit"),
        "variables": dict(os.environ),
        "versions": {name: installed_version(name) for name in question["packages"]},
        "paths": {path: describe_path(path) for path in question["paths"]},
    }
    print("\n" + MARK + json.dumps(answer))


if __name__ == "__main__":
    main()
