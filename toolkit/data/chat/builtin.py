"""The chat templates that come with the toolkit. Both end an answer with EOS, so they need no new tokens."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase

DEFAULT_TEMPLATE = "basic"

_BASIC = r"""
{%- if tools %}
    {{- '### Tools:\n' }}
    {%- for tool in tools %}{{ tool | tojson + '\n' }}{% endfor %}
    {{- '\n' }}
{%- endif %}
{%- for message in messages %}
    {{- '### ' + message.role | capitalize + ':\n' }}
    {%- if message.reasoning_content %}{{ '<think>\n' + message.reasoning_content + '\n</think>\n' }}{% endif %}
    {{- message.content or '' }}
    {%- for call in message.tool_calls or [] %}
        {%- if message.content or not loop.first %}{{ '\n' }}{% endif %}
        {{- '<tool_call>' + {'name': call.function.name, 'arguments': call.function.arguments} | tojson }}
        {{- '</tool_call>' }}
    {%- endfor %}
    {%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
    {{- '\n\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Assistant:\n' }}{% endif %}"""

_PLAIN = """
{%- for message in messages %}
    {{- message.content }}
    {%- if message.role == 'assistant' %}{{ eos_token }}{% endif %}
{%- endfor %}"""

BUILTIN_TEMPLATES = {"basic": _BASIC, "plain": _PLAIN}


def builtin_template(name: str, tokenizer: "PreTrainedTokenizerBase") -> str:
    """The template `name`, which starts with BOS if `tokenizer` starts plain text with it."""
    adds_bos = tokenizer.bos_token_id is not None and tokenizer.encode("")[:1] == [tokenizer.bos_token_id]
    return ("{{- bos_token }}" + BUILTIN_TEMPLATES[name]) if adds_bos else BUILTIN_TEMPLATES[name].lstrip()
