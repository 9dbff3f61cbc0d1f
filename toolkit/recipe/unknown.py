"""What the user probably meant by a key that the schema does not have at that place."""

from collections.abc import Collection, Mapping
from difflib import get_close_matches

from toolkit.recipe.tree import Key, join_key

_UNKNOWN = "This key is unknown."


def explain_unknown(
    name: str, parent: Key, fields: list[str], keys: Mapping[str, Key], foreign: Collection[str]
) -> tuple[str, str, Key | None]:
    """Cause, remedy, and the key that was probably meant.

    `fields` are those of the section at `parent`. `keys` maps each accepted dotted key to the field that it sets.
    """
    if "." in name and (whole := join_key((*parent, name))) in keys:
        nested = name.replace(".", ": {") + ": ..." + "}" * name.count(".")
        return "Dotted keys are for the command line.", f"Write `{nested}`.", keys[whole]
    aliases = [_last(key) for key, field in keys.items() if field[:-1] == parent]
    near = _nearest(name, [*fields, *aliases, *([] if parent else ["extends"])])
    where = f"in `{join_key(parent)}`" if parent else "at the top level"
    if homes := [key for key in keys if _last(key) == name]:
        remedy = f"Move it to {' or '.join(f'`{home}`' for home in homes)}."
        return f"This key does not belong {where}.", remedy, keys[homes[0]]
    if homes := [key for key in foreign if _last(key) == name and not near]:
        return f"This key does not belong {where}.", f"Remove it. The recipe reference explains `{homes[0]}`.", None
    if near:
        # Without its base, any key of a file could be missing.
        return _UNKNOWN, f"Did you mean `{near}`?", () if near == "extends" else (*parent, near)
    by_last_name = {_last(key): key for key in reversed(list(keys))}
    if far := get_close_matches(name, by_last_name, n=1, cutoff=0.8):
        return _UNKNOWN, f"Did you mean `{by_last_name[far[0]]}`?", keys[by_last_name[far[0]]]
    return _UNKNOWN, f"The keys {where} are {', '.join(fields)}.", None


def _last(dotted_key: str) -> str:
    return dotted_key.rpartition(".")[2]


def _nearest(name: str, candidates: list[str]) -> str | None:
    """A misspelling, else the initials (`lr`) or a part (`epochs`) of a candidate."""
    name = name.strip().lower().replace("-", "_")
    matches = get_close_matches(name, candidates, n=1, cutoff=0.7)
    matches += [other for other in candidates if name == "".join(word[:1] for word in other.split("_"))]
    matches += [other for other in candidates if f"_{name}_" in f"_{other}_"]
    return matches[0] if matches else None
