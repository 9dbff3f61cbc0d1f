"""`toolkit sample`."""

from typing import Annotated

import typer


def sample(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A finished run, a model folder or a Hub id.")],
    prompt: Annotated[str, typer.Option(metavar="TEXT", help="The text to continue, or with --chat to answer.")],
    chat: Annotated[bool, typer.Option("--chat", help="Put the prompt in the model's chat template.")] = False,
    max_new_tokens: Annotated[int, typer.Option(metavar="N", min=1, help="The longest sample.")] = 200,
    temperature: Annotated[float, typer.Option(metavar="T", min=0, help="0 always takes the likeliest token.")] = 0.8,
    top_k: Annotated[int | None, typer.Option(metavar="K", min=1, help="Draw among the K likeliest tokens.")] = None,
    top_p: Annotated[
        float | None, typer.Option(metavar="P", min=1e-9, max=1, help="Draw among those that add up to P.")
    ] = None,
    seed: Annotated[int | None, typer.Option(metavar="N", min=0, max=2**63 - 1, help="Repeat a sample.")] = None,
) -> None:
    """Generate text to standard output."""
    from toolkit.inference.sampling import Sampling
    from toolkit.workflows.sample import print_samples

    print_samples(model, [prompt], Sampling(max_new_tokens, temperature, top_k, top_p, seed), chat=chat)
