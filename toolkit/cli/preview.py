"""`toolkit preview`."""

from typing import Annotated

import typer

from toolkit.cli.common import JsonOption, OverridesArgument, RecipeArgument

_DEFAULT_LIMIT = 3
_FEWEST_TOKENS_SHOWN = 256

LimitOption = Annotated[
    int | None,
    typer.Option(min=1, metavar="N", help=f"How many examples. The default is {_DEFAULT_LIMIT}, and all with --json."),
]


def preview(
    recipe: RecipeArgument, overrides: OverridesArgument = None, limit: LimitOption = None, as_json: JsonOption = False
) -> None:
    """Show training examples as the model sees them, with the trained tokens marked."""
    from toolkit.recipe.load import read_recipe

    loaded = read_recipe(recipe, overrides or [])

    from toolkit.data.preview import show, training_examples, write_json_line
    from toolkit.data.tokenizer import load_tokenizer

    with loaded.locating():
        tokenizer = load_tokenizer(loaded.recipe)
        if as_json:
            for example in training_examples(loaded.recipe, tokenizer, limit):
                write_json_line(example)
        else:
            # An SFT example fits a row and is shown whole. A document may be a whole corpus.
            most_tokens = max(loaded.recipe.data.sequence_length, _FEWEST_TOKENS_SHOWN)
            show(training_examples(loaded.recipe, tokenizer, limit or _DEFAULT_LIMIT, most_tokens), tokenizer)
