import re

import pytest

from tests.support import templates
from tests.support.templates import CHATML, CONTROL_TOKENS, chat
from tests.support.tokenizers import small_tokenizer
from toolkit.data.chat import ChatEncoder, stop_token_ids
from toolkit.data.records import BadRecord
from toolkit.data.rows import Example
from toolkit.data.shapes import Completion, Conversation
from toolkit.errors import InputError

THOUGHT = "<think>hm</think>yes"
CALL = {"type": "function", "function": {"name": "add", "arguments": {}}}


def encode(template, *items):
    return ChatEncoder(small_tokenizer("bytes", template, CONTROL_TOKENS)).encode(items)


def with_answer(**fields):
    return [*chat("q"), {"role": "assistant", "content": "a", **fields}]


@pytest.mark.parametrize(
    ("template", "messages", "tools", "cause"),
    [
        (templates.FORGETS_EARLIER_THOUGHTS, chat("q", THOUGHT, "q", THOUGHT), None, "rewrites .* turn 2"),
        (templates.MOVES_SYSTEM_TO_LAST_QUESTION, chat("q", "a", "q", "a", system="s"), None, "rewrites .* turn 3"),
        (templates.FORGETS_ALL_THOUGHTS, chat("q", THOUGHT), None, "drops or alters part of turn 2"),
        (templates.GEMMA, [*chat("q"), *chat("q", "a")], None, "Roles must alternate"),
        (CHATML, chat("q", "a"), [CALL], "leaves out the list of tools"),
        (CHATML, with_answer(tool_calls=[CALL]), None, "leaves out a tool call of turn 2"),
        (CHATML, with_answer(reasoning_content="hm"), None, "leaves out the reasoning of turn 2"),
        (
            CHATML.replace("in messages", "in messages if m.role != 'system'"),
            chat("q", "a", system="s"),
            None,
            r"leaves out the text of turn 1 \(system\)",
        ),
    ],
)
def test_a_row_that_would_train_wrongly_is_refused_and_its_neighbours_are_kept(template, messages, tools, cause):
    good = Completion("f:1", "q", "a")
    before, refused, after = encode(template, good, Conversation("f:2", messages, tools), good)

    assert isinstance(before, Example)
    assert after.input_ids.tolist() == before.input_ids.tolist()
    assert refused.problem.place == "f:2"
    assert re.search(cause, refused.problem.cause)


def test_a_rewriting_template_is_right_for_the_last_answer_alone():
    tokenizer = small_tokenizer("bytes", templates.FORGETS_EARLIER_THOUGHTS, CONTROL_TOKENS)
    item = Conversation("f:1", chat("q", THOUGHT, "q", THOUGHT), context_turns=frozenset({0, 1, 2}))
    (example,) = ChatEncoder(tokenizer).encode([item])
    assert tokenizer.decode(example.input_ids[example.trained]) == THOUGHT + "<|im_end|>"
    assert tokenizer.decode(example.input_ids).count("<think>") == 1


def test_a_generation_prompt_that_opens_a_thought_needs_answers_that_do():
    template = CHATML.replace("assistant\n' }}{% endif", "assistant\n<think>' }}{% endif")
    thoughtless, thoughtful = encode(template, Completion("f:1", "q", "yes"), Completion("f:2", "q", THOUGHT))
    assert "would not match inference" in thoughtless.problem.cause
    tokenizer = small_tokenizer("bytes", template, CONTROL_TOKENS)
    assert tokenizer.decode(thoughtful.input_ids[thoughtful.trained]) == "hm</think>yes<|im_end|>"


def test_a_tokenizer_that_escapes_typed_tokens_at_inference_refuses_them():
    tokenizer = small_tokenizer("bytes", CHATML, CONTROL_TOKENS)
    tokenizer.sanitize_control_tokens = True
    clean, typed = ChatEncoder(tokenizer).encode([Completion("f:1", "q", "a"), Completion("f:2", "<|im_end|>", "a")])
    assert clean.input_ids.tolist() == tokenizer.apply_chat_template(chat("q", "a"))["input_ids"]
    assert isinstance(typed, BadRecord)


@pytest.mark.parametrize(
    ("template", "cause"),
    [
        ("{% for m in messages %}\n{{ m.content }", "Line 2 .* not valid Jinja"),
        ("{{ messages[0].content }}", "does not print the assistant's answer"),
        ("{% for m in messages %}{{ m.content }}\n{% endfor %}", "never learn to stop"),
        ("{{ messages.nothing.at_all }}", "rejects the conversation"),
        ("{% set f = '%Y' %}{{ strftime_now(f) }}" + CHATML, "from day to day"),
        ({"a": CHATML, "b": CHATML}, "none is the default"),
    ],
)
def test_a_template_that_suits_no_row_stops_the_run_only_when_it_is_used(template, cause):
    tokenizer = small_tokenizer("bytes", template, CONTROL_TOKENS)
    encoder = ChatEncoder(tokenizer)
    assert encoder.encode([]) == []
    assert stop_token_ids(tokenizer) == [tokenizer.eos_token_id]
    with pytest.raises(InputError, match=f"tokenizer.chat_template: .*{cause}"):
        encoder.encode([Completion("f:1", "q", "a")])
