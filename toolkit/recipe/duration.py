"""Lengths of time as people write them."""

import re
from typing import Annotated

from pydantic import AfterValidator

_UNITS = {
    spelling: seconds
    for seconds, spellings in {
        1: "s sec secs second seconds",
        60: "m min mins minute minutes",
        3600: "h hr hrs hour hours",
        86400: "d day days",
    }.items()
    for spelling in spellings.split()
}
_TERM = rf"(\d+(?:\.\d+)?) *({'|'.join(sorted(_UNITS, key=len, reverse=True))}) *"
_CLOCK = r"(?:(\d+)-)?(\d+):([0-5]\d):([0-5]\d)"


def seconds_in(duration: str) -> float:
    """Read `90s`, `15min`, `1h30min` or `03:30:00`. A bare number is refused, as its unit would be a guess."""
    text = duration.strip().lower()
    seconds = 0.0
    if clock := re.fullmatch(_CLOCK, text):
        seconds = sum(int(part or 0) * _UNITS[unit] for part, unit in zip(clock.groups(), "dhms", strict=True))
    elif re.fullmatch(f"(?:{_TERM})+", text):
        seconds = sum(float(amount) * _UNITS[unit] for amount, unit in re.findall(_TERM, text))
    if seconds <= 0:
        raise ValueError(f"{duration!r} is not a length of time, such as 90s, 15min, 1h30min or 03:30:00")
    return seconds


def _checked(duration: str) -> str:
    seconds_in(duration)
    return duration


Duration = Annotated[str, AfterValidator(_checked)]
