"""The tokens at which generation should stop."""

from contextlib import suppress
from typing import TYPE_CHECKING

from toolkit.data.chat.frame import MARK, QUESTION, TOOL, Frame, find_frame, token_pattern
from toolkit.data.chat.template import ChatTemplate
from toolkit.data.shapes.values import RowError
from toolkit.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def stop_token_ids(tokenizer: "PreTrainedTokenizerBase") -> list[int]:
    """EOS, then the tokens with which the chat template ends an answer and a tool call, where those differ."""
    tokens = [tokenizer.eos_token]
    # A template that cannot be trained with is refused where it is used; pretraining only carries it along.
    with suppress(InputError, RowError):
        tokens.append(find_frame(ChatTemplate(tokenizer)).end_token)
        for_tools = ChatTemplate(tokenizer, with_tools=True)
        frame = find_frame(for_tools)
        tokens.append(frame.end_token)
        tokens.append(_tool_call_end(for_tools, frame))
    return tokenizer.convert_tokens_to_ids([token for token in dict.fromkeys(tokens) if token])


def _tool_call_end(template: ChatTemplate, frame: Frame) -> str | None:
    call = {"type": "function", "id": "call00000", "function": {"name": MARK, "arguments": {}}}
    text = template.render([QUESTION, {"role": "assistant", "tool_calls": [call]}], [TOOL])
    turn = text.removesuffix(frame.tail).rstrip()
    tokens = token_pattern(template.tokenizer.get_added_vocab()).finditer(turn)
    return next((token[0] for token in tokens if token.end() == len(turn) and MARK in turn), None)
