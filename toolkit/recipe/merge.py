"""One layer on top of another: mappings merge, lists replace and `null` removes."""

from collections.abc import Collection
from dataclasses import replace

from toolkit.recipe.dialect import item_index, report_two_spellings
from toolkit.recipe.tree import ONLY_ITEM, Findings, Key, Node, join_key


def merge(base: Node | None, over: Node, findings: Findings, key: Key = ()) -> Node:
    """A `null` that finds nothing to remove stays, for `without_nulls` to decide on."""
    if base and isinstance(base.value, list) and (index := item_index(over)) is not None:
        over = replace(over, value=list(over.value.values()), patches=index)
    if over.patches is not None:
        return _patch_item(base, over, findings, key)
    if not isinstance(over.value, dict):
        if base and base.layer == over.layer and base.spelling != over.spelling:
            report_two_spellings(base, over, key, findings)
        return over
    if base is None or not isinstance(base.value, dict) or over.replaces:
        base = replace(over, value={})
    children = dict(base.value)
    for name, child in over.value.items():
        inherited = children.get(name)
        if child.value is None and inherited and inherited.value is not None:
            del children[name]
        else:
            children[name] = merge(inherited, child, findings, (*key, name))
    return replace(base if over.dotted else over, value=children, layer=over.layer)


def _patch_item(base: Node | None, over: Node, findings: Findings, key: Key) -> Node:
    items = list(base.value) if base and isinstance(base.value, list) else []
    (patch,) = over.value
    index = over.patches if isinstance(over.patches, int) else 0
    name = join_key(key)
    if over.patches == ONLY_ITEM and len(items) > 1 and over.dotted:
        remedy = f"Say which one is meant, from `{name}.0` to `{name}.{len(items) - 1}`."
        findings.add(over.place, f"`{name}` has {len(items)} items.", remedy)
    elif over.patches == ONLY_ITEM and len(items) > 1:
        items = [merge(None, patch, findings, (*key, 0))]
    elif index > len(items) or (index == len(items) and patch.value is None):
        findings.add(over.place, f"`{name}` has no item {index}.", f"Count from 0; `{name}.{len(items)}` adds an item.")
    elif patch.value is None:
        del items[index]
    else:
        items[index : index + 1] = [merge(items[index] if index < len(items) else None, patch, findings, (*key, index))]
    if base and not items and not isinstance(base.value, list):
        return base
    return replace(base if base and over.dotted else over, value=items, layer=over.layer, patches=None, text=None)


def without_nulls(node: Node, keep: Collection[str], key: Key = ()) -> Node:
    """`node` without its nulls, except within the mappings that `keep` names."""
    if isinstance(node.value, list):
        items = [without_nulls(item, keep, (*key, index)) for index, item in enumerate(node.value)]
        return replace(node, value=[item for item in items if not _is_hollow(item)])
    if not isinstance(node.value, dict) or join_key(key) in keep:
        return node
    children = {name: without_nulls(child, keep, (*key, name)) for name, child in node.value.items()}
    return replace(node, value={k: v for k, v in children.items() if v.value is not None and not _is_hollow(v)})


def _is_hollow(node: Node) -> bool:
    # `lora.r=null` must not leave `lora: {}` behind, which would switch LoRA on.
    return node.dotted and not node.value


def without_inherited(root: Node, key: Key, layer: int) -> Node:
    """`root` without whatever layers before `layer` put at or below `key`."""
    node = root.find(key)
    if node and node.layer < layer:
        return root.with_child(key, None)
    for name in node.value if node and isinstance(node.value, dict) else ():
        root = without_inherited(root, (*key, name), layer)
    return root
