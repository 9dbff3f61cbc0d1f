import pytest
from transformers import AutoModelForCausalLM, LlamaConfig

from toolkit.errors import InputError
from toolkit.models.lora import add_adapter
from toolkit.recipe.model import LoraConfig


def adapt(saved, *, tied=True, new_tokens=(9,)):
    sizes = {"hidden_size": 8, "intermediate_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    model = AutoModelForCausalLM.from_config(LlamaConfig(vocab_size=10, tie_word_embeddings=tied, **sizes))
    return add_adapter(model, LoraConfig(modules_to_save=saved), new_tokens)


def learns(layer):
    return any(parameter.requires_grad for parameter in layer.parameters())


def test_a_tied_head_is_not_saved_without_the_embedding_that_learns_added_tokens():
    with pytest.raises(InputError, match=r"lora\.modules_to_save: lm_head shares .*\n.*Add embed_tokens to the list"):
        adapt(["lm_head"])
    for model in (adapt(["lm_head", "embed_tokens"]), adapt(None), adapt(["lm_head"], tied=False)):
        assert learns(model.get_input_embeddings()) and learns(model.get_output_embeddings())
    assert learns(adapt(["lm_head"], new_tokens=()).get_output_embeddings())
