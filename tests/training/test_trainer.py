import math

import pytest
import torch
from peft import LoraConfig, get_peft_model
from transformers import AutoConfig, AutoModelForCausalLM

from tests.support.reference import mean_loss, reference_run
from tests.support.runs import exported_weights, logged, pretrain_recipe, sft_recipe, train_here
from tests.support.watching import FirstWeights
from toolkit.data.prepare import prepare_data
from toolkit.data.tokenizer import load_tokenizer
from toolkit.recipe.load import load_recipe

CASES = {
    "gpt2": (pretrain_recipe, {}, []),
    "llama": (pretrain_recipe, {"architecture": "llama"}, []),
    "documents apart": (sft_recipe, {"lora": False}, ["task=pretrain", "data.isolate_documents=true"]),
    "full sft": (sft_recipe, {"lora": False, "architecture": "gpt2"}, []),
    "lora sft": (sft_recipe, {}, []),
    "unpacked sft": (sft_recipe, {}, ["data.packing=false"]),
    "soft-capped head": (sft_recipe, {"architecture": "gemma2", "head_dim": 16, "final_logit_softcapping": 2.0}, []),
}


@pytest.mark.parametrize(("write", "options", "overrides"), CASES.values(), ids=CASES)
def test_losses_equal_those_of_a_plain_loop_over_each_example_alone(tmp_path, write, options, overrides):
    path, first = write(tmp_path, **options), FirstWeights()
    overrides = [*overrides, "training.weight_decay=0.1", "training.per_device_train_batch_size=3"]
    run = train_here(path, *overrides, callbacks=[first])

    recipe = load_recipe(path, overrides)
    model = AutoModelForCausalLM.from_config(AutoConfig.from_pretrained(recipe.model.name or f"{run}/model"))
    if recipe.lora:
        model = get_peft_model(model, LoraConfig(r=4, lora_alpha=16, target_modules="all-linear"))
    model.load_state_dict(first.weights)
    losses, validation_loss = reference_run(model, recipe)

    assert logged(run) == pytest.approx(losses, abs=1e-5)
    assert logged(run, "eval_loss") == pytest.approx({8: validation_loss}, abs=1e-5)


@pytest.mark.parametrize("write", [pretrain_recipe, sft_recipe])
def test_neither_the_micro_batch_nor_recomputation_nor_workers_change_the_result(tmp_path, write):
    path = write(tmp_path)
    whole = train_here(path, "training.per_device_train_batch_size=8")
    variants = (
        ["training.per_device_train_batch_size=1", "training.per_device_eval_batch_size=5"],
        ["training.per_device_train_batch_size=3", "training.activation_checkpointing=true"],
        ["training.dataloader_num_workers=1"],
    )
    for index, overrides in enumerate(variants):
        run = train_here(path, *overrides, output_dir=tmp_path / f"variant-{index}")
        for key in ("loss", "grad_norm", "eval_loss", "tokens"):
            assert logged(run, key) == pytest.approx(logged(whole, key), abs=1e-5)
        torch.testing.assert_close(exported_weights(run), exported_weights(whole), atol=1e-5, rtol=0)


def test_an_epoch_sees_each_token_once_and_a_log_is_the_mean_over_its_labels(tmp_path):
    path = sft_recipe(tmp_path)
    # A learning rate this small leaves the model as it is, so the expected mean needs no training.
    overrides = ["training.num_train_epochs=1", "training.global_batch_size=7", "training.learning_rate=1e-12"]
    run = train_here(path, *overrides, "training.logging_steps=1000", "training.logging_first_step=false")

    recipe = load_recipe(path, overrides)
    rows = prepare_data(recipe, load_tokenizer(recipe)).train
    assert len(rows) % 7, "the last batch should be short"
    assert len({int((row.labels != -100).sum()) for row in rows}) > 5
    steps = len(rows) // 7 + 1
    expected = mean_loss(AutoModelForCausalLM.from_pretrained(recipe.model.name), rows).item()
    assert logged(run) == pytest.approx({steps: expected}, abs=1e-5)
    assert logged(run, "tokens") == {steps: sum(len(row.input_ids) for row in rows)}


def test_the_logged_learning_rate_is_the_one_that_the_step_used(tmp_path):
    schedule = ["training.lr_scheduler_type=cosine_with_min_lr", "training.lr_scheduler_kwargs.min_lr=1e-4"]
    run = train_here(pretrain_recipe(tmp_path), *schedule, "training.warmup_ratio=0.25")
    decay = [1e-4 + 9e-4 * (1 + math.cos(math.pi * done / 6)) / 2 for done in range(6)]
    assert list(logged(run, "learning_rate").values()) == pytest.approx([0, 5e-4, *decay])


@pytest.mark.parametrize(
    "setting",
    [
        "training.seed=1",
        "training.data_seed=1",
        "training.optim=sgd",
        "training.adam_beta1=0.5",
        "training.max_grad_norm=0.01",
        "training.neftune_noise_alpha=5",
        "model.config.resid_pdrop=0.2",
    ],
)
def test_a_setting_takes_effect_and_the_run_still_repeats(tmp_path, setting):
    path = pretrain_recipe(tmp_path)
    plain, changed, again = (
        logged(train_here(path, *overrides, output_dir=tmp_path / name))
        for name, overrides in {"plain": [], "changed": [setting], "again": [setting]}.items()
    )
    assert changed == again != plain
