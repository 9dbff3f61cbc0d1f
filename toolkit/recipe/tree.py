"""Settings as the user wrote them: plain values that remember where they came from."""

import re
from dataclasses import dataclass, replace
from typing import Any

from toolkit.errors import Problem

Key = tuple[str | int, ...]

_KEY = re.compile(r"[^.\[\]\s]+(\.[^.\[\]\s]+|\[\d+\])*")


@dataclass(frozen=True)
class Node:
    """A scalar, a list of nodes or a dict of nodes."""

    value: Any
    place: str
    """`file:line`, or an override as typed."""
    layer: int = 0
    """Counts up from the first file in a chain of `extends`. All overrides share the last layer."""
    text: str | None = None
    """An unquoted scalar as typed."""
    spelling: str | None = None
    """The name of its key as typed, where that was an alias."""
    dotted: bool = False
    """A mapping that exists only because the key of an override passes through it."""
    patches: int | str | None = None
    """Set on a list of one item that is to merge into an inherited item: its index, or `ONLY_ITEM`."""
    replaces: bool = False
    """A mapping that was written as a scalar, and so does not merge."""

    def plain(self) -> Any:
        if isinstance(self.value, dict):
            return {name: child.plain() for name, child in self.value.items()}
        if isinstance(self.value, list):
            return [child.plain() for child in self.value]
        return self.value

    def find(self, key: Key) -> "Node | None":
        node = self
        for part in key:
            children = dict(enumerate(node.value)) if isinstance(node.value, list) else node.value
            if not isinstance(children, dict) or part not in children:
                return None
            node = children[part]
        return node

    def get(self, dotted_key: str) -> Any:
        """The plain value at a key, or None."""
        node = self.find(split_key(dotted_key))
        return None if node is None else node.plain()

    def with_child(self, key: Key, child: "Node | None") -> "Node":
        """A copy in which `key`, whose mapping exists, is set to `child`, or removed for None."""
        name, *rest = key
        child = self.value[name].with_child(tuple(rest), child) if rest else child
        return replace(self, value={k: v for k, v in {**self.value, name: child}.items() if v is not None})

    def place_of(self, key: Key) -> str:
        """This node's place together with its key, which an override may show already."""
        name = join_key((*key[:-1], self.spelling) if self.spelling else key)
        return self.place if self.place.startswith((f"{name}=", f"{name}.")) or not key else f"{self.place}: {name}"

    def locate(self, key: Key) -> str:
        """The place of a key below this root; of the section around it where the key is not stated."""
        if node := self.find(key):
            return node.place_of(key)
        for length in reversed(range(1, len(key))):
            if (node := self.find(key[:length])) and not node.dotted:
                return f"{node.place}: {join_key(key)}"
        return join_key(key)


ONLY_ITEM = "only"


class Findings:
    """The problems found so far, so that the user learns of all of them at once."""

    def __init__(self) -> None:
        self.problems: list[Problem] = []
        self._doubted: list[Key] = []

    def add(self, place: str, cause: str, remedy: str, doubts: Key | None = None) -> None:
        """Record a problem. `doubts` is the key whose value cannot be trusted because of it."""
        self.problems.append(Problem(place, cause, remedy))
        if doubts is not None:
            self._doubted.append(doubts)

    def in_doubt(self, key: Key) -> bool:
        """Whether a complaint about `key` could be a mere consequence of an earlier problem."""
        return any(key[: len(other)] == other[: len(key)] for other in self._doubted)


def split_key(text: str) -> Key:
    """`data.train[0].path` as its parts; empty for a text that is no key."""
    if not _KEY.fullmatch(text):
        return ()
    return tuple(int(index) if index else name for name, index in re.findall(r"([^.\[\]]+)|\[(\d{1,9})\]", text))


def join_key(key: Key) -> str:
    return "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in key).removeprefix(".")
