"""The data that models are judged on, as each model's own tokens. It comes through the token cache, as in training."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from transformers import PreTrainedTokenizerBase

from toolkit.console import warn
from toolkit.data.encoding.encoder import Encoder, Vocabulary
from toolkit.data.encoding.jobs import list_jobs
from toolkit.data.encoding.text import stretches
from toolkit.data.layout.examples import StoredSource, Tally, usable_examples
from toolkit.data.layout.plan import stream_of
from toolkit.data.layout.selection import Selection
from toolkit.data.prepare import store_sources
from toolkit.data.records import BadRecord
from toolkit.data.rows import Example
from toolkit.data.shapes import Completion, Conversation, recognise_all
from toolkit.data.sources import read
from toolkit.data.sources.stores.base import UnreachableError
from toolkit.data.store.cache import Cache
from toolkit.data.tokenizer import unknown_characters
from toolkit.errors import InputError
from toolkit.inference.prompts import is_lost
from toolkit.recipe.data import DataConfig
from toolkit.recipe.model import ModelConfig
from toolkit.recipe.schema import Recipe
from toolkit.recipe.source import Source

# Examples are read whole, and cut into windows afterwards.
_WHOLE = 2**31 - 1
# Hardly any vocabulary holds this ideograph, so it shows what a tokenizer does with a character that it lacks.
_RARE = "\U0002a6d6"
_USE_OTHER_DATA = "Evaluate it on text without them, or leave it out of the comparison."


@dataclass(frozen=True)
class Corpus:
    """The validation data of `recipe`. `reference` is the tokenizer that decides a share and that made token files."""

    recipe: Recipe
    reference: PreTrainedTokenizerBase

    @classmethod
    def of_run(cls, recipe: Recipe, tokenizer: PreTrainedTokenizerBase) -> "Corpus":
        train = recipe.data.train if isinstance(recipe.data.validation, float) else []
        data = recipe.data.model_copy(update={"train": train, "sequence_length": _WHOLE})
        return cls(recipe.model_copy(update={"data": data}), tokenizer)

    @classmethod
    def of_sources(cls, sources: Sequence[Source], cache: str | None, tokenizer: PreTrainedTokenizerBase) -> "Corpus":
        """Records with answers are chats, and anything else is text."""
        data = DataConfig.model_construct(train=[], validation=list(sources), sequence_length=_WHOLE, cache=cache)
        text, chats = (
            cls(Recipe.model_construct(task=task, output_dir="", model=ModelConfig(), data=data), tokenizer)
            for task in ("pretrain", "sft")
        )
        try:
            return chats if chats._is_prepared() or text._starts_with_a_chat() else text
        except UnreachableError:
            if text._is_prepared():
                return text
            raise

    @property
    def has_answers(self) -> bool:
        return self.recipe.task == "sft"

    def examples(self, tokenizer: PreTrainedTokenizerBase, name: str) -> list[Example]:
        """The same documents or chats for every tokenizer, in the order of the sources."""
        if not self.has_answers and have_same_ids(self.reference, tokenizer):
            examples = self._reference_examples
        elif not self.has_answers and self._exists_only_as_tokens():
            examples = list(self._translate(tokenizer, name))
        else:
            sources = self._store(tokenizer)
            if len(spans := self._spans(sources)) != len(self._held_out):
                cause = f"its tokenizer can read {len(spans):,} of the examples, and another {len(self._held_out):,}."
                raise InputError(name, cause, "Give --data a source without bad rows.")
            examples = self._read(sources, spans[self._held_out])
        _require_all_spelt(examples, tokenizer, name)
        return examples

    @cached_property
    def _reference_sources(self) -> list[StoredSource]:
        return self._store(self.reference)

    @cached_property
    def _reference_spans(self) -> np.ndarray:
        sources = self._reference_sources
        train, validation = (sources, []) if self.recipe.data.train else ([], sources)
        return np.concatenate(list(Selection(self.recipe, train, validation).validation()))

    @cached_property
    def _reference_examples(self) -> list[Example]:
        return self._read(self._reference_sources, self._reference_spans)

    @cached_property
    def _held_out(self) -> np.ndarray:
        """For each example of the sources, whether it is evaluated."""
        return np.isin(self._spans(self._reference_sources)["start"], self._reference_spans["start"])

    def _exists_only_as_tokens(self) -> bool:
        shards = (shard for source in self._reference_sources for shard in source.shards)
        return bool(self.recipe.data.train) or any(shard.entry.facts["from_token_file"] for shard in shards)

    def _store(self, tokenizer: PreTrainedTokenizerBase) -> list[StoredSource]:
        cache = Cache.at(self.recipe.data.cache)
        sides = list_jobs(self.recipe, tokenizer)
        with cache.explaining_failures():
            train, validation = store_sources(self.recipe, tokenizer, cache, sides)
        return train or validation

    def _spans(self, sources: Sequence[StoredSource]) -> np.ndarray:
        task, config = self.recipe.task, self.recipe.data
        return np.concatenate([chunk for each in sources for chunk in usable_examples(each, task, config, Tally())])

    def _read(self, sources: Sequence[StoredSource], spans: np.ndarray) -> list[Example]:
        stream = stream_of(sources)
        return [
            Example(
                stream.tokens(start, start + length),
                stream.trained(start, start + length) if self.has_answers else np.ones(length, bool),
            )
            for start, length in spans[["start", "length"]].tolist()
        ]

    def _translate(self, tokenizer: PreTrainedTokenizerBase, name: str) -> Iterator[Example]:
        encoder, frame = Encoder(tokenizer, "pretrain"), Vocabulary.of(self.reference)
        for example in self._reference_examples:
            ids = example.input_ids[~np.isin(example.input_ids, [*frame.bos, frame.eos])].tolist()
            # The tail of a document may begin inside a character.
            text = self.reference.backend_tokenizer.decode(ids, skip_special_tokens=False).lstrip("\ufffd")
            if lacking := encoder.alphabet.missing(text):
                cause = f"its tokenizer has no token for {', '.join(map(repr, lacking[:10]))}, which the data holds."
                raise InputError(name, cause, _USE_OTHER_DATA)
            units = stretches(name, [text], tokenizer.backend_tokenizer)
            tokens = np.concatenate([encoder.encode([unit]).tokens for unit in units], dtype=np.int64)
            yield Example(tokens, np.ones(len(tokens), bool))

    def _is_prepared(self) -> bool:
        cache = Cache.at(self.recipe.data.cache)
        return all(cache.find(job.name) for jobs in list_jobs(self.recipe, self.reference)[1].values() for job in jobs)

    def _starts_with_a_chat(self) -> bool:
        job = next(iter(list_jobs(self.recipe, self.reference)[1].values()))[0]
        items = recognise_all(read(job.part), job.source, "pretrain")
        first = next((item for item in items if not isinstance(item, BadRecord)), None)
        return isinstance(first, Completion | Conversation)


def have_same_ids(reference: PreTrainedTokenizerBase, other: PreTrainedTokenizerBase) -> bool:
    """Whether `other` reads the ids of `reference` as its own. It may have added tokens to them."""
    known, own = reference.get_vocab(), other.get_vocab()
    return known.items() <= own.items() and own.keys() - known.keys() <= other.get_added_vocab().keys()


def _require_all_spelt(examples: Sequence[Example], tokenizer: PreTrainedTokenizerBase, name: str) -> None:
    """One token for all rare characters is easy to predict. Where any text can be spelt, it is just a word."""
    if unknown_characters(tokenizer, _RARE) or not is_lost(tokenizer, _RARE):
        return
    unknown = tokenizer.unk_token_id
    if not tokenizer.encode(_RARE, add_special_tokens=False):
        warn(f"The tokenizer of {name} drops characters that it lacks. Any such count as neither bits nor bytes.")
    elif count := sum(int((example.input_ids[:-1] == unknown).sum()) for example in examples):
        cause = f"its tokenizer lacks characters of the data, and writes {tokenizer.unk_token} {count:,} times."
        raise InputError(name, cause, _USE_OTHER_DATA)
