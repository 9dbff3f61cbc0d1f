"""Noticing a column that looks like part of a conversation, and that its shape has no place for."""

from collections.abc import Mapping
from functools import cache
from typing import Any

from toolkit.console import warn
from toolkit.data.shapes.columns import TEXT, Shape
from toolkit.data.shapes.values import is_blank
from toolkit.recipe.source import Source
from toolkit.storage import without_secrets

# Names that public data sets use, and the part that each usually plays. Others, such as `id`, are taken for notes.
_USUAL_PARTS = {
    "context": "input",
    "input": "input",
    "history": "history",
    "system_prompt": "system",
    "system_message": "system",
}


def warn_of_left_out(fields: Mapping[str, Any], shape: Shape, columns: dict[str, str], source: Source) -> None:
    if shape is TEXT:
        return
    for name in fields.keys() - columns.values():
        if (part := _USUAL_PARTS.get(str(name).casefold())) and not is_blank(fields[name]) and fields[name] != []:
            _warn_once(source.path, name, part if part in shape.parts and part not in columns else None)


@cache
def _warn_once(path: str, name: str, free_part: str | None) -> None:
    """Once for a source, however many rows and files it has."""
    remedy = f"add `{free_part}: {name}` to the source's `columns`" if free_part else "join it to another column"
    warn(f"{without_secrets(path)}: The model will not see the column `{name}`. If it should, {remedy}.")
