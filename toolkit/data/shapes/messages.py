"""OpenAI and ShareGPT messages and tools, brought to the one form that chat templates read."""

import json
from collections.abc import Mapping
from typing import Any

from toolkit.data.shapes.kinds import Message
from toolkit.data.shapes.values import RowError, as_list, as_plain_json, as_structure, as_text, is_blank

_ROLES = {
    **dict.fromkeys(["system", "developer"], "system"),
    **dict.fromkeys(["user", "human"], "user"),
    **dict.fromkeys(["assistant", "gpt", "chatgpt", "bard", "bing", "model", "function_call"], "assistant"),
    **dict.fromkeys(["tool", "function", "function_response", "observation", "ipython"], "tool"),
}
_TEXT_PARTS = ("text", "input_text", "output_text")
_MESSAGE_FORM = 'Write each as {"role": "user", "content": "..."} or {"from": "human", "value": "..."}.'


def is_padded(turns: list[Any]) -> bool:
    """Whether the row went through Arrow, which gives every object the keys of all others, as nulls.

    Nobody writes `tool_calls: null` on a user's turn, so that tells padding from nulls that are meant.
    """
    return any(
        isinstance(turn, Mapping) and turn.get("role") == "user" and turn.get("tool_calls", ()) is None
        for turn in turns
    )


def read_message(turn: Any, what: str, padded: bool) -> Message:
    """One turn. Keys that are not known here, such as `name` or `reasoning_content`, are left for the template."""
    if not isinstance(turn, Mapping):
        raise RowError(f"{what} is not an object.", _MESSAGE_FORM)
    rest = {key: value for key, value in turn.items() if value is not None}
    speaker, content = _take(rest, what, "role", "from"), _take(rest, what, "content", "value")
    calls = as_list(_take(rest, what, "tool_calls"), f"`tool_calls` of {what}")
    if older_call := _take(rest, what, "function_call"):
        calls.append(older_call)
    if speaker is None:
        raise RowError(f"{what} has no role.", _MESSAGE_FORM)
    speaker = str(speaker).strip().lower()
    if speaker not in _ROLES:
        raise RowError(f"{what} has the unknown role `{speaker}`.", "Use system, user, assistant or tool.")
    if speaker == "function_call":
        called = as_structure(content, what)
        calls, content = called if isinstance(called, list) else [called], None

    message: Message = {"role": _ROLES[speaker]}
    if content is not None or not calls:
        message["content"] = _read_content(content, message["role"], f"the content of {what}")
    if calls:
        if message["role"] != "assistant":
            raise RowError(f"{what} calls a tool, and is not the assistant's.", "Move the call to an assistant turn.")
        message["tool_calls"] = [_read_call(call, f"a tool call in {what}", padded) for call in calls]
    return {**message, **as_plain_json(rest)} if rest else message


def read_tools(value: Any, padded: bool) -> list[dict[str, Any]] | None:
    tools = []
    for listed in as_list(value, "`tools`"):
        tool = _wrapped_function(as_structure(listed, "a tool"), "a tool")
        if "parameters" in tool["function"]:
            tool["function"]["parameters"] = as_structure(tool["function"]["parameters"], "a tool's `parameters`")
        # In a JSON Schema a null means something under these keys alone.
        meant = () if padded else ("default", "const")
        tools.append(tool if isinstance(value, str) else _without_nulls(tool, meant))
    return as_plain_json(tools) if tools else None


def _take(fields: dict[str, Any], what: str, *names: str) -> Any:
    keys = [key for key in fields if str(key).lower() in names]
    if len(keys) > 1:
        raise RowError(f"{what} has both `{keys[0]}` and `{keys[1]}`.", "Keep one of them.")
    return fields.pop(keys[0]) if keys else None


def _read_content(content: Any, role: str, what: str) -> str:
    if isinstance(content, list | tuple):
        if content and all(isinstance(part, Mapping) and part.get("type") in _TEXT_PARTS for part in content):
            return "".join(as_text(part.get("text"), what) for part in content)
        if role != "tool":
            raise RowError(
                f"{what} is a list that holds something other than text parts.",
                'Only text can be trained: use a string, or parts such as {"type": "text", "text": "..."}.',
            )
    if role == "tool" and isinstance(content, list | tuple | Mapping):
        return json.dumps(as_plain_json(content), ensure_ascii=False)
    return as_text(content, what)


def _read_call(value: Any, what: str, padded: bool) -> dict[str, Any]:
    call = _wrapped_function(as_structure(value, what), what)
    given = call["function"].get("arguments")
    # Templates print arguments with `tojson`, which would quote a JSON string a second time.
    arguments = {} if is_blank(given) else as_structure(given, f"`arguments` of {what}")
    if not isinstance(arguments, Mapping):
        raise RowError(f"`arguments` of {what} is not an object.", 'Write them as {"name": value}.')
    call["function"]["arguments"] = _without_nulls(arguments) if padded and not isinstance(given, str) else arguments
    return as_plain_json(call)


def _wrapped_function(value: Any, what: str) -> dict[str, Any]:
    """A copy of a tool or a call as `{type: function, function: {name: ...}}`, which older data leaves unwrapped."""
    outer = _present(value)
    if "function" not in outer:
        kept = {"type": outer.pop("type", "function")} | ({"id": outer.pop("id")} if "id" in outer else {})
        outer = {**kept, "function": outer}
    outer["function"] = _present(outer["function"])
    if not isinstance(outer["function"].get("name"), str):
        raise RowError(f"{what} names no function.", 'Write it as {"type": "function", "function": {"name": ...}}.')
    return outer


def _present(value: Any) -> dict[str, Any]:
    return {key: item for key, item in value.items() if item is not None} if isinstance(value, Mapping) else {}


def _without_nulls(value: Any, meant: tuple[str, ...] = ()) -> Any:
    if isinstance(value, Mapping):
        return {key: _without_nulls(item, meant) for key, item in value.items() if item is not None or key in meant}
    if isinstance(value, list | tuple):
        return [_without_nulls(item, meant) for item in value]
    return value
