"""Headerless files of little-endian token ids, as nanoGPT writes them."""

from collections.abc import Iterator

import numpy as np

from toolkit.data.records import TokenPiece
from toolkit.data.sources.parts import Part
from toolkit.data.sources.stores.base import CHUNK
from toolkit.data.sources.streams import open_bytes
from toolkit.errors import InputError

# Other programs' token files, whose first bytes would pass for ids.
_HEADERS = {b"\x93NUMPY": "NumPy's `save`", (20240520).to_bytes(4, "little") + b"\x01\0\0\0": "llm.c"}


def read_tokens(part: Part) -> Iterator[TokenPiece]:
    dtype = np.dtype(part.reading.dtype or "uint16").newbyteorder("<")
    with open_bytes(part) as stream:
        count = 0
        while data := stream.read(CHUNK):
            if count == 0:
                _refuse_header(data, part)
            if len(data) % dtype.itemsize:
                raise InputError(
                    part.label,
                    f"The file ends in the middle of a {dtype.name} token id.",
                    "If it was cut short, copy it again. Otherwise set `dtype` on the source.",
                )
            ids = np.frombuffer(data, dtype)
            if count == 0 and part.reading.dtype is None and _are_halves_of_wider_ids(ids):
                raise InputError(
                    part.label,
                    "Read as uint16, every second token id is nearly 0, so the ids seem to be wider.",
                    "Set `dtype` on the source: uint32, or uint16 if that is right after all.",
                )
            yield TokenPiece(f"{part.label}, from token {count + 1}", ids)
            count += len(ids)


def _refuse_header(start: bytes, part: Part) -> None:
    for header, writer in _HEADERS.items():
        if start.startswith(header):
            raise InputError(
                part.label,
                f"The file starts with the header of {writer}, which would be trained on as token ids.",
                "Write the ids alone, as `ids.astype('uint16').tofile(path)` does.",
            )


def _are_halves_of_wider_ids(ids: np.ndarray) -> bool:
    # The upper half of an id is below 4 in every vocabulary of up to 262,144 tokens.
    return len(ids) >= 32 and bool(ids[1::2].max() < 4 <= ids[::2].max())
