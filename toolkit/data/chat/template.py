"""Rendering with a tokenizer's chat template, the same way on any day."""

import re
from datetime import datetime
from typing import TYPE_CHECKING, Any

from jinja2 import TemplateSyntaxError

from toolkit.data.chat.builtin import DEFAULT_TEMPLATE, builtin_template
from toolkit.data.shapes.kinds import Message
from toolkit.data.shapes.values import RowError
from toolkit.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

TEMPLATE_KEY = "tokenizer.chat_template"
PINNED_DATE = datetime(2025, 1, 1)
USE_ANOTHER = f"set `{TEMPLATE_KEY}` to another template, such as `{DEFAULT_TEMPLATE}`"

_CLOCK_CALL = re.compile(r"""\bstrftime_now\s*\(\s*(?:format\s*=\s*)?(["'])(.*?)\1\s*\)""")


def pin_date(source: str) -> str:
    """`source` with each reading of the clock replaced by a fixed date."""
    pinned = _CLOCK_CALL.sub(lambda call: call[1] + PINNED_DATE.strftime(call[2]) + call[1], source)
    if re.search(r"\bstrftime_now\s*\(", pinned):
        raise InputError(
            TEMPLATE_KEY,
            "The chat template reads the clock with a computed format, so the data would change from day to day.",
            "Give a copy of the template that calls `strftime_now` with a literal format, or not at all.",
        )
    return pinned


class ChatTemplate:
    """The template that `apply_chat_template` picks for chats with or without tools, else the default one."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase", *, with_tools: bool = False) -> None:
        self.tokenizer = tokenizer
        if not tokenizer.chat_template:
            self._source = builtin_template(DEFAULT_TEMPLATE, tokenizer)
            return
        try:
            self._source = pin_date(tokenizer.get_chat_template(tools=[] if with_tools else None))
        except ValueError as error:
            cause = "The tokenizer has several chat templates, and none is the default."
            raise InputError(TEMPLATE_KEY, cause, "Set this key to the file of one of them.") from error

    def render(self, messages: list[Message], tools: list[Any] | None = None, *, prompt: bool = False) -> str:
        """The text of `messages`; with `prompt`, as it stands when the model is asked for the next turn."""
        try:
            return self.tokenizer.apply_chat_template(
                messages, tools=tools, chat_template=self._source, add_generation_prompt=prompt, tokenize=False
            )
        except TemplateSyntaxError as error:
            cause = f"Line {error.lineno} of the chat template is not valid Jinja: {_sentence(error.message)}"
            raise InputError(TEMPLATE_KEY, cause, "Correct the template.") from error
        except Exception as error:  # A template is a program, and can fail in any way.
            # A tool call may come without content, which some templates need to be an empty string.
            if any("content" not in message for message in messages):
                return self.render([{"content": "", **message} for message in messages], tools, prompt=prompt)
            cause = f"The chat template rejects the conversation: {_sentence(error)}"
            raise RowError(cause, f"Change the conversation, or {USE_ANOTHER}.") from error


def _sentence(reason: object) -> str:
    return str(reason).rstrip(".!") + "."
