"""A file's records as batches of work. The same file always gives the same batches, which is what resuming needs."""

from collections.abc import Iterable, Iterator
from dataclasses import astuple
from itertools import chain
from typing import cast

from toolkit.data.encoding.encoder import Encoder, Unit
from toolkit.data.encoding.text import STRETCH_CHARACTERS, Stretch, stretches
from toolkit.data.encoding.token_files import copy_tokens
from toolkit.data.records import BadRecord, Item, TextPiece, TokenPiece
from toolkit.data.shapes import Completion, Conversation, Document, recognise_all
from toolkit.data.shapes.recognise import Recognised
from toolkit.data.shapes.values import RowError
from toolkit.data.sources import Part, read
from toolkit.data.store.shard import Encoded
from toolkit.errors import InputError
from toolkit.recipe.source import Source

BATCH_CHARACTERS = 1 << 18
# What a record costs besides its text, so that a batch of tiny records stays small too.
_CHARACTERS_PER_UNIT = 32

# A token file needs no tokenising, so its batches come finished.
Batch = list[Unit] | Encoded


def read_batches(part: Part, source: Source, encoder: Encoder) -> Iterator[Batch]:
    items = read(part)
    first = next(items)
    items = chain([first], items)
    if isinstance(first, TextPiece | TokenPiece) and encoder.task == "sft":
        raise InputError(
            part.label,
            "This file has no prompts and answers, which `task: sft` needs.",
            "Use `task: pretrain` to learn from plain text, or give chats or prompts with completions.",
        )
    if isinstance(first, TokenPiece):
        yield from copy_tokens(part.label, cast(Iterator[TokenPiece], items), encoder.vocabulary)
    elif isinstance(first, TextPiece):
        texts = (_known_text(piece, encoder) for piece in cast(Iterator[TextPiece], items))
        yield from _grouped(stretches(part.label, texts, encoder.tokenizer.backend_tokenizer))
    else:
        yield from _grouped(_units(items, source, encoder))


def batch_size(batch: Batch) -> int:
    """In characters, or in tokens where there is no text."""
    if isinstance(batch, Encoded):
        return len(batch.tokens)
    return sum(map(_characters, batch)) + _CHARACTERS_PER_UNIT * len(batch)


def _characters(unit: Unit) -> int:
    if isinstance(unit, Stretch):
        return len(unit.text)
    if isinstance(unit, Completion):
        return len(unit.prompt) + len(unit.completion)
    if isinstance(unit, Conversation):
        return sum(len(str(message.get("content"))) for message in unit.messages)
    return 0


def _grouped(units: Iterable[Unit]) -> Iterator[list[Unit]]:
    batch: list[Unit] = []
    size = 0
    for unit in units:
        batch.append(unit)
        size += _characters(unit) + _CHARACTERS_PER_UNIT
        if size >= BATCH_CHARACTERS:
            yield batch
            batch, size = [], 0
    if batch:
        yield batch


def _units(items: Iterable[Item], source: Source, encoder: Encoder) -> Iterator[Unit]:
    for unit in cast(Iterator[Recognised], recognise_all(items, source, encoder.task)):
        if not isinstance(unit, Document):
            yield unit
        elif unit.text.isspace():
            yield Stretch(unit.place, "")
        elif bad := _unknown_characters(unit, encoder):
            yield bad
        elif len(unit.text) <= STRETCH_CHARACTERS:
            yield Stretch(unit.place, unit.text)
        else:
            yield from stretches(unit.place, [unit.text], encoder.tokenizer.backend_tokenizer)


def _known_text(piece: TextPiece, encoder: Encoder) -> str:
    # A text file is one document, so there is no row to skip.
    if bad := _unknown_characters(piece, encoder):
        raise InputError(*astuple(bad.problem))
    return piece.text


def _unknown_characters(item: Document | TextPiece, encoder: Encoder) -> BadRecord | None:
    try:
        encoder.alphabet.require(item.text)
    except RowError as error:
        return error.at(item.place)
    return None
