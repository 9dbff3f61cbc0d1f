"""Generating from a trained model."""

import gc
from collections.abc import Sequence

import torch

from toolkit.console import say, warn
from toolkit.inference.loading import load_for_inference, load_saved_tokenizer
from toolkit.inference.sampling import Sampling, encode_prompt, generate, usable_context
from toolkit.recipe.schema import Recipe
from toolkit.training.hardware import choose_device, has_native_bf16


def print_samples(
    name: str, prompts: Sequence[str], how: Sampling, *, chat: bool, use_cpu: bool = False, show_question: bool = False
) -> None:
    """Print each prompt with its continuation, or under `chat` the answer to it, to standard output."""
    device = choose_device(use_cpu=use_cpu)
    dtype = torch.bfloat16 if device.type == "cuda" and has_native_bf16(device) else torch.float32
    model = load_for_inference(name, "MODEL", device, dtype)
    tokenizer = load_saved_tokenizer(name, "MODEL")
    for prompt in prompts:
        ids = encode_prompt(tokenizer, prompt, "--prompt", chat=chat, context=usable_context(model, tokenizer))
        if not chat:
            print(prompt, end="", flush=True)
        elif show_question:
            print(f"> {prompt}", flush=True)
        generate(model, tokenizer, ids, how, lambda piece: print(piece, end="", flush=True))
        print()


def print_recipe_samples(recipe: Recipe) -> None:
    """Those of a run that has just finished, which stays finished even if its whole model does not fit one device."""
    if recipe.samples is None:
        return
    gc.collect()  # The trainer's parts refer to each other, and still hold the device's memory.
    samples, use_cpu = recipe.samples, recipe.training.use_cpu
    how = Sampling(samples.max_new_tokens, samples.temperature, samples.top_k, seed=recipe.training.seed)
    say("Sample:" if len(samples.prompts) == 1 else "Samples:")
    try:
        chat = recipe.task == "sft"
        print_samples(recipe.output_dir, samples.prompts, how, chat=chat, use_cpu=use_cpu, show_question=True)
    except torch.OutOfMemoryError:
        warn("The model does not fit this device, so there are no samples. Run `toolkit sample` on a larger one.")
