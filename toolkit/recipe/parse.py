"""YAML 1.2 text as a tree of nodes.

The tree is built from the parser's events, so that limits apply before anything large or deep exists.
"""

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

from ruamel.yaml import YAML, events
from ruamel.yaml.error import MarkedYAMLError
from ruamel.yaml.reader import ReaderError

from toolkit.errors import InputError
from toolkit.recipe.tree import Findings, Node

_MAX_DEPTH = 32
# In characters, with every alias written out.
_MAX_SIZE = 2_500_000
_SIZE_OF_A_NODE = 50

_STANDARD_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "int", "float", "bool", "null", "map", "seq")}
_DIGITS = r"[0-9]+(?:_[0-9]+)*"
# The core schema of YAML 1.2, plus `10_000`. It has no dates, so these stay text.
_SCALARS: tuple[tuple[str, Callable[[str], Any]], ...] = (
    (r"|~|null|Null|NULL", lambda _: None),
    (r"true|True|TRUE|false|False|FALSE", lambda text: text.lower() == "true"),
    (rf"[-+]?{_DIGITS}", int),
    (r"0x[0-9a-fA-F]+|0o[0-7]+", lambda text: int(text, 0)),
    (rf"[-+]?(\.{_DIGITS}|{_DIGITS}(\.({_DIGITS})?)?)([eE][-+]?[0-9]+)?", float),
    (r"[-+]?\.(inf|Inf|INF)|\.(nan|NaN|NAN)", lambda text: float(text.replace(".", ""))),
)
_LONGEST_NUMBER = 100


def unquoted_value(text: str) -> Any:
    """What a scalar without quotes means."""
    if len(text) <= _LONGEST_NUMBER:
        for pattern, convert in _SCALARS:
            if re.fullmatch(pattern, text):
                return convert(text)
    return text


def parse_yaml(text: str, place_of_line: Callable[[int], str], findings: Findings) -> Node:
    """The one document in `text`. Repeated keys go to `findings`; what prevents reading on is raised."""
    builder = _Builder(YAML(typ="safe", pure=True).parse(text), place_of_line, findings)
    try:
        return builder.document()
    except MarkedYAMLError as error:
        raise _syntax_error(error, text, place_of_line) from None
    except ReaderError as error:
        raise InputError(
            place_of_line(text.count("\n", 0, error.position) + 1),
            f"YAML does not allow the control character U+{error.character:04X}.",
            "Remove it, and check that this is a text file.",
        ) from None
    except (ValueError, OverflowError, AssertionError):
        # The parser's answer to an escape beyond Unicode and to an unknown `%YAML` version.
        raise InputError(
            builder.place, "An escape or a directive from here on is not valid YAML.", "Correct or remove it."
        ) from None


def _syntax_error(error: MarkedYAMLError, text: str, place_of_line: Callable[[int], str]) -> InputError:
    line = (error.problem_mark or error.context_mark).line
    cause = f"This is not valid YAML: {error.problem}"
    if error.context and error.context_mark and error.context_mark.line != line:
        cause += f" ({error.context} that starts on line {error.context_mark.line + 1})"
    nearby = "".join(text.split("\n")[max(line - 1, 0) : line + 1])
    if "\t" in nearby:
        remedy = "Replace the tabs here with spaces."
    elif "\xa0" in nearby:
        remedy = "Replace the no-break spaces here, which come with text copied from web pages, with plain ones."
    elif "escape" in str(error.problem):
        remedy = "Use single quotes around text with backslashes."
    else:
        remedy = "Check indentation, brackets and quotes. Quote text that holds `: ` or starts with punctuation."
    return InputError(place_of_line(line + 1), f"{cause}.", remedy)


class _Builder:
    def __init__(self, stream: Iterator[Any], place_of_line: Callable[[int], str], findings: Findings) -> None:
        self.place = place_of_line(1)
        self._stream = stream
        self._place_of_line = place_of_line
        self._findings = findings
        self._anchors: dict[str, Node] = {}
        self._size = 0

    def document(self) -> Node:
        root = Node(None, self.place)
        for event in self._stream:
            if isinstance(event, events.DocumentStartEvent):
                node = self._node(next(self._stream), depth=0)
                if node.value is None:
                    continue
                if root.value is not None:
                    raise InputError(
                        self._place_of_line(event.start_mark.line + 1),
                        "A second YAML document starts here.",
                        "Keep one document in a file, and combine files with `extends`.",
                    )
                root = node
        return root

    def _node(self, event: Any, depth: int) -> Node:
        self.place = place = self._place_of_line(event.start_mark.line + 1)
        if isinstance(event, events.AliasEvent):
            return self._alias(event.anchor, depth)
        if event.tag is not None and event.tag not in _STANDARD_TAGS:
            raise InputError(
                place,
                f"The YAML tag {event.tag} is not supported.",
                "Write a plain value; quote text that starts with `!`.",
            )
        self._count(getattr(event, "value", None), depth)
        if isinstance(event, events.MappingStartEvent):
            node = Node(self._mapping(depth + 1), place)
        elif isinstance(event, events.SequenceStartEvent):
            node = Node([self._node(item, depth + 1) for item in self._until_end()], place)
        elif event.tag == "tag:yaml.org,2002:str" or (event.style and event.tag is None):
            node = Node(event.value, place)
        else:
            node = Node(unquoted_value(event.value), place, text=event.value)
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _until_end(self) -> Iterator[Any]:
        while not isinstance(event := next(self._stream), events.CollectionEndEvent):
            yield event

    def _mapping(self, depth: int) -> dict[str, Node]:
        own: dict[str, Node] = {}
        merged: dict[str, Node] = {}
        for event in self._until_end():
            key = self._node(event, depth)
            value = self._node(next(self._stream), depth)
            name = key.value if key.text is None else key.text
            if not isinstance(name, str):
                raise InputError(key.place, "A key must be a plain name.", "Quote text that starts with `{` or `[`.")
            if key.text == "<<":
                for part in value.value if isinstance(value.value, list) else [value]:
                    if not isinstance(part.value, dict):
                        raise InputError(key.place, "`<<` merges mappings only.", "Point it to a mapping's anchor.")
                    merged = part.value | merged
            elif name in own:
                self._findings.add(
                    key.place, f"The key `{name}` is repeated from {own[name].place}.", "Keep one of them."
                )
            else:
                own[name] = replace(value, place=key.place)
        return merged | own

    def _alias(self, anchor: str, depth: int) -> Node:
        if anchor not in self._anchors:
            raise InputError(
                self.place,
                f"`*{anchor}` is a YAML alias, and no complete value before it has that anchor.",
                "Quote text that starts with `*`.",
            )
        self._count_copy(self._anchors[anchor], depth)
        return self._anchors[anchor]

    def _count_copy(self, node: Node, depth: int) -> None:
        self._count(node.value, depth)
        if isinstance(node.value, dict):
            for name, child in node.value.items():
                self._count(name, depth)
                self._count_copy(child, depth + 1)
        elif isinstance(node.value, list):
            for child in node.value:
                self._count_copy(child, depth + 1)

    def _count(self, value: Any, depth: int) -> None:
        self._size += _SIZE_OF_A_NODE + (len(value) if isinstance(value, str) else 0)
        if depth > _MAX_DEPTH:
            raise InputError(self.place, f"Values are nested more than {_MAX_DEPTH} deep.", "Check the brackets.")
        if self._size > _MAX_SIZE:
            raise InputError(
                self.place,
                "There are too many values, with all aliases written out.",
                "Use fewer aliases, and a glob or a range in place of a long list of files.",
            )
