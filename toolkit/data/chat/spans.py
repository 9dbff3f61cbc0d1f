"""Where the answers lie in a rendered conversation.

An answer is what the template adds to the prompt that inference would give for that turn. It is trained only if
the whole conversation begins with exactly that prompt and that answer, so training sees what inference will.
"""

from toolkit.data.chat.frame import ANSWER, MARK, Frame
from toolkit.data.chat.template import TEMPLATE_KEY, USE_ANOTHER, ChatTemplate
from toolkit.data.shapes import Conversation
from toolkit.data.shapes.values import RowError

Span = tuple[int, int]


def answer_span(template: ChatTemplate, frame: Frame, conversation: Conversation, text: str, index: int) -> Span:
    """The characters of message `index` and its end-of-turn token in `text`, the whole conversation."""
    messages, tools = conversation.messages, conversation.tools
    if index:
        prompt = template.render(messages[:index], tools, prompt=True) + frame.header
    else:  # An empty conversation cannot be rendered.
        prompt = template.render([ANSWER], tools).partition(MARK)[0].removesuffix(frame.opening)
    answered = text if index == len(messages) - 1 else template.render(messages[: index + 1], tools)
    answered = answered.removesuffix(frame.tail).rstrip()

    if not answered.startswith(prompt) or len(answered) == len(prompt):
        raise RowError(
            f"The chat template prompts for turn {index + 1} with other text than it writes before that turn once it "
            "is answered, so training would not match inference.",
            f"Set `{TEMPLATE_KEY}` to a template whose generation prompt is the start of the answered turn.",
        )
    if not text.startswith(answered):
        raise RowError(
            f"The chat template rewrites the conversation up to turn {index + 1} once later turns follow, "
            "so training would not match inference.",
            f"Give each answer a row of its own, with the turns before it as a `prompt` list, or {USE_ANOTHER}.",
        )
    if not _contains(answered, messages[index].get("content", "")):
        raise RowError(
            f"The chat template drops or alters part of turn {index + 1}, so it would not be trained as written.",
            f"Remove that part from the turn, or {USE_ANOTHER}.",
        )
    return len(prompt), len(answered)


def _contains(text: str, content: str) -> bool:
    """Templates may trim and re-space what they are given."""
    return content.strip() in text or "".join(content.split()) in "".join(text.split())
