"""From what a user types to the tokens that the model is given."""

from collections.abc import Sequence

from jinja2 import TemplateError
from transformers import PreTrainedTokenizerBase

from toolkit.data.shapes.kinds import Message
from toolkit.data.tokenizer import unknown_characters
from toolkit.errors import InputError


def encode_prompt(
    tokenizer: PreTrainedTokenizerBase, prompt: str, place: str, *, chat: bool, context: int
) -> list[int]:
    return Dialogue(tokenizer, context, chat=chat).ask(prompt, place)


class Dialogue:
    """A chat remembers as many of its exchanges as fit the context. A plain prompt stands alone."""

    def __init__(
        self, tokenizer: PreTrainedTokenizerBase, context: int, *, chat: bool, system: str | None = None
    ) -> None:
        if chat and not tokenizer.chat_template:
            raise InputError("--chat", "this model has no chat template.", "Leave out --chat.")
        if system is not None and not chat:
            raise InputError("--system", "only a chat has a system prompt.", "Add --chat, or leave out --system.")
        self.chat = chat
        self.forgotten = 0
        """How many exchanges the last prompt has pushed out of the context."""
        self._tokenizer = tokenizer
        self._context = context
        self._opening: list[Message] = []
        self._turns: list[Message] = []
        if system is not None:
            self._require_known(system, "--system")
            self._opening.append({"role": "system", "content": system})

    def ask(self, prompt: str, place: str, room: int = 0) -> list[int]:
        """The tokens to continue. Old exchanges give way until `room` is left for the answer."""
        self._require_known(prompt, place)
        turns = self._turns
        ids = self._encode(turns, prompt, place)
        while turns and len(ids) + room > self._context:
            turns = turns[2:]
            ids = self._encode(turns, prompt, place)
        if len(ids) > self._context:
            cause = f"{len(ids)} tokens are more than the model's context of {self._context}."
            raise InputError(place, cause, "Shorten it.")
        self.forgotten, self._turns = (len(self._turns) - len(turns)) // 2, turns
        return ids

    def remember(self, prompt: str, answer: str) -> None:
        if self.chat:
            self._turns += [{"role": "user", "content": prompt}, {"role": "assistant", "content": answer}]

    def _encode(self, turns: Sequence[Message], prompt: str, place: str) -> list[int]:
        tokenizer = self._tokenizer
        if not self.chat:
            # In training an EOS comes before each document, so it is the prompt that says nothing.
            return tokenizer(prompt)["input_ids"] or [tokenizer.eos_token_id]
        messages = [*self._opening, *turns, {"role": "user", "content": prompt}]
        try:
            text = tokenizer.apply_chat_template(messages, add_generation_prompt=True, tokenize=False)
        except TemplateError as error:
            remedy = "Leave out --system." if self._opening else "Leave out --chat."
            raise InputError(place, f"the model's chat template refuses this: {error}", remedy) from error
        self._require_known(text, "the chat template")
        return list(tokenizer.apply_chat_template(messages, add_generation_prompt=True, return_dict=False))

    def _require_known(self, text: str, place: str) -> None:
        if any("\ud800" <= character <= "\udfff" for character in text):  # How Python holds invalid bytes.
            raise InputError(place, "this is not valid text in the terminal's encoding.", "Type it again, in UTF-8.")
        if lacking := unknown_characters(self._tokenizer, text) or self._unspelt(text):
            shown = ", ".join(map(repr, lacking[:10]))
            raise InputError(place, f"the tokenizer has no token for {shown}.", "Use characters of the training text.")

    def _unspelt(self, text: str) -> list[str]:
        return [character for character in dict.fromkeys(text) if is_lost(self._tokenizer, character)]


def is_lost(tokenizer: PreTrainedTokenizerBase, character: str) -> bool:
    """Whether the tokenizer drops a character, or puts its unknown token in its place, without complaint."""
    ids = tokenizer.encode(character, add_special_tokens=False)
    return not character.isspace() and (not ids or tokenizer.unk_token_id in ids)
