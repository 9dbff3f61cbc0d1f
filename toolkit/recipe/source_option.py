"""A source given on the command line."""

import re

from toolkit.errors import InputError
from toolkit.recipe.dialect import Dialect, Normalizer
from toolkit.recipe.parse import parse_yaml
from toolkit.recipe.source import Source
from toolkit.recipe.tree import Findings
from toolkit.recipe.validate import validate
from toolkit.recipe.variables import expand, expand_all

# A path may start with a brace too, as `{a,b}.txt` does.
_MAPPING = re.compile(r"\s*\{.*:.*\}\s*", re.DOTALL)
_DIALECT = Dialect(Source)


def read_source(text: str, place: str) -> Source:
    """A path, or a YAML mapping with the keys that a source has in a recipe."""
    if not text.strip():
        raise InputError(place, "The value is empty.", "Give a path, a URL or a Hub data set.")
    if not _MAPPING.fullmatch(text):
        return Source(path=expand(text, place))
    findings = Findings()
    node = Normalizer(_DIALECT, 0, findings).normalize(parse_yaml(text, lambda _: place, findings), _DIALECT.shape)
    source = validate(expand_all(node, _DIALECT.shape, findings), Source, findings)
    if source is None or findings.problems:
        raise InputError.of(findings.problems)
    if source.weight is not None:
        raise InputError(place, "Every token is evaluated once, so `weight` would do nothing.", "Remove it.")
    return source
