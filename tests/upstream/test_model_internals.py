import torch
from transformers import AutoConfig, AutoModelForCausalLM

from toolkit.upstream.model_internals import find_blocks, initialise


def on_meta(name, **config):
    with torch.device("meta"):
        return AutoModelForCausalLM.from_config(AutoConfig.for_model(name, num_hidden_layers=2, **config))


def test_blocks_are_the_repeated_layers_alone():
    assert list(find_blocks(on_meta("gpt2"))) == ["transformer.h.0", "transformer.h.1"]
    assert list(find_blocks(on_meta("bert"))) == ["bert.encoder.layer.0", "bert.encoder.layer.1"]


def test_one_block_is_initialised_as_the_whole_model_would_be():
    model = on_meta("gpt2")
    first, second = model.transformer.h
    initialise(model, first)
    assert all(parameter.is_meta for parameter in second.parameters())
    # GPT-2 shrinks the layers that feed the residual stream by the square root of their number.
    assert abs(first.mlp.c_fc.weight.std() - 0.02) < 1e-3
    assert abs(first.mlp.c_proj.weight.std() - 0.01) < 1e-3
