"""The kinds of value that only a site profile has: SLURM's times, and text whose variables expand in the job."""

import math
import re
from string import Template
from typing import Annotated

from pydantic import AfterValidator, StringConstraints

from toolkit.storage import without_secrets

_UNLIMITED = ("-1", "infinite", "unlimited")
# By the number of parts: without days, one or two parts start with the minutes.
_UNITS = {1: (60,), 2: (60, 1), 3: (3600, 60, 1)}


def slurm_seconds(time: str) -> int | None:
    """A time limit as sbatch reads it, which is in whole minutes. None for no limit."""
    if time.lower() in _UNLIMITED:
        return None
    match = re.fullmatch(r"(?:([0-9]{1,6})-)?([0-9]{1,9}(?::[0-9]{1,9}){0,2})", time)
    if match is None:
        raise ValueError(f"`{time}` is not a time of SLURM's, such as 30 (minutes), 03:30:00 or 14-0 (days)")
    parts = [int(part) for part in match[2].split(":")]
    units = _UNITS[3 if match[1] else len(parts)]
    seconds = int(match[1] or 0) * 86400 + sum(part * unit for part, unit in zip(parts, units, strict=False))
    return math.ceil(seconds / 60) * 60 or None


def variables_in(text: str) -> list[str]:
    return Template(text).get_identifiers()


def _checked_time(time: str) -> str:
    slurm_seconds(time)
    return time


def _checked_text(text: str) -> str:
    if "\0" in text:
        raise ValueError("It holds a NUL character")
    if not Template(text).is_valid():
        raise ValueError("A `$` here starts no variable: write `$NAME`, `${NAME}`, or `$$` for a dollar sign")
    if without_secrets(text) != text:
        raise ValueError("This address may hold a secret, which would be written to the script: use a `$VARIABLE`")
    return text


SlurmTime = Annotated[str, AfterValidator(_checked_time)]
JobText = Annotated[str, AfterValidator(_checked_text)]
"""`$VAR` and `~` stay as they are written, and expand where the job runs."""
JobPath = Annotated[str, StringConstraints(min_length=1), AfterValidator(_checked_text)]
