"""From a record to a document, a completion or a conversation."""

from collections.abc import Iterable, Iterator
from typing import Any

from toolkit.data.records import BadRecord, Item, Record, TextPiece, TokenPiece
from toolkit.data.shapes.columns import ALPACA, COMPLETION, TEXT, ColumnsError, find_shape, plain_text_in_sft
from toolkit.data.shapes.kinds import Completion, Conversation, Document
from toolkit.data.shapes.left_out import warn_of_left_out
from toolkit.data.shapes.messages import is_padded, read_message, read_tools
from toolkit.data.shapes.values import RowError, as_list, as_text, is_blank
from toolkit.errors import InputError
from toolkit.recipe.source import Source

Recognised = Document | Completion | Conversation | BadRecord

_ROWS_TO_JUDGE_A_FILE = 100
# Masking renders a conversation once more for every answer, so its cost grows with the square of the turns.
_MAX_TURNS = 2000


def recognise_all(items: Iterable[Item], source: Source, task: str) -> Iterator[Recognised | TextPiece | TokenPiece]:
    """The items of one file, in order, with each record recognised.

    Wrong columns are a fault of the file, and raise `InputError`, if none of its first rows has right ones.
    Otherwise they are a fault of the row.
    """
    doubtful: list[BadRecord] = []
    file_fault: InputError | None = None
    has_shape = False
    for item in items:
        found: Recognised | TextPiece | TokenPiece
        if isinstance(item, Record):
            try:
                found, has_shape = _recognise(item, source, task), True
            except ColumnsError as error:
                found = error.at(item.place)
                file_fault = file_fault or error.in_file(item.place)
        elif task == "sft" and not isinstance(item, BadRecord):
            raise plain_text_in_sft().in_file(item.place)
        else:
            found = item
        if file_fault and not has_shape and isinstance(found, BadRecord):
            doubtful.append(found)
            if len(doubtful) == _ROWS_TO_JUDGE_A_FILE:
                break
        else:
            yield from doubtful
            doubtful.clear()
            yield found
    if file_fault and not has_shape:
        raise file_fault


def _recognise(record: Record, source: Source, task: str) -> Recognised:
    shape, columns = find_shape(tuple(record.fields), tuple(source.columns.items()), task)
    warn_of_left_out(record.fields, shape, columns, source)
    try:
        if shape is TEXT:
            return Document(record.place, as_text(record.fields[columns["text"]], f"`{columns['text']}`"))
        row = _Row(record, columns)
        item = row.completion() if shape is COMPLETION else row.alpaca() if shape is ALPACA else row.chat()
        if task == "sft":
            _require_answers(Conversation.of(item))
    except RowError as error:
        return error.at(record.place)
    return item


class _Row:
    """A record whose cells are known by the part they play."""

    def __init__(self, record: Record, columns: dict[str, str]) -> None:
        self._place = record.place
        self._cells = {part: record.fields[column] for part, column in columns.items()}
        self._names = {part: f"`{column}`" for part, column in columns.items()}

    def completion(self) -> Completion | Conversation:
        if not any(isinstance(self._cells[part], list | tuple) for part in COMPLETION.required):
            return self._exchange(self._text("prompt"), self._text("completion"))
        prompt, completion = self._turns("prompt", "user"), self._turns("completion", "assistant")
        return self._conversation(prompt + completion, context=len(prompt))

    def alpaca(self) -> Completion | Conversation:
        paragraphs = [self._text("instruction"), self._optional_text("input")]
        history = []
        for pair in as_list(self._cells.get("history"), "the history"):
            if not isinstance(pair, list | tuple) or len(pair) != 2:
                raise RowError("The history is not a list of pairs.", 'Write it as [["question", "answer"], ...].')
            history += _pair_of_turns(*pair)
        prompt, completion = "\n\n".join(filter(None, paragraphs)), self._text("output")
        if history:
            return self._conversation(history + _pair_of_turns(prompt, completion))
        return self._exchange(prompt, completion)

    def chat(self) -> Conversation:
        return self._conversation(self._list("messages"))

    def _exchange(self, prompt: str, completion: str) -> Completion | Conversation:
        if is_blank(self._cells.get("system")) and is_blank(self._cells.get("tools")):
            return Completion(self._place, prompt, completion)
        return self._conversation(_pair_of_turns(prompt, completion))

    def _conversation(self, turns: list[Any], context: int = 0) -> Conversation:
        """The first `context` turns are not trained."""
        if len(turns) > _MAX_TURNS:
            raise RowError(f"The conversation has more than the limit of {_MAX_TURNS:,} turns.", "Split it.")
        padded = is_padded(turns)
        messages = [read_message(turn, f"turn {number}", padded) for number, turn in enumerate(turns, 1)]
        if system := self._optional_text("system"):
            if messages[0]["role"] != "system":
                messages.insert(0, {"role": "system", "content": system})
                context += 1
            elif messages[0]["content"] != system:
                raise RowError(f"{self._names['system']} and turn 1 give different system prompts.", "Keep one.")
        weights = [message.pop("weight", 1) for message in messages]
        if any(weight not in (0, 1) for weight in weights):
            raise RowError("A turn has a `weight` other than 0 or 1.", "Use 0 to leave a turn untrained, or 1.")
        untrained = frozenset(index for index, weight in enumerate(weights) if index < context or weight == 0)
        return Conversation(self._place, messages, read_tools(self._cells.get("tools"), padded), untrained)

    def _turns(self, part: str, role: str) -> list[Any]:
        if isinstance(self._cells[part], list | tuple):
            return self._list(part)
        return [{"role": role, "content": self._text(part)}]

    def _list(self, part: str) -> list[Any]:
        if turns := as_list(self._cells[part], self._names[part]):
            return turns
        raise RowError(f"{self._names[part]} holds no messages.", "Give it some, or remove the row.")

    def _text(self, part: str) -> str:
        return as_text(self._cells[part], self._names[part])

    def _optional_text(self, part: str) -> str:
        return "" if is_blank(self._cells.get(part)) else self._text(part)


def _pair_of_turns(question: Any, answer: Any) -> list[dict[str, Any]]:
    return [{"role": "user", "content": question}, {"role": "assistant", "content": answer}]


def _require_answers(conversation: Conversation) -> None:
    for index in conversation.answers:
        message = conversation.messages[index]
        if "tool_calls" not in message and is_blank(message["content"]):
            raise RowError(
                f"The answer (turn {index + 1}) is empty, which would teach the model to say nothing.",
                "Write the answer, or remove the row.",
            )
