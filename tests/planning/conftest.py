import pytest

from toolkit.data.tokenizer import load_tokenizer
from toolkit.models.blueprint import check_model, draw_blueprint
from toolkit.planning.inventory import Inventory
from toolkit.planning.machine import this_machine
from toolkit.planning.setting import Setting
from toolkit.planning.suitability import uses_bf16
from toolkit.planning.target import target_of
from toolkit.recipe.load import load_recipe


@pytest.fixture
def setting_of():
    def make(path, *overrides, device=None, devices=1):
        recipe = load_recipe(path, overrides)
        inventory = Inventory(draw_blueprint(recipe, check_model(recipe), load_tokenizer(recipe)))
        target = target_of(device, devices) if device else this_machine(recipe.training, devices)
        return Setting(recipe, inventory, target, uses_bf16(recipe, target), steps=8)

    return make
