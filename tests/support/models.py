"""Building a recipe's model without training it."""

import torch

from toolkit.data.tokenizer import load_tokenizer
from toolkit.models.blueprint import check_model, draw_blueprint
from toolkit.models.build import build_model
from toolkit.recipe.load import load_recipe


def build(path, *overrides, bf16=False, shard=lambda part, is_root: None):
    recipe = load_recipe(path, overrides)
    blueprint = draw_blueprint(recipe, check_model(recipe), load_tokenizer(recipe))
    return build_model(blueprint, torch.device("cpu"), bf16=bf16, shard=shard)
