"""A micro-batch as one sequence of examples, without the tokens that no loss depends on or that are there twice."""

from collections.abc import Sequence
from itertools import pairwise

import numpy as np

from toolkit.data.rows import UNTRAINED, Row

# Gathering the shared tokens for attention costs about this share of a pass.
_WORTH_SHARING = 0.03

Example = tuple[np.ndarray, np.ndarray]
"""Tokens, and the target of each."""


def flatten(rows: Sequence[Row], shape: tuple[int, int] | None = None) -> dict[str, np.ndarray]:
    """With a `shape` in rows and tokens, the result is filled up to that many tokens, for compiled blocks.

    Besides the keys of `collate` there are `lengths`, of the examples, and `boundaries`, their running sum from 0.
    Examples that begin alike, as with a system prompt, have those tokens computed once. Then `spread` indexes the
    tokens of the whole examples among those computed, and `kept` the reverse.
    """
    examples = [example for row in rows for example in _examples_of(row)]
    if shape:
        examples = _filled(examples, *shape, is_packed=len(examples) > len(rows))
    elif len({len(tokens) for tokens, _ in examples}) > 1:
        examples = [_up_to_last_target(*example) for example in examples]
    lengths = np.array([len(tokens) for tokens, _ in examples])
    tokens, targets = (np.concatenate(parts, dtype=np.int64) for parts in zip(*examples, strict=True))
    boundaries = np.concatenate([[0], lengths.cumsum()], dtype=np.int32)
    positions = np.arange(len(tokens)) - boundaries[:-1].repeat(lengths)
    labelled = labelled_positions(targets)
    batch = {"lengths": lengths, "boundaries": boundaries, "targets": targets[labelled]}
    if not shape:
        kept, spread = np.unique(_first_occurrences(examples, boundaries), return_inverse=True)
        if len(kept) < (1 - _WORTH_SHARING) * len(tokens):
            tokens, positions, labelled = tokens[kept], positions[kept], spread[labelled]
            batch |= {"spread": spread, "kept": kept}
    return batch | {"input_ids": tokens[None], "position_ids": positions[None], "labelled": labelled}


def labelled_positions(targets: np.ndarray) -> np.ndarray:
    """Without a single position the head would get no gradient, and the other ranks would wait for one."""
    positions = np.flatnonzero(targets != UNTRAINED)
    return positions if len(positions) else np.zeros(1, np.int64)


def _examples_of(row: Row) -> list[Example]:
    starts = np.cumsum(row.segment_lengths[:-1], dtype=int)
    targets = np.append(row.labels[1:].astype(np.int64), UNTRAINED)
    return list(zip(np.split(row.input_ids.astype(np.int64), starts), np.split(targets, starts), strict=True))


def _up_to_last_target(tokens: np.ndarray, targets: np.ndarray) -> Example:
    end = labelled_positions(targets)[-1] + 1
    return tokens[:end], targets[:end]


def _padded(example: Example, length: int) -> Example:
    tokens, targets = example
    missing = (0, length - len(tokens))
    return np.pad(tokens, missing), np.pad(targets, missing, constant_values=UNTRAINED)


def _filled(examples: list[Example], rows: int, length: int, *, is_packed: bool) -> list[Example]:
    if not is_packed:
        examples = [example if len(example[0]) == length else _padded(example, length) for example in examples]
    missing = rows * length - sum(len(tokens) for tokens, _ in examples)
    nothing = np.zeros(0, np.int64), np.zeros(0, np.int64)
    return examples + [_padded(nothing, min(length, missing - start)) for start in range(0, missing, length)]


def _first_occurrences(examples: list[Example], boundaries: np.ndarray) -> np.ndarray:
    """For each token, the one that stands for all that follow the same beginning."""
    origins = np.arange(boundaries[-1])
    # In sorted order, no earlier example shares more of its beginning with one than its neighbour does.
    order = sorted(range(len(examples)), key=lambda index: examples[index][0].tobytes())
    for before, after in pairwise(order):
        first, second = examples[before][0], examples[after][0]
        both = min(len(first), len(second))
        shared = int(np.append(first[:both] != second[:both], True).argmax())
        origins[boundaries[after] :][:shared] = origins[boundaries[before] :][:shared]
    return origins
