"""Judging several models on the same data."""

import gc
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager
from dataclasses import asdict, dataclass, replace
from typing import Any

from rich.progress import BarColumn, MofNCompleteColumn, Progress, TextColumn, TimeRemainingColumn

from toolkit.console import console, say, warn
from toolkit.data.chat.builtin import DEFAULT_TEMPLATE
from toolkit.data.rows import Example, Row
from toolkit.data.summary import counted
from toolkit.data.tokenizer.templates import prepare_for_chats, set_template
from toolkit.errors import InputError, Problem, ToolkitError
from toolkit.inference.answers import Question, compare_answers, write_answers
from toolkit.inference.corpus import Corpus, have_same_ids
from toolkit.inference.scoring import score
from toolkit.inference.windows import chat_windows, text_windows
from toolkit.models.config import context_length
from toolkit.recipe.source import Source
from toolkit.workflows.opening import OpenModel, open_model

# A context of 128,000 tokens is no reason to fill it.
_LONGEST_DEFAULT = 2048
_FIRST_READS_TOKENS = "Put a model whose tokenizer made this file first"


@dataclass(frozen=True)
class Answering:
    max_new_tokens: int = 200
    limit: int | None = None
    """How many chats, from the first, are answered."""


def evaluate_models(
    names: Sequence[str],
    sources: Sequence[Source] = (),
    *,
    sequence_length: int | None = None,
    answering: Answering | None = None,
    use_cpu: bool = False,
) -> Iterator[dict[str, Any]]:
    """The figures of each model in turn. Every model and the data are checked before any weights are loaded."""
    with ExitStack() as stack:
        models = [stack.enter_context(open_model(name)) for name in names]
        length = _window_length(models, sequence_length)
        with _in_the_commands_words(named=bool(sources)):
            corpus = _given_data(models, sources) if sources else _own_data(models)
            if answering and not corpus.has_answers:
                raise InputError("--generate", "the data is plain text, which has no answers.", "Leave it out.")
            examples = [corpus.examples(model.tokenizer, model.name) for model in models]
        windows = [_windows(model, each, length, corpus) for model, each in zip(models, examples, strict=True)]
        for model, its_examples, rows in zip(models, examples, windows, strict=True):
            figures = _judge(model, rows, its_examples, answering, use_cpu)
            gc.collect()  # An adapter's parts refer to each other, and the next model needs their memory.
            yield {"model": model.name, **figures, "sequence_length": length}


def _window_length(models: Sequence[OpenModel], asked: int | None) -> int:
    if asked is None:
        return min(m.recipe.data.sequence_length if m.recipe else min(m.context, _LONGEST_DEFAULT) for m in models)
    for model in models:
        if asked > (limit := context_length(model.config) or asked):
            cause = f"{asked:,} tokens are more than the context of {model.name}."
            raise InputError("--sequence-length", cause, f"Give at most {limit:,}.")
        if asked > model.context:
            warn(f"{model.name} has seen no more than {model.context:,} tokens at once, and will do badly on more.")
    return asked


def _given_data(models: Sequence[OpenModel], sources: Sequence[Source]) -> Corpus:
    cache = next((model.recipe.data.cache for model in models if model.recipe), None)
    for tokenizer in (model.tokenizer for model in models):
        # As for training, so that the tokens which `prepare` has made are found.
        tokenizer.pad_token = tokenizer.pad_token or tokenizer.eos_token
    corpus = Corpus.of_sources(sources, cache, models[0].tokenizer)
    _give_templates(models, corpus)
    return corpus


def _own_data(models: Sequence[OpenModel]) -> Corpus:
    owner = next((model for model in models if model.recipe and model.recipe.data.validation), None)
    if owner is None or owner.recipe is None:
        raise InputError("--data", "no MODEL is a run with validation data of its own.", "Name the data with --data.")
    say(f"The data is the validation data of {owner.name}.")
    for model in models:
        if _may_have_learnt(model, owner):
            warn(f"{model.name} did not hold out the same share, so it may have trained on this data.")
    corpus = Corpus.of_run(owner.recipe, owner.tokenizer)
    _give_templates(models, corpus)
    return corpus


def _may_have_learnt(model: OpenModel, owner: OpenModel) -> bool:
    """A share is drawn by the seed and the tokens."""
    ours, theirs = owner.recipe, model.recipe
    if not (ours and theirs and isinstance(ours.data.validation, float)):
        return False
    if not {source.path for source in ours.data.train} & {source.path for source in theirs.data.train}:
        return False
    draws = {(str(recipe.data.validation), recipe.training.order_seed, recipe.task) for recipe in (ours, theirs)}
    templates_differ = ours.task == "sft" and owner.tokenizer.chat_template != model.tokenizer.chat_template
    return len(draws) > 1 or templates_differ or not have_same_ids(owner.tokenizer, model.tokenizer)


def _give_templates(models: Sequence[OpenModel], corpus: Corpus) -> None:
    for model in models if corpus.has_answers else ():
        if not model.tokenizer.chat_template:
            say(f"{model.name} has no chat template, so it gets `{DEFAULT_TEMPLATE}`, as it would for training.")
            set_template(model.tokenizer, DEFAULT_TEMPLATE)
        prepare_for_chats(model.tokenizer, [])


def _windows(model: OpenModel, examples: Sequence[Example], length: int, corpus: Corpus) -> list[Row]:
    rows = (chat_windows if corpus.has_answers else text_windows)(examples, length)
    if not rows:
        cause = f"{model.name} has nothing to predict within the first {length:,} tokens of any example."
        raise InputError("--sequence-length", cause, "Raise it.")
    if corpus.has_answers and (cut := sum(len(example.input_ids) > length for example in examples)):
        warn(f"{model.name}: {cut:,} of {counted(len(examples), 'chat')} are cut to {length:,} tokens for the loss.")
    return rows


def _judge(
    opened: OpenModel, rows: Sequence[Row], examples: Sequence[Example], answering: Answering | None, use_cpu: bool
) -> dict[str, Any]:
    tokenizer, context = opened.tokenizer, opened.context
    with opened.loaded(use_cpu=use_cpu) as model:
        with _progress(opened.name, len(rows), "window") as advance:
            figures = asdict(score(model, tokenizer, rows, advance))
        if answering is None:
            return figures
        questions = [Question.of(chat, tokenizer) for chat in examples[: answering.limit]]
        if full := sum(len(question.prompt) >= context for question in questions):
            warn(f"{opened.name}: the prompt fills the context for {counted(full, 'answer')}, which count as empty.")
        with _progress(opened.name, len(questions), "answer") as advance:
            answers = write_answers(
                model, tokenizer, questions, context=context, max_new_tokens=answering.max_new_tokens, advance=advance
            )
    return {**figures, **compare_answers(answers, questions), "answers": len(answers)}


@contextmanager
def _progress(name: str, total: int, unit: str) -> Iterator[Callable[[int], None]]:
    if not console.is_terminal:
        say(f"{name}: {counted(total, unit)}")
        yield lambda count: None
        return
    columns = TextColumn("{task.description}", markup=False), BarColumn(24), MofNCompleteColumn(), TimeRemainingColumn()
    with Progress(*columns, console=console, transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(f"{name}: {unit}s", total=total)
        yield lambda count: bar.advance(task, count)


@contextmanager
def _in_the_commands_words(*, named: bool) -> Iterator[None]:
    """The readers of data speak of recipe keys, which `eval` does not have."""

    def reword(problem: Problem) -> Problem:
        place = re.sub(r"^data\.validation\[\d+\]\.?", "--data ", problem.place).strip() if named else problem.place
        remedy = problem.remedy.partition(" To leave such rows out")[0]
        remedy = remedy.replace("list them in `tokenizer.add_tokens`", "leave out the model with that tokenizer")
        remedy = remedy.replace("Name the tokenizer that made this file in tokenizer.name", _FIRST_READS_TOKENS)
        return replace(problem, place=place, remedy=remedy)

    try:
        yield
    except ToolkitError as error:
        error.problems = list(map(reword, error.problems))
        raise
