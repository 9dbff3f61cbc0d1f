"""What the model is given."""

from dataclasses import dataclass

import numpy as np

UNTRAINED = -100


@dataclass(frozen=True, slots=True)
class Example:
    """One tokenised conversation or document. `trained[i]` says whether token i is to be predicted."""

    input_ids: np.ndarray
    trained: np.ndarray


@dataclass(frozen=True, slots=True)
class Row:
    """At most `sequence_length` real tokens, without padding.

    Attention stays within a segment. Labels are not shifted: each is its token or `UNTRAINED`,
    and the first of every segment is `UNTRAINED`, since nothing comes before it.
    """

    input_ids: np.ndarray
    labels: np.ndarray
    segment_lengths: tuple[int, ...]
