"""A log of any length as arrays, read a block at a time."""

import io
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.json
from numpy.typing import NDArray

from toolkit.runs.folder import RunFolder
from toolkit.runs.metrics import METRICS, decode_line

Array = NDArray[np.float64]

FIGURES = (
    "loss",
    "eval_loss",
    "learning_rate",
    "grad_norm",
    "tokens",
    "elapsed_seconds",
    "tokens_per_second",
    "flops_per_second",
    "mfu",
    "peak_memory_bytes",
    "data_wait_fraction",
)
GPU_FIGURES = ("utilization_percent", "power_watts", "temperature_celsius", "sm_clock_mhz", "memory_used_bytes")

_BLOCK_BYTES = 8 << 20
_GPU = pa.struct([("host", pa.string()), *((key, pa.float64()) for key in ("rank", "index", *GPU_FIGURES))])
_SCHEMA = pa.schema(
    [
        ("step", pa.int64()),
        *((key, pa.float64()) for key in FIGURES),
        ("gpus", pa.list_(_GPU)),
        ("warnings", pa.list_(pa.string())),
    ]
)


@dataclass(frozen=True)
class Log:
    lines: pa.Table
    gpus: pa.Table
    """A row for each GPU in each line, with that line's step."""

    def series(self, key: str) -> tuple[Array, Array]:
        """The steps that have a value for `key`, and those values."""
        return _finite(self.lines, key)

    def gpu_series(self, key: str, reduction: str) -> tuple[Array, Array]:
        """The `mean`, `min` or `max` over the GPUs at each step."""
        reduced = self.gpus.group_by("step").aggregate([(key, reduction)]).sort_by("step")
        return _finite(reduced, f"{key}_{reduction}")

    def gpu_means(self) -> list[dict[str, Any]]:
        """Each GPU over the whole run."""
        keys = ["host", "index", "rank"]
        means = self.gpus.group_by(keys).aggregate([(key, "mean") for key in GPU_FIGURES])
        rows = means.sort_by([(key, "ascending") for key in keys]).to_pylist()
        return [{key.removesuffix("_mean"): value for key, value in row.items()} for row in rows]

    def warnings(self) -> list[tuple[int, str]]:
        rows = self.lines.select(["step", "warnings"]).drop_null().to_pylist()
        return [(row["step"], warning) for row in rows for warning in row["warnings"]]


def _finite(table: pa.Table, key: str) -> tuple[Array, Array]:
    steps, values = table["step"].to_numpy().astype(float), table[key].to_numpy()
    present = np.isfinite(values)
    return steps[present], values[present]


def read_log(folder: RunFolder) -> Log:
    table = pa.concat_tables([_SCHEMA.empty_table(), *map(_parse, _blocks(folder))])
    if table["step"].null_count:
        table = table.filter(pc.is_valid(table["step"]))
    gpus = pc.list_flatten(table["gpus"])
    columns = {field.name: pc.struct_field(gpus, field.name) for field in _GPU}
    steps = table["step"].take(pc.list_parent_indices(table["gpus"]))
    return Log(table.drop_columns("gpus"), pa.table({"step": steps, **columns}))


def _blocks(folder: RunFolder) -> Iterator[bytes]:
    """Whole lines only: the last may be torn, or still being written."""
    size, rest = folder.entries().get(METRICS, 0), b""
    for start in range(0, size, _BLOCK_BYTES):
        block = rest + (folder.read(METRICS, start, min(start + _BLOCK_BYTES, size)) or b"")
        end = block.rfind(b"\n") + 1
        rest = block[end:]
        if end:
            yield block[:end]


def _parse(block: bytes) -> pa.Table:
    """A damaged line is left out, and costs no other."""
    options = pyarrow.json.ParseOptions(explicit_schema=_SCHEMA, unexpected_field_behavior="ignore")
    # Arrow would read on into the next line after a torn one, and takes a zero byte for the end.
    if b"\0" not in block and block.count(b"}\n") == block.count(b"\n"):
        try:
            return pyarrow.json.read_json(io.BytesIO(block), parse_options=options)
        except pa.ArrowInvalid:
            pass
    middle = block.rfind(b"\n", 0, len(block) // 2) + 1 or block.find(b"\n") + 1
    if middle < len(block):
        return pa.concat_tables([_parse(block[:middle]), _parse(block[middle:])])
    try:
        return pa.Table.from_pylist([decode_line(block) or {}], _SCHEMA)
    except (pa.ArrowException, ValueError, TypeError, OverflowError):
        return _SCHEMA.empty_table()
