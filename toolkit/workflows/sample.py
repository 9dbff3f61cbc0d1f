"""Generating from a trained model."""

import gc
import sys
from collections.abc import Iterator, Sequence
from contextlib import suppress

from toolkit.console import console, say, warn
from toolkit.errors import InputError
from toolkit.inference.prompts import Dialogue
from toolkit.inference.sampling import Sampler, Sampling
from toolkit.recipe.schema import Recipe
from toolkit.workflows.opening import DoesNotFit, open_model


def print_samples(
    name: str,
    prompts: Sequence[str],
    how: Sampling,
    *,
    chat: bool,
    system: str | None = None,
    use_cpu: bool = False,
    show_question: bool = False,
) -> None:
    """Print each prompt with its continuation, or under `chat` the answer to it, to standard output."""
    with open_model(name) as opened:
        dialogue = Dialogue(opened.tokenizer, opened.context, chat=chat, system=system)
        encoded = [dialogue.ask(prompt, "--prompt") for prompt in prompts]
        with opened.loaded(use_cpu=use_cpu) as model:
            sampler = Sampler(model, opened.tokenizer, opened.context, how)
            for prompt, ids in zip(prompts, encoded, strict=True):
                if not chat or show_question:
                    _show(f"> {prompt}\n" if chat else prompt)
                sampler.generate(ids, _show)
                _show("\n")


def converse(name: str, how: Sampling, *, chat: bool, system: str | None = None, use_cpu: bool = False) -> None:
    """Take each line of standard input as a prompt. At a terminal, neither a bad prompt nor Ctrl-C loses the model."""
    is_typed = sys.stdin.isatty()
    with open_model(name) as opened:
        dialogue = Dialogue(opened.tokenizer, opened.context, chat=chat, system=system)
        with opened.loaded(use_cpu=use_cpu) as model:
            sampler = Sampler(model, opened.tokenizer, opened.context, how)
            for place, prompt in _typed_prompts() if is_typed else _piped_prompts():
                try:
                    _reply(sampler, dialogue, prompt, place)
                except (InputError, KeyboardInterrupt) as error:
                    if not is_typed:
                        raise
                    if isinstance(error, InputError):
                        console.print(f"error: {error}", style="red")


def print_recipe_samples(recipe: Recipe) -> None:
    """Those of a run that has just finished, which stays finished even if its whole model does not fit the device."""
    if recipe.samples is None:
        return
    gc.collect()  # The trainer's parts refer to each other, and still hold the device's memory.
    samples, use_cpu = recipe.samples, recipe.training.use_cpu
    say("Sample:" if len(samples.prompts) == 1 else "Samples:")
    try:
        how, chat = Sampling.of(samples, recipe.training.seed), recipe.task == "sft"
        print_samples(recipe.output_dir, samples.prompts, how, chat=chat, use_cpu=use_cpu, show_question=True)
    except DoesNotFit:
        warn("The model does not fit this device, so there are no samples. Run `toolkit sample` on a larger one.")


def _reply(sampler: Sampler, dialogue: Dialogue, prompt: str, place: str) -> None:
    ids = dialogue.ask(prompt, place, room=min(sampler.how.max_new_tokens, sampler.context // 4))
    if dialogue.forgotten:
        say(f"(The context is full, so the model no longer sees the oldest {dialogue.forgotten} of the exchanges.)")
    pieces: list[str] = []

    def emit(piece: str) -> None:
        pieces.append(piece)
        _show(piece)

    try:
        _show("" if dialogue.chat else prompt)
        sampler.generate(ids, emit)
    finally:  # An answer that was cut short has been said all the same.
        dialogue.remember(prompt, "".join(pieces))
        _show("\n")


def _typed_prompts() -> Iterator[tuple[str, str]]:
    with suppress(ImportError):
        import readline  # noqa: F401 (gives `input` line editing and a history)
    say("Type a prompt. Ctrl-C cuts a sample short, and Ctrl-D ends.")
    while True:
        try:
            # `input` writes its mark to standard output, which may be a file.
            if not sys.stdout.isatty():
                console.print("> ", end="")
            prompt = input("> " if sys.stdout.isatty() else "")
        except (EOFError, KeyboardInterrupt):
            say("")
            return
        if prompt:
            yield "the prompt", prompt


def _piped_prompts() -> Iterator[tuple[str, str]]:
    for number, line in enumerate(sys.stdin.buffer, 1):
        if prompt := line.decode(errors="surrogateescape").rstrip("\r\n"):
            yield f"standard input, line {number}", prompt


def _show(text: str) -> None:
    print(text, end="", flush=True)
