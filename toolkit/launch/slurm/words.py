"""A profile's text as shell words: its variables expand, and all the rest stays text."""

import re
from string import Template

from toolkit.recipe.site_rules import LOG_FIELDS

_PLAIN = re.compile(r"[\w@%+=:,./-]+", re.ASCII)


def word(text: str, *, optional: str | None = None) -> str:
    """A variable without a value ends the script, since `$SCRATCH/runs` must not become `/runs`.

    The one named `optional` may be unset, and then takes its `:` along: an empty entry of a search path means `.`.
    """
    if _PLAIN.fullmatch(text):
        return text
    text = re.sub(r"^~(?=/|$)", "${HOME}", text)
    pieces, end = [], 0
    for match in Template.pattern.finditer(text):
        before, name, end = _escaped(text[end : match.start()]), match["named"] or match["braced"], match.end()
        if name is None:
            pieces += [before, r"\$"]
        elif name != optional:
            pieces += [before, f"${{{name}:?}}"]
        elif before.endswith(":"):
            pieces += [before[:-1], f"${{{name}:+:${name}}}"]
        elif text[end:].startswith(":"):
            pieces += [before, f"${{{name}:+${name}:}}"]
            end += 1
        else:
            pieces += [before, f"${{{name}-}}"]
    return f'"{"".join(pieces)}{_escaped(text[end:])}"'


def log_word(pattern: str) -> str:
    """A log's name as sbatch would fill it in."""
    return word(re.sub(r"%(.)", lambda field: f"${{{LOG_FIELDS[field[1]]}}}" if field[1] != "%" else "%", pattern))


def directive(name: str, value: str | None) -> str:
    """An #SBATCH line, which sbatch splits by rules of its own."""
    if value is None:
        return f"#SBATCH --{name}"
    quoted = '"' + re.sub(r'(["\\])', r"\\\1", value) + '"'
    return f"#SBATCH --{name}={value if _PLAIN.fullmatch(value) else quoted}"


def _escaped(text: str) -> str:
    return re.sub(r'(["\\`])', r"\\\1", text)
