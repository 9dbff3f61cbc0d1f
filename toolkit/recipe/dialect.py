"""From what people write to what a schema takes: shorthands, aliases, and scalars read as the type that is wanted."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace

from pydantic import BaseModel

from toolkit.recipe.shape import Shape, shape_of
from toolkit.recipe.tree import ONLY_ITEM, Findings, Key, Node, join_key, split_key
from toolkit.recipe.unknown import explain_unknown

BOOLEAN_WORDS = {"yes": True, "on": True, "no": False, "off": False}


@dataclass(frozen=True)
class Dialect:
    """A schema, and what its files may say beyond it. Keys are dotted. A name that the schema has always wins."""

    schema: type[BaseModel]
    shorthands: Mapping[type[BaseModel], str] = field(default_factory=dict)
    """Sections that may be written as the value of this one field."""
    aliases: Mapping[str, str] = field(default_factory=dict)
    """Other names for a field of the same section."""
    foreign: Collection[str] = ()
    """Keys that stay in the tree although the schema lacks them, for the caller to judge after merging."""
    keeps_null: Collection[str] = ()
    """Mappings in which a `null` that removes nothing is a value."""

    @property
    def shape(self) -> Shape:
        return shape_of(self.schema)


@dataclass(frozen=True)
class Normalizer:
    """Rewrites one layer in the schema's own form, and reports its unknown keys."""

    dialect: Dialect
    layer: int
    findings: Findings

    def normalize(self, node: Node, shape: Shape, key: Key = ()) -> Node:
        node = replace(node, layer=self.layer)
        if node.value is None:
            return node
        if isinstance(node.value, list):
            items = shape.items or Shape(free=True)
            return replace(node, value=[self.normalize(item, items, (*key, i)) for i, item in enumerate(node.value)])
        if isinstance(node.value, dict):
            if shape.section:
                return replace(node, value=self._section(node, shape, key))
            if shape.items and not shape.values:
                return self._item_patch(node, shape.items, key)
            values = shape.values or Shape(free=True)
            return replace(node, value={k: self.normalize(v, values, (*key, k)) for k, v in node.value.items()})
        return self._scalar(node, shape, key)

    def _scalar(self, node: Node, shape: Shape, key: Key) -> Node:
        value, text = node.value, node.text
        if type(value) is float and value.is_integer() and shape.accepts(int):
            return replace(node, value=int(value))
        if text and shape.accepts(bool) and text not in shape.choices and text.lower() in BOOLEAN_WORDS:
            return replace(node, value=BOOLEAN_WORDS[text.lower()])
        if shape.free or shape.accepts(type(value)) or (type(value) is int and shape.accepts(float)):
            return replace(node, value=text) if text and isinstance(value, str) and not shape.choices else node
        if shape.accepts(str):
            return replace(node, value=text)
        if shape.section and shape.section in self.dialect.shorthands:
            name = self.dialect.shorthands[shape.section]
            child = self.normalize(node, shape.fields[name], (*key, name))
            return replace(node, value={name: child}, text=None, replaces=True)
        if shape.items:
            return replace(node, value=[self.normalize(node, shape.items, (*key, 0))], text=None)
        return node

    def _item_patch(self, node: Node, items: Shape, key: Key) -> Node:
        """A mapping in place of a list addresses one item."""
        if (index := item_index(node)) is not None:
            (item,) = node.value.values()
            return replace(node, value=[self.normalize(item, items, (*key, index))], patches=index)
        return replace(node, value=[self.normalize(node, items, (*key, 0))], patches=ONLY_ITEM)

    def _section(self, node: Node, shape: Shape, key: Key) -> dict[str, Node]:
        children: dict[str, Node] = {}
        for written, child in node.value.items():
            name = written if written in shape.fields else self.dialect.aliases.get(join_key((*key, written)), written)
            if name in children:
                report_two_spellings(children[name], replace(child, spelling=written), (*key, name), self.findings)
            elif name in shape.fields:
                child = self.normalize(child, shape.fields[name], (*key, name))
                children[name] = child if name == written else replace(child, spelling=written)
            elif join_key((*key, name)) in self.dialect.foreign:
                children[name] = self.normalize(child, Shape(free=True), (*key, name))
            else:
                self._report_unknown(child, shape, key, name)
        return children

    def _report_unknown(self, node: Node, section: Shape, parent: Key, name: str) -> None:
        keys = {join_key(key): key for key, _ in self.dialect.shape.walk()}
        keys |= {alias: (*split_key(alias)[:-1], target) for alias, target in self.dialect.aliases.items()}
        place = node.place_of((*parent, name if name.isprintable() else ascii(name)))
        self.findings.add(place, *explain_unknown(name, parent, list(section.fields), keys, self.dialect.foreign))


def item_index(node: Node) -> int | None:
    """The number, where `node` stands for a numeric part of an override's key."""
    name = next(iter(node.value), "") if node.dotted and isinstance(node.value, dict) else ""
    return int(name) if name.isdecimal() and len(name) < 10 else None


def report_two_spellings(first: Node, second: Node, key: Key, findings: Findings) -> None:
    findings.add(second.place_of(key), f"This is the same setting as {first.place_of(key)}.", "Keep one of them.")
