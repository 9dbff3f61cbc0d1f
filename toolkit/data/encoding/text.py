"""Cutting a long text into stretches that, tokenised apart, give the ids of the whole."""

import re
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import TYPE_CHECKING, NamedTuple

if TYPE_CHECKING:
    from tokenizers import Tokenizer

STRETCH_CHARACTERS = 1 << 15
_SEARCH_CHARACTERS = 1 << 10
_CONTEXT_CHARACTERS = 64
_CANDIDATES = 8
# Text without a safe cut is cut here all the same, since the tokenizer needs some hundred bytes for each character.
_LONGEST_STRETCH = 1 << 21
_WORD_END = re.compile(r"(?<=\S)\s")
_OTHER_BOUNDARY = re.compile(r"\b")

# A position, with the `context` and `context_tokens` of the stretch that starts there.
_Cut = tuple[int, str, int]


class Stretch(NamedTuple):
    """Part of a document.

    It is tokenised behind `context`, the text just before it, whose `context_tokens` ids are then dropped.
    That keeps a tokenizer from treating it as the start of a text, as Llama's does by adding a space.
    """

    place: str
    text: str
    starts: bool = True
    ends: bool = True
    context: str = ""
    context_tokens: int = 0


def stretches(place: str, pieces: Iterable[str], tokenizer: "Tokenizer") -> Iterator[Stretch]:
    """The document made of `pieces`. Where it is cut does not depend on how it was divided among them."""
    text, start, search = "", 0, STRETCH_CHARACTERS
    head = Stretch(place, "", ends=False)
    for piece in pieces:
        text, start = text[start:] + piece, 0
        while len(text) - start >= search + _SEARCH_CHARACTERS + _CONTEXT_CHARACTERS:
            found = _safe_cut(text, start + search, tokenizer)
            if found is None and search < _LONGEST_STRETCH:
                search += STRETCH_CHARACTERS
                continue
            cut, context, context_tokens = found or _forced_cut(text, start + search, tokenizer)
            yield head._replace(text=text[start:cut])
            head = Stretch(place, "", False, False, context, context_tokens)
            start, search = cut, STRETCH_CHARACTERS
    yield head._replace(text=text[start:], ends=True)


def _safe_cut(text: str, origin: int, tokenizer: "Tokenizer") -> _Cut | None:
    """A place soon after `origin` where the tokens on the left do not depend on the text on the right."""
    boundaries = (
        islice(pattern.finditer(text, origin, origin + _SEARCH_CHARACTERS - 1), _CANDIDATES)
        for pattern in (_WORD_END, _OTHER_BOUNDARY)
    )
    for cut in chain((match.start() for match in chain(*boundaries)), range(origin, origin + _CANDIDATES)):
        left, right = text[cut - _CONTEXT_CHARACTERS : cut], text[cut : cut + _CONTEXT_CHARACTERS]
        count = _tokens_unchanged_by(right, left, tokenizer)
        # In a long run of digits or of one character, tokens depend on where the run began: two starts must agree.
        if count is not None and _tokens_unchanged_by(right, left[1:], tokenizer) is not None:
            return cut, left, count
    return None


def _forced_cut(text: str, cut: int, tokenizer: "Tokenizer") -> _Cut:
    """The ids around it may differ from those of the whole, and they spell the same text."""
    count = _tokens_unchanged_by(text[cut : cut + _CONTEXT_CHARACTERS], "\n", tokenizer)
    return (cut, "", 0) if count is None else (cut, "\n", count)


def _tokens_unchanged_by(right: str, left: str, tokenizer: "Tokenizer") -> int | None:
    """The number of tokens in `left`, if they stay the same when `right` follows."""
    alone, both = (
        tokenizer.encode_batch_fast([text], add_special_tokens=False)[0].ids for text in (left, left + right)
    )
    return len(alone) if both[: len(alone)] == alone else None
