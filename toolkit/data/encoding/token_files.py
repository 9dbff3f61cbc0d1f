"""Files that are already tokenised. Their ids are taken as they are, and each EOS among them ends a document."""

from collections.abc import Iterable, Iterator

import numpy as np

from toolkit.data.encoding.encoder import Vocabulary
from toolkit.data.records import TokenPiece
from toolkit.data.store.shard import Encoded
from toolkit.errors import InputError


def copy_tokens(label: str, pieces: Iterable[TokenPiece], vocabulary: Vocabulary) -> Iterator[Encoded]:
    """A document gets at least two tokens, since one alone has nothing to predict."""
    behind = np.empty(0, vocabulary.token_type)
    count = 0
    for piece in pieces:
        _require_known(label, piece.ids, count, vocabulary.size)
        count += len(piece.ids)
        # The last token is held back until it is known whether others follow it.
        window = np.concatenate([behind, piece.ids.astype(vocabulary.token_type)])
        is_eos = window == vocabulary.eos
        done = max(len(behind) - 1, 0)
        ends = (np.flatnonzero(is_eos[1:-2] & ~is_eos[:-3]) + 2 - done).tolist()
        yield Encoded(window[done:-1], ends, [label] * len(ends), from_token_file=True)
        behind = window[-3:]
    if count < 2:
        raise InputError(label, "One token alone has nothing to predict.", "Fill the file, or leave it out.")
    yield Encoded(behind[-1:], [1], [label], from_token_file=True)


def _require_known(label: str, ids: np.ndarray, before: int, size: int) -> None:
    if len(ids) and int(ids.max()) >= size:
        position = int(np.argmax(ids >= size))
        raise InputError(
            f"{label}, token {before + position + 1}",
            f"The id {ids[position]} is beyond the tokenizer's vocabulary of {size:,}.",
            "Name the tokenizer that made this file in tokenizer.name, and check `dtype` on the source.",
        )
