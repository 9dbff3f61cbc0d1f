"""Tokenising one batch, which is the work that is spread over the cores."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import accumulate
from typing import TYPE_CHECKING

import numpy as np

from toolkit.data.chat import ChatEncoder
from toolkit.data.chat.alphabet import Alphabet
from toolkit.data.encoding.text import Stretch
from toolkit.data.records import BadRecord
from toolkit.data.shapes import Completion, Conversation
from toolkit.data.store.shard import Encoded, token_type

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

Unit = Stretch | Completion | Conversation | BadRecord


@dataclass(frozen=True)
class Vocabulary:
    """`bos` is what the tokenizer itself puts before a text, which may be nothing."""

    size: int
    bos: tuple[int, ...]
    eos: int

    @classmethod
    def of(cls, tokenizer: "PreTrainedTokenizerBase") -> "Vocabulary":
        # EOS is the one text that every tokenizer can encode. The mask marks only what was added around it.
        framed = tokenizer(tokenizer.eos_token, return_special_tokens_mask=True)
        bos = framed["input_ids"][: framed["special_tokens_mask"].index(0)]
        return cls(max(tokenizer.get_vocab().values()) + 1, tuple(bos), tokenizer.eos_token_id)

    @property
    def token_type(self) -> np.dtype:
        return token_type(self.size)


class Encoder:
    """Turns units into a stretch of a shard. It keeps nothing between batches, so any worker may take any."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", task: str) -> None:
        self.tokenizer = tokenizer
        self.task = task
        self._chat = ChatEncoder(tokenizer)
        # A tokenizer.json may have these switched on, and transformers switches them off only in its own calls.
        tokenizer.backend_tokenizer.no_truncation()
        tokenizer.backend_tokenizer.no_padding()

    @cached_property
    def vocabulary(self) -> Vocabulary:
        return Vocabulary.of(self.tokenizer)

    @cached_property
    def alphabet(self) -> Alphabet:
        return Alphabet(self.tokenizer)

    def encode(self, units: Sequence[Unit]) -> Encoded:
        texts = iter(self._tokenise([unit for unit in units if isinstance(unit, Stretch)]))
        chats = [unit for unit in units if isinstance(unit, Completion | Conversation)]
        examples = iter(self._chat.encode(chats))
        pieces, ended, masks, places, problems, blank = [], [], [], [], [], 0
        for unit in units:
            if isinstance(unit, Stretch):
                if (ids := self._frame(unit, next(texts))) is None:
                    blank += 1
                    continue
            elif isinstance(unit, BadRecord):
                problems.append(unit.problem)
                continue
            elif isinstance(example := next(examples), BadRecord):
                problems.append(example.problem)
                continue
            else:
                ids = example.input_ids.tolist()
                masks.append(example.trained)
                if self.task == "pretrain" and ids[-1] != self.vocabulary.eos:
                    ids.append(self.vocabulary.eos)
            pieces.append(np.array(ids, self.vocabulary.token_type))
            ended.append(not isinstance(unit, Stretch) or unit.ends)
            if ended[-1]:
                places.append(unit.place)
        ends = [end for end, is_end in zip(accumulate(map(len, pieces)), ended, strict=True) if is_end]
        tokens = np.concatenate([np.empty(0, self.vocabulary.token_type), *pieces])
        trained = np.concatenate([np.empty(0, bool), *masks]) if self.task == "sft" else None
        return Encoded(tokens, ends, places, trained, blank, problems)

    def _tokenise(self, stretches: Sequence[Stretch]) -> list[list[int]]:
        texts = [stretch.context + stretch.text for stretch in stretches]
        # The backend's own call skips the offsets and masks that transformers would build.
        encodings = self.tokenizer.backend_tokenizer.encode_batch_fast(texts, add_special_tokens=False)
        return [encoding.ids for encoding in encodings]

    def _frame(self, stretch: Stretch, ids: list[int]) -> list[int] | None:
        """A stretch's ids with the BOS and EOS that are due, or None for a blank document."""
        if stretch.starts and stretch.ends and not ids:
            return None
        del ids[: stretch.context_tokens]
        if stretch.starts:
            ids[:0] = self.vocabulary.bos
        if stretch.ends:
            ids.append(self.vocabulary.eos)
        return ids
