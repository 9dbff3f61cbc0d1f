"""From conversations to examples."""

import json
from bisect import bisect_left, bisect_right
from collections.abc import Hashable, Sequence
from dataclasses import dataclass
from operator import itemgetter
from typing import TYPE_CHECKING

import numpy as np

from toolkit.console import warn
from toolkit.data.chat.alphabet import Alphabet
from toolkit.data.chat.frame import Frame, find_frame, token_pattern
from toolkit.data.chat.omissions import outline, require_all_shown
from toolkit.data.chat.spans import Span, answer_span
from toolkit.data.chat.template import ChatTemplate
from toolkit.data.records import BadRecord
from toolkit.data.rows import Example
from toolkit.data.shapes import Completion, Conversation
from toolkit.data.shapes.values import RowError

if TYPE_CHECKING:
    from tokenizers import Encoding
    from transformers import PreTrainedTokenizerBase


@dataclass(frozen=True, slots=True)
class _Rendered:
    text: str
    answers: list[Span]


class ChatEncoder:
    """Gives the ids of `apply_chat_template`, and trains each answer with its end-of-turn token."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        self._tokenizer = tokenizer
        self._templates: dict[bool, tuple[ChatTemplate, Frame]] = {}
        self._shown_in_full: set[Hashable] = set()
        added = tokenizer.added_tokens_decoder
        self._special_token = token_pattern(token.content for token in added.values() if token.special)
        self._added_token = token_pattern(token.content for token in added.values())
        self._swallowing_ids = {token_id for token_id, token in added.items() if token.rstrip}
        self._alphabet = Alphabet(tokenizer)
        self._has_warned = False

    def encode(self, items: Sequence[Completion | Conversation]) -> list[Example | BadRecord]:
        """One whole example for each item. A template that suits no conversation raises `InputError`."""
        rendered = [self._render(Conversation.of(item)) for item in items]
        texts = [entry.text for entry in rendered if isinstance(entry, _Rendered)]
        encodings = iter(self._tokenize(texts))
        return [self._example(entry, next(encodings)) if isinstance(entry, _Rendered) else entry for entry in rendered]

    def _render(self, conversation: Conversation) -> _Rendered | BadRecord:
        template, frame = self._template(with_tools=conversation.tools is not None)
        try:
            text = template.render(conversation.messages, conversation.tools)
            if (key := outline(conversation)) not in self._shown_in_full:
                require_all_shown(template, conversation)
                self._shown_in_full.add(key)
            answers = [answer_span(template, frame, conversation, text, index) for index in conversation.answers]
            self._alphabet.require(text)
            self._check_typed_tokens(conversation, text)
        except RowError as error:
            return error.at(conversation.place)
        return _Rendered(text, answers)

    def _template(self, with_tools: bool) -> tuple[ChatTemplate, Frame]:
        if with_tools not in self._templates:
            template = ChatTemplate(self._tokenizer, with_tools=with_tools)
            self._templates[with_tools] = template, find_frame(template)
        return self._templates[with_tools]

    def _check_typed_tokens(self, conversation: Conversation, text: str) -> None:
        """A special token typed in the text becomes that token, as at inference. The masks do not depend on it."""
        escapes = self._tokenizer.sanitize_control_tokens
        if self._has_warned and not escapes:
            return
        typed = json.dumps([conversation.messages, conversation.tools], ensure_ascii=False)
        if escapes and (token := self._added_token.search(typed)):
            at_inference = self._tokenizer.apply_chat_template(conversation.messages, conversation.tools)["input_ids"]
            if at_inference != self._tokenize([text])[0].ids:
                raise RowError(
                    f"The text contains the token {token[0]}, which this tokenizer escapes at inference.",
                    "Remove it from the text.",
                )
        if not self._has_warned and (token := self._special_token.search(typed)):
            self._has_warned = True
            warn(
                f"{conversation.place}: The text contains {token[0]}, which the model will see as that special token. "
                "The chat template already writes the tokens around each turn. Further rows like it are not listed."
            )

    def _tokenize(self, texts: list[str]) -> list["Encoding"]:
        if not texts:
            return []
        # The template writes BOS where the model wants one.
        return self._tokenizer(texts, add_special_tokens=False, return_attention_mask=False, verbose=False).encodings

    def _example(self, rendered: _Rendered, encoding: "Encoding") -> Example:
        ids, offsets = encoding.ids, encoding.offsets
        trained = np.zeros(len(ids), dtype=bool)
        for start, end in rendered.answers:
            first = bisect_right(offsets, start, key=itemgetter(1))
            # A header's last token may swallow the white space that the answer starts with.
            if offsets[first][0] < start and ids[first] in self._swallowing_ids:
                first += 1
            trained[first : bisect_left(offsets, end, key=itemgetter(0))] = True
        return Example(np.array(ids, dtype=np.int64), trained)
