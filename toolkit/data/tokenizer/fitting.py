"""Telling whether a model's weights understand the ids of a tokenizer that is not its own."""

from typing import TYPE_CHECKING

from toolkit.errors import InputError

if TYPE_CHECKING:
    from transformers import PreTrainedTokenizerBase


def require_same_ids(chosen: "PreTrainedTokenizerBase", own: "PreTrainedTokenizerBase", model_name: str) -> None:
    """Added tokens may differ, as they do between a base model and its chat version, and so may the sizes."""
    given, known = _ordinary_tokens(chosen), _ordinary_tokens(own)
    shared = given.keys() & known.keys()
    if changed := [index for index in shared if given[index] != known[index]]:
        first = min(changed)
        raise InputError(
            "tokenizer.name",
            f"The weights of {model_name} were trained with another tokenizer: {len(changed):,} of {len(shared):,} ids "
            f"mean something else, such as {first}, which is {given[first]!r} here and {known[first]!r} to the model.",
            "Remove it (`tokenizer.name=null`) to use the model's own. To change the vocabulary on purpose, save the "
            "weights with the new tokenizer in one folder, and give that as `model.name`.",
        )


def _ordinary_tokens(tokenizer: "PreTrainedTokenizerBase") -> dict[int, str]:
    added = tokenizer.added_tokens_decoder
    return {index: token for token, index in tokenizer.get_vocab().items() if index not in added}
