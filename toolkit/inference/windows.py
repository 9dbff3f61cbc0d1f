"""Cutting examples into the windows that a model is shown, each by itself."""

from collections.abc import Sequence

import numpy as np

from toolkit.data.rows import UNTRAINED, Example, Row


def text_windows(documents: Sequence[Example], length: int) -> list[Row]:
    """The documents end to end, cut every `length` tokens."""
    ids = np.concatenate([document.input_ids for document in documents])
    return _rows([(ids[start : start + length], True) for start in range(0, len(ids), length)])


def chat_windows(chats: Sequence[Example], length: int) -> list[Row]:
    """The first `length` tokens of each chat."""
    return _rows([(chat.input_ids[:length], chat.trained[:length]) for chat in chats])


def _rows(windows: Sequence[tuple[np.ndarray, np.ndarray | bool]]) -> list[Row]:
    rows = []
    for ids, scored in windows:
        labels = np.where(scored, ids, UNTRAINED)
        labels[0] = UNTRAINED
        if (labels != UNTRAINED).any():
            rows.append(Row(ids, labels, (len(ids),)))
    return rows
