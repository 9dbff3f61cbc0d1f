"""Printing previewed examples, for people or as JSON Lines."""

import json
import re
import sys
from collections.abc import Iterable, Iterator
from itertools import groupby
from typing import TYPE_CHECKING

import numpy as np
from rich.console import Console
from rich.text import Text

from toolkit.data.preview.shown import Shown
from toolkit.data.rows import UNTRAINED

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

_TRAINED_STYLE = "black on green"
_OPEN, _CLOSE = "⟦", "⟧"
# The user's text must not be able to drive the terminal.
_CONTROL_CHARACTER = re.compile(r"[\x00-\x08\x0b-\x1f\x7f-\x9f]")
_NUMBERS_PER_WRITE = 1 << 16
_DECODING_CONTEXT = 4


def write_json_line(example: Shown) -> None:
    """Written in pieces, since one example may be a whole corpus."""
    sys.stdout.write(f'{{"place": {json.dumps(example.place)}')
    for key, numbers in (("input_ids", example.input_ids), ("labels", example.labels)):
        sys.stdout.write(f', "{key}": [')
        for start in range(0, len(numbers), _NUMBERS_PER_WRITE):
            sys.stdout.write(
                ", " * bool(start) + json.dumps(numbers[start : start + _NUMBERS_PER_WRITE].tolist())[1:-1]
            )
        sys.stdout.write("]")
    sys.stdout.write("}\n")


def show(examples: Iterable[Shown], tokenizer: "PreTrainedTokenizerBase") -> None:
    """Trained tokens are coloured, or put in brackets where there is no colour."""
    output = Console(markup=False, emoji=False, highlight=False, soft_wrap=True)
    has_colour = output.color_system is not None and not output.no_color
    brackets = (_OPEN, _CLOSE) if output.encoding.startswith("utf") else ("[[", "]]")

    def marked(text: str) -> Text:
        # A line break has no width to colour.
        return Text(text.replace("\n", "↵\n"), _TRAINED_STYLE) if has_colour else Text(text.join(brackets))

    output.print(Text.assemble("Trained tokens look ", marked("like this"), "."))
    for example in examples:
        trained = int(np.count_nonzero(example.labels != UNTRAINED))
        count = f"{'the first ' * example.goes_on}{len(example.input_ids):,} tokens, {trained:,} trained"
        output.print(f"\n--- {example.place}: {count}", style="bold")
        runs = ((_printable(text, output.encoding), is_trained) for text, is_trained in _runs(example, tokenizer))
        output.print(Text.assemble(*(marked(text) if is_trained else text for text, is_trained in runs)))


def _runs(example: Shown, tokenizer: "PreTrainedTokenizerBase") -> Iterator[tuple[str, bool]]:
    """The text of each stretch of trained or of untrained tokens."""

    def decode(start: int, stop: int) -> str:
        return tokenizer.backend_tokenizer.decode(example.input_ids[start:stop].tolist(), skip_special_tokens=False)

    start = 0
    for is_trained, run in groupby((example.labels != UNTRAINED).tolist()):
        stop = start + len(list(run))
        # Decoded behind the tokens before it, or a Llama-style decoder would take its leading space away.
        context = max(start - _DECODING_CONTEXT, 0)
        before, both = decode(context, start), decode(context, stop)
        yield both.removeprefix(before) if both.startswith(before) else decode(start, stop), is_trained
        start = stop


def _printable(text: str, encoding: str) -> str:
    escaped = _CONTROL_CHARACTER.sub(lambda match: repr(match[0])[1:-1], text)
    return escaped.encode(encoding, "backslashreplace").decode(encoding)
