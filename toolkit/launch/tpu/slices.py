"""What an accelerator type such as `v5litepod-64` consists of."""

import re
from dataclasses import dataclass

from toolkit.errors import InputError

_RUNTIMES = {
    "v4": "tpu-ubuntu2204-base",
    "v5litepod": "v2-alpha-tpuv5-lite",
    "v5p": "v2-alpha-tpuv5",
    "v6e": "v2-alpha-tpuv6e",
}
_COUNTED_IN_CORES = ("v4", "v5p")
_SIZES_IN_CHIPS = (1, 4, 8, 16, 32, 64, 128, 256)
_CHIPS_ON_HOST = 4


@dataclass(frozen=True)
class Slice:
    name: str
    chips: int
    hosts: int
    runtime_version: str


def slice_of(name: str, place: str = "--accelerator-type") -> Slice:
    match = re.fullmatch(r"(\w+)-([1-9][0-9]*)", name)
    family, size = (match[1], int(match[2])) if match else ("", 0)
    if family in _COUNTED_IN_CORES:
        if size % (2 * _CHIPS_ON_HOST) == 0:
            return Slice(name, size // 2, size // 2 // _CHIPS_ON_HOST, _RUNTIMES[family])
        remedy = f"The number counts cores, 8 on each host: {family}-8, {family}-16, {family}-32 and so on."
    elif family in _RUNTIMES:
        if size in _SIZES_IN_CHIPS:
            return Slice(name, size, 1 if size <= 8 else size // _CHIPS_ON_HOST, _RUNTIMES[family])
        remedy = f"The number counts chips: one of {', '.join(map(str, _SIZES_IN_CHIPS))}."
    elif family == "v5e":
        remedy = f"gcloud calls it v5litepod-{size}."
    else:
        remedy = f"Write FAMILY-SIZE, such as v5litepod-64. The families: {', '.join(_RUNTIMES)}."
    raise InputError(place, f"`{name}` is not a known accelerator type.", remedy)
