"""From what a recipe says to the parts that are there."""

from toolkit.data.sources import local
from toolkit.data.sources.formats import choose_readings, refuse_options
from toolkit.data.sources.functions import names_function, resolve_function
from toolkit.data.sources.parts import Part, ResolvedSource
from toolkit.recipe.source import Source


def resolve(source: Source, place: str) -> ResolvedSource:
    """List and fingerprint the parts of `source`, which the recipe names at `place`."""
    refuse_options(source, place, ["name", "split", "revision"])
    if names_function(source.path):
        refuse_options(source, place, ["format", "encoding", "delimiter", "dtype"])
        return ResolvedSource(source, place, (resolve_function(source.path, place),))
    file = local.describe(source.path, place)
    [reading] = choose_readings(source, place, [file.location])
    return ResolvedSource(source, place, (Part(file.location, file.size_bytes, file.version, reading),))
