"""JSON parsing in which a number remembers how it was typed: `str()` of `1.10` is "1.10"."""

import json
from typing import Any, Self


class TypedFloat(float):
    text: str

    def __new__(cls, text: str) -> Self:
        number = super().__new__(cls, text)
        number.text = text
        return number

    def __getnewargs__(self) -> tuple[str]:  # type: ignore[override]
        return (self.text,)

    def __str__(self) -> str:
        return self.text


class NegativeZero(int):
    """The one integer that JSON can spell in another way than Python does."""

    def __str__(self) -> str:
        return "-0"


def _integer(text: str) -> int:
    return NegativeZero() if text == "-0" else int(text)


class RepeatedKeyError(ValueError):
    def __init__(self, key: str) -> None:
        super().__init__(f"The key {key!r:.60} appears twice in one object")


def _object(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    members = dict(pairs)
    if len(members) < len(pairs):
        seen = set()
        for key, _ in pairs:
            if key in seen:
                raise RepeatedKeyError(key)
            seen.add(key)
    return members


def typed_decoder() -> json.JSONDecoder:
    return json.JSONDecoder(
        parse_float=TypedFloat, parse_constant=TypedFloat, parse_int=_integer, object_pairs_hook=_object
    )
