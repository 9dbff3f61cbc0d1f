"""What records turn out to be."""

from dataclasses import dataclass
from typing import Any

Message = dict[str, Any]


@dataclass(frozen=True, slots=True)
class Document:
    """Plain text, which may be empty."""

    place: str
    text: str


@dataclass(frozen=True, slots=True)
class Completion:
    """One question and its answer."""

    place: str
    prompt: str
    completion: str


@dataclass(frozen=True, slots=True)
class Conversation:
    """Messages and tools as `apply_chat_template` takes them.

    `context_turns` holds the indices of messages that are shown to the model and never trained, whatever their role.
    """

    place: str
    messages: list[Message]
    tools: list[dict[str, Any]] | None = None
    context_turns: frozenset[int] = frozenset()

    @staticmethod
    def of(item: "Completion | Conversation") -> "Conversation":
        if isinstance(item, Conversation):
            return item
        turns = [{"role": "user", "content": item.prompt}, {"role": "assistant", "content": item.completion}]
        return Conversation(item.place, turns)

    @property
    def answers(self) -> list[int]:
        """The indices of the messages to train."""
        return [
            index
            for index, message in enumerate(self.messages)
            if message["role"] == "assistant" and index not in self.context_turns
        ]
