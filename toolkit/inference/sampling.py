"""Generating text."""

import secrets
from collections.abc import Callable
from dataclasses import dataclass

import torch
from tokenizers.decoders import DecodeStream
from transformers import PreTrainedModel, PreTrainedTokenizerBase
from transformers.generation import BaseStreamer

from toolkit.data.tokenizer import unknown_characters
from toolkit.errors import InputError
from toolkit.models.config import context_length

Emit = Callable[[str], object]
# Below this a draw is the likeliest token anyway, and dividing the logits may overflow.
_COLDEST = 1e-6


@dataclass(frozen=True)
class Sampling:
    max_new_tokens: int = 200
    temperature: float = 0.8
    """0 always takes the likeliest token."""
    top_k: int | None = None
    top_p: float | None = None
    seed: int | None = None


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase, prompt: str, place: str, *, chat: bool, context: int
) -> list[int]:
    if any("\ud800" <= character <= "\udfff" for character in prompt):  # How Python holds an argument's invalid bytes.
        raise InputError(place, "this is not valid text in the terminal's encoding.", "Type it again, in UTF-8.")
    if unknown := unknown_characters(tokenizer, prompt):
        shown = ", ".join(map(repr, unknown[:10]))
        raise InputError(place, f"the tokenizer has no token for {shown}.", "Use characters of the training text.")
    if chat and not tokenizer.chat_template:
        raise InputError("--chat", "this model has no chat template.", "Leave out --chat.")
    if chat:
        messages = [{"role": "user", "content": prompt}]
        ids = tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False)
    else:
        # In training an EOS comes before each document, so it is the prompt that says nothing.
        ids = tokenizer(prompt)["input_ids"] or [tokenizer.eos_token_id]
    if len(ids) > context:
        raise InputError(place, f"{len(ids)} tokens are more than the model's context of {context}.", "Shorten it.")
    return list(ids)


def usable_context(model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase) -> int:
    return min(context_length(model.config) or tokenizer.model_max_length, tokenizer.model_max_length)


class _Streamer(BaseStreamer):
    """Hands on each new token as text. Every call of `generate` also passes its prompt, as a matrix."""

    def __init__(self, tokenizer: PreTrainedTokenizerBase, prompt: list[int], stops: set[int], emit: Emit) -> None:
        self._tokenizer = tokenizer.backend_tokenizer
        self._decoder = DecodeStream(ids=prompt, skip_special_tokens=False)
        self._stops = stops
        self._emit = emit

    def put(self, value: torch.Tensor) -> None:
        if value.ndim == 1 and int(value) not in self._stops:
            self._emit(self._decoder.step(self._tokenizer, int(value)) or "")

    def end(self) -> None:
        """Text is handed on as soon as it is whole, so nothing is left."""


def generate(
    model: PreTrainedModel, tokenizer: PreTrainedTokenizerBase, prompt: list[int], how: Sampling, emit: Emit
) -> None:
    """Hand `emit` the text that follows `prompt`, in pieces as it is made, up to an end token."""
    own_stops = model.generation_config.eos_token_id
    stops = {tokenizer.eos_token_id, *(own_stops if isinstance(own_stops, list) else [own_stops])} - {None}
    # Everything is stated, since what is left unset would come from the model's own generation config.
    settings = {
        "do_sample": how.temperature >= _COLDEST,
        "repetition_penalty": 1.0,
        "eos_token_id": sorted(stops) or None,
        "pad_token_id": min(stops, default=0),
        "suppress_tokens": list(range(len(tokenizer), model.config.get_text_config().vocab_size)) or None,
        "streamer": _Streamer(tokenizer, prompt, stops, emit),
        "use_cache": True,
    }
    if how.temperature >= _COLDEST:
        settings |= {"temperature": how.temperature, "top_k": how.top_k or 0, "top_p": how.top_p or 1.0}
    torch.manual_seed(secrets.randbits(63) if how.seed is None else how.seed)
    context, window, left = usable_context(model, tokenizer), prompt, how.max_new_tokens
    while left > 0:
        count = min(left, context + 1 - len(window))
        inputs = torch.tensor([window], device=model.device)
        output = model.generate(inputs, attention_mask=torch.ones_like(inputs), max_new_tokens=count, **settings)
        if int(output[0, -1]) in stops:
            return
        # Once the context is full, the model goes on from the end of what it has written.
        window, left = output[0, -(context * 3 // 4) :].tolist(), left - count
