"""The characters that a tokenizer cannot encode. Only a character tokenizer has any."""

from typing import TYPE_CHECKING

from toolkit.data.chat.frame import token_pattern
from toolkit.data.shapes.values import RowError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


class Alphabet:
    """A tokenizer whose unknown token is not in its vocabulary raises an error on a character that it lacks."""

    def __init__(self, tokenizer: "PreTrainedTokenizerBase") -> None:
        backend = tokenizer.backend_tokenizer
        unknown = getattr(backend.model, "unk_token", None)
        is_closed = unknown and backend.model.token_to_id(unknown) is None and backend.pre_tokenizer is None
        self._known = set(backend.get_vocab()) if is_closed else None
        self._added_token = token_pattern(tokenizer.get_added_vocab())

    def missing(self, text: str) -> list[str]:
        """In order of first appearance."""
        if self._known is None or self._known.issuperset(text):
            return []
        return [
            character for character in dict.fromkeys(self._added_token.sub("", text)) if character not in self._known
        ]

    def require(self, text: str) -> None:
        if missing := self.missing(text):
            raise RowError(
                f"The character tokenizer has no token for {', '.join(map(repr, missing[:10]))}.",
                "Remove those characters, or list them in `tokenizer.add_tokens`.",
            )
