"""Finding the parts of a conversation that a template leaves out without complaint, such as tools."""

from collections.abc import Hashable
from typing import Any

from toolkit.data.chat.frame import MARK
from toolkit.data.chat.template import USE_ANOTHER, ChatTemplate
from toolkit.data.shapes import Conversation
from toolkit.data.shapes.values import RowError

_REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")


def outline(conversation: Conversation) -> Hashable:
    """Equal for conversations of which a template leaves out the same parts."""
    turns = tuple(
        (message["role"], len(message.get("tool_calls", ())), *(key for key, value in message.items() if value))
        for message in conversation.messages
    )
    return turns, len(conversation.tools or ()), conversation.context_turns


def require_all_shown(template: ChatTemplate, conversation: Conversation) -> None:
    """Render the conversation with a mark in place of each part, and look for every mark."""
    parts: dict[str, str] = {}

    def mark(part: str) -> str:
        text = f"{MARK}{len(parts):06}"
        parts[text] = part
        return text

    def renamed(function: dict[str, Any], part: str) -> dict[str, Any]:
        return {**function, "function": {**function["function"], "name": mark(part)}}

    messages = [dict(message) for message in conversation.messages]
    answers = set(conversation.answers)
    for index, message in enumerate(messages):
        turn = f"turn {index + 1} ({message['role']})"
        if message.get("content"):
            message["content"] = mark(f"the text of {turn}")
        if calls := message.get("tool_calls"):
            message["tool_calls"] = [renamed(call, f"a tool call of {turn}") for call in calls]
        # Inference drops the reasoning of earlier turns too, so only that of trained turns must be shown.
        if index in answers and (keys := [key for key in _REASONING_KEYS if message.get(key)]):
            message.update(dict.fromkeys(keys, mark(f"the reasoning of {turn}")))
    tools = [renamed(tool, "the list of tools") for tool in conversation.tools or ()]

    text = template.render(messages, tools or None)
    for placeholder, part in parts.items():
        if placeholder not in text:
            raise RowError(f"The chat template leaves out {part}.", f"Remove that from the data, or {USE_ANOTHER}.")
