"""Ranges such as `{1..128}` in a path, and the order of the files that a path stands for."""

import math
import re
from itertools import product

from toolkit.errors import InputError

MAX_NAMES = 1_000_000

_BRACES = re.compile(r"\{(\d{1,18}\.\.\d{1,18}|[^{}]*,[^{}]*)\}")


def is_glob(path: str) -> bool:
    return any(character in path for character in "*?[")


def expand_braces(path: str, place: str) -> list[str]:
    """The names that `{1..3}`, `{01..03}` and `{a,b}` stand for, as in a shell."""
    pieces = _BRACES.split(path)
    choices = [_choices(piece, place) if index % 2 else [piece] for index, piece in enumerate(pieces)]
    _check_count(math.prod(map(len, choices)), place)
    return ["".join(choice) for choice in product(*choices)]


def _choices(braced: str, place: str) -> list[str]:
    if "," in braced:
        return braced.split(",")
    ends = braced.split("..")
    low, high = sorted(map(int, ends))
    _check_count(high - low + 1, place)
    padded = any(len(end) > 1 and end.startswith("0") for end in ends)
    width = max(map(len, ends)) if padded else 1
    return [f"{number:0{width}}" for number in range(low, high + 1)]


def _check_count(count: int, place: str) -> None:
    if count > MAX_NAMES:
        raise InputError(place, f"The path stands for more than {MAX_NAMES:,} files.", "Correct its range.")


def natural_order(path: str) -> tuple[list[str | int], str]:
    """A sort key that puts `2` before `10`, whatever the locale and the order of a listing."""
    return [int(piece) if index % 2 else piece for index, piece in enumerate(re.split("([0-9]+)", path))], path
