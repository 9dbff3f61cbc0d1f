"""Checks a merged tree against its schema, and words pydantic's complaints for the user."""

import json
from typing import Any, TypeVar

from pydantic import BaseModel, ValidationError

from toolkit.recipe.parse import unquoted_value
from toolkit.recipe.shape import Shape, shape_of
from toolkit.recipe.tree import Findings, Key, Node

Model = TypeVar("Model", bound=BaseModel)

_LONGEST_QUOTE = 60
_SAID_BY_THE_SHAPE = ("_type", "literal_error", "greater_than", "less_than", "_than_equal", "finite_number")


def validate(root: Node, schema: type[Model], findings: Findings) -> Model | None:
    try:
        return schema.model_validate(root.plain())
    except ValidationError as error:
        by_key: dict[Key, list[Any]] = {}
        for detail in error.errors():
            by_key.setdefault(_key_of(detail, root), []).append(detail)
    for key, details in by_key.items():
        # Each branch of a union complains; the one that got furthest is the one that was meant.
        if not any(other != key and other[: len(key)] == key for other in by_key if root.find(key)):
            _report(root, key, details, shape_of(schema).at(key) or Shape(), findings)
    return None


def _key_of(detail: Any, root: Node) -> Key:
    """The error's location without the names of union branches that pydantic puts into it."""
    key: Key = ()
    for part in detail["loc"]:
        if root.find((*key, part)):
            key = (*key, part)
    return (*key, detail["loc"][-1]) if detail["type"] == "missing" else key


def _report(root: Node, key: Key, details: list[Any], shape: Shape, findings: Findings) -> None:
    node = root.find(key)
    if node is None:
        if not findings.in_doubt(key):
            place = root.locate(key) if len(key) > 1 else root.place_of(key)
            findings.add(place, "This key is required.", f"Add it. {shape.description}".strip(), doubts=key)
        return
    special = next((detail for detail in details if not detail["type"].endswith(_SAID_BY_THE_SHAPE)), None)
    if special is None:
        cause, remedy = f"It must be {shape.in_words()}, not {_shown(node)}.", _hint(node, shape)
    elif special["type"].endswith("too_short") and not node.value:
        cause, remedy = "It is empty.", f"Give it a value. {shape.description}"
    elif special["type"] == "string_pattern_mismatch":
        cause, remedy = f"{_shown(node)} does not have the right form.", _hint(node, shape)
    else:
        cause, remedy = special["msg"].removeprefix("Value error, ").rstrip(".") + ".", _hint(node, shape)
    findings.add(node.place_of(key), cause, remedy.strip(), doubts=key)


def _shown(node: Node) -> str:
    if isinstance(node.value, dict | list):
        return "a mapping" if isinstance(node.value, dict) else "a list"
    text = node.text or json.dumps(node.value, ensure_ascii=False)
    return f"`{text}`" if len(text) <= _LONGEST_QUOTE else "this long text"


def _hint(node: Node, shape: Shape) -> str:
    if isinstance(node.value, dict) and shape.accepts(str):
        return "Quote text that holds a colon or starts with a brace."
    if isinstance(node.value, str) and not shape.accepts(str):
        if "$" in node.value:
            return "Variables expand in paths only. Give this value as an override, where the shell expands it."
        if node.text is None and shape.scalars and isinstance(unquoted_value(node.value), int | float):
            return "Remove the quotes."
        if node.value.lower() == "none":
            return "Write `null` to remove a setting."
    return f"Correct the value. {shape.description}"
