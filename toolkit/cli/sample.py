"""`toolkit sample`."""

from typing import Annotated

import typer

ModelArgument = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run, finished or not, a model or adapter folder, or a Hub id.")
]
PromptOption = Annotated[
    str | None,
    typer.Option(metavar="TEXT", help="The text to continue or answer. Without it, each line of standard input."),
]


def sample(
    model: ModelArgument,
    prompt: PromptOption = None,
    chat: Annotated[bool, typer.Option("--chat", help="Put the prompt in the model's chat template.")] = False,
    system: Annotated[str | None, typer.Option(metavar="TEXT", help="The system prompt of the chat.")] = None,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The longest sample.")] = 200,
    temperature: Annotated[float, typer.Option(metavar="T", min=0, help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, typer.Option(metavar="K", min=1, help="Draw among the K likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", min=1e-9, max=1, help="Draw among those that add up to P.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", min=0, max=2**63 - 1, help="Repeat a sample.")] = None,
    cpu: Annotated[bool, typer.Option("--cpu", help="Leave the GPUs alone, as while they are training.")] = False,
) -> None:
    """Generate text to standard output."""
    from toolkit.inference.sampling import Sampling
    from toolkit.workflows.sample import converse, print_samples

    how = Sampling(max_new_tokens, temperature, top_k, top_p, seed)
    if prompt is None:
        converse(model, how, chat=chat, system=system, use_cpu=cpu)
    else:
        print_samples(model, [prompt], how, chat=chat, system=system, use_cpu=cpu)
