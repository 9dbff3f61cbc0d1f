"""What a template writes around an answer, learnt from conversations of our own.

Real conversations are never searched for headers or end tokens, since their text may contain both.
"""

import re
from collections.abc import Iterable
from dataclasses import dataclass
from os.path import commonprefix
from typing import Any

from toolkit.data.chat.template import TEMPLATE_KEY, USE_ANOTHER, ChatTemplate
from toolkit.data.shapes.kinds import Message
from toolkit.data.shapes.values import RowError
from toolkit.errors import InputError

MARK = "7304918265"
QUESTION = {"role": "user", "content": "Hello"}
ANSWER = {"role": "assistant", "content": MARK}
TOOL = {
    "type": "function",
    "function": {"name": "wait", "description": "Wait.", "parameters": {"type": "object", "properties": {}}},
}
_SYSTEM = {"role": "system", "content": "Be brief."}


@dataclass(frozen=True)
class Frame:
    """A last answer is rendered as: generation prompt, `header`, `opening`, content, `ending`, `tail`."""

    header: str
    """The turn's header, where the template has no generation prompt to write it."""
    opening: str
    """What the model writes before the content, such as a space or an empty thought."""
    ending: str
    """What the model writes after the content, up to the end of its turn."""
    end_token: str | None
    """The token that `ending` ends with, or None where it ends in ordinary text."""
    tail: str
    """What follows the turn, such as a newline."""


def find_frame(template: ChatTemplate) -> Frame:
    """Raises `InputError` for a template with which no conversation could be trained."""
    # Some templates insist on a system turn or on tools, and others refuse them.
    failures = []
    for tools in (None, [TOOL]):
        for question in ([QUESTION], [_SYSTEM, QUESTION]):
            try:
                return _probe(template, question, tools)
            except RowError as error:
                failures.append(error.cause)
    raise InputError(
        TEMPLATE_KEY, f"{failures[0]} It was one question and one answer.", f"Correct it, or {USE_ANOTHER}."
    )


def _probe(template: ChatTemplate, question: list[Message], tools: list[Any] | None) -> Frame:
    asked, prompt = template.render(question, tools), template.render(question, tools, prompt=True)
    before, shown, after = template.render([*question, ANSWER], tools).partition(MARK)
    if not shown:
        cause = "The chat template does not print the assistant's answer."
        raise InputError(TEMPLATE_KEY, cause, f"Print each message's `content` in it, or {USE_ANOTHER}.")
    if not after.strip():
        raise InputError(
            TEMPLATE_KEY,
            "The chat template writes nothing to end an answer, so the model would never learn to stop.",
            f"Write `{{{{ eos_token }}}}` after each of the assistant's turns, or {USE_ANOTHER}.",
        )
    lead = before[len(prompt) :] if before.startswith(prompt) else ""
    header = lead if prompt == asked and lead.strip() else ""
    try:
        continued = template.render([*question, ANSWER, QUESTION], tools, prompt=True).partition(MARK)[2]
    except RowError:
        continued = after
    last = _end_token(template, after, continued)
    end = last.end() if last else len(after.rstrip())
    return Frame(header, lead.removeprefix(header), after[:end], last[0] if last else None, after[end:])


def token_pattern(tokens: Iterable[str]) -> re.Pattern[str]:
    """Matches the longest of `tokens`, apart from those that are white space."""
    longest_first = sorted(filter(str.strip, tokens), key=len, reverse=True)
    return re.compile("|".join(map(re.escape, longest_first)) or "(?!)")


def _end_token(template: ChatTemplate, after: str, continued: str) -> re.Match[str] | None:
    """Among the tokens after a last answer, the one that ends the turn and not the whole conversation.

    `continued` is what follows the same answer when the conversation goes on.
    """
    tokens = list(token_pattern(template.tokenizer.get_added_vocab()).finditer(after))
    if len(tokens) < 2:
        return tokens[0] if tokens else None
    always_written = len(commonprefix([after, continued]))  # noqa: RUF071
    for token in tokens:
        if token[0] == template.tokenizer.eos_token and token.end() <= always_written:
            return token
    return tokens[-1] if tokens[-1].end() <= always_written == len(after) else tokens[0]
